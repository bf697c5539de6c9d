"""Which names to list, so that a poll costs the same however long the table's history is."""

from __future__ import annotations

from typing import NamedTuple

from airflow_iceberg_provider.model.filenames import Scheme, Version

# A folder with fewer versions than this has about a page of objects, so one filtered listing is the cheapest.
_SHORT_HISTORY = 300
# How many versions past the pointer one window reaches. Some writers skip numbers.
REACH = 1000
_ANY = "*metadata.json*"


class Window(NamedTuple):
    """The names in a folder from ``start`` up to ``end`` that match one of ``patterns``."""

    patterns: tuple[str, ...]
    start: str | None = None
    end: str | None = None

    @property
    def glob(self) -> str:
        # A leading ** saves escaping the folder's name; the listing's delimiter keeps subfolders out.
        return f"**/{{{','.join(self.patterns)}}}{_ANY}"


EVERYTHING = Window(("[0-9]", "v[0-9]"))

# Where numbering starts again: under a catalog, and under BigQuery or the Hadoop catalog.
_CATALOG_STARTS = Window(("0000[0-4]-", "[01]-"), "0-", "00005")
_OTHER_STARTS = Window(("v[01].", "v0000[01]-"), "v0", "v1/")


def windows_around(version: Version) -> list[Window]:
    """At most three windows that hold ``version``, its successors, and the first files of any new numbering."""
    ahead = windows_from(version)
    if version.number < _SHORT_HISTORY:
        return [Window((*ahead[0].patterns, *_CATALOG_STARTS.patterns, *_OTHER_STARTS.patterns))]
    if version.proves_commit:
        # A new table with names like these continues from the hint, or has first emptied the folder.
        return [*ahead, _CATALOG_STARTS]
    if len(ahead) == 1:
        return [*ahead, _CATALOG_STARTS, _OTHER_STARTS]
    same_width, wider = ahead
    return [same_width, Window((*_CATALOG_STARTS.patterns, *wider.patterns), "0-", wider.end), _OTHER_STARTS]


def windows_from(version: Version) -> list[Window]:
    """Windows that hold ``version`` and at least ``REACH`` numbers after it. Names sort as text: v10 before v9."""
    lead = "v" if version.stem.startswith("v") else ""
    digits = version.stem.strip("v-")
    close = "-" if version.scheme is Scheme.CATALOG else "."
    same_width = tuple(f"{lead}{pattern}{close}" for pattern in _at_least(digits))
    wider = (lead + "[0-9]" * (len(digits) + 1),)
    if version.number < _SHORT_HISTORY:
        return [Window(same_width + wider)]
    if version.scheme in (Scheme.EXPORT, Scheme.SNOWFLAKE):
        # Clock readings keep their width, and no manifest's name starts with v.
        return [Window((f"v{'[0-9]' * len(digits)}.",), version.stem, "v:")]
    last = str(version.number + REACH).zfill(len(digits))
    if len(last) == len(digits):
        return [Window(same_width, version.stem, f"{lead}{last}/")]
    return [
        Window(same_width, version.stem, f"{lead}{'9' * len(digits)}/"),
        Window(wider, f"{lead}1{'0' * len(digits)}", f"{lead}{last}/"),
    ]


def _at_least(digits: str) -> list[str]:
    """Patterns for the numbers of this width from ``digits`` up."""
    higher = [
        f"{digits[:place]}[{int(digit) + 1}-9]{'?' * (len(digits) - place - 1)}"
        for place, digit in enumerate(digits)
        if digit != "9"
    ]
    return [digits, *higher]
