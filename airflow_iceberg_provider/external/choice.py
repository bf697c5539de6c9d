"""Which of a folder's files is current. No I/O: files are read through ``read``, and only when names cannot tell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from airflow_iceberg_provider.model.errors import IcebergError, Refused
from airflow_iceberg_provider.model.filenames import Scheme, Version, basename, dirname
from airflow_iceberg_provider.model.metadata import DamagedMetadata, Metadata


class Tie(IcebergError):
    """Not permanent: the writer's next commit settles it."""


@dataclass(frozen=True)
class Candidate:
    uri: str
    version: Version
    generation: int
    size: int
    created: float

    @property
    def name(self) -> str:
        return basename(self.uri)


Read = Callable[[Candidate], Metadata]


@dataclass(frozen=True)
class Choice:
    # The file that may be published now.
    ready: Candidate | None
    confirmed: bool = False
    # A newer file that is too young to trust.
    pending: Candidate | None = None


def choose(
    files: Sequence[Candidate],
    read: Read,
    settled_before: float,
    published: Candidate | None = None,
    published_is_confirmed: bool = False,
) -> Choice:
    """``published`` is the one of ``files`` that the external table points at."""
    if not files:
        return Choice(None)
    line = _current_line(files, read)
    tops = _tops(line)
    newest = tops[-1]
    if published in tops and (len(tops) == 1 or (published_is_confirmed and not newest.version.proves_commit)):
        return Choice(published, published_is_confirmed or newest.version.proves_commit)
    if len(tops) == 1 and newest.version.proves_commit:
        return Choice(newest, True)
    if newest.created <= settled_before:
        if len(tops) == 1:
            return Choice(newest)
        raise Tie(
            f"{dirname(newest.uri)} has {len(tops)} files for version {newest.version.number}, and cannot show which "
            f"was committed: {' and '.join(top.name for top in tops)}. The next commit settles it. Until then, "
            "give the table's catalog as source, or delete the file that the catalog does not name."
        )
    ready, confirmed = _before(tops, line, files, read, settled_before)
    if published and (published in tops or not ready or ready.version.precedes(published.version)):
        ready, confirmed = published, published_is_confirmed
    return Choice(ready, confirmed, newest)


def same_table(one: Candidate, other: Candidate, read: Read) -> bool:
    """True unless the files' uuids prove otherwise. The uuid of BigQuery's exports proves nothing."""
    if one.version.scheme is other.version.scheme is Scheme.EXPORT:
        return True
    uuids = {metadata.uuid for file in (one, other) if (metadata := _readable(file, read))}
    return len(uuids - {None}) < 2


def _current_line(files: Sequence[Candidate], read: Read) -> list[Candidate]:
    """The files of the scheme and the table that are in use."""
    schemes = dict.fromkeys(file.version.scheme for file in files)
    lines = [_live([file for file in files if file.version.scheme is scheme], read) for scheme in schemes]
    if len(lines) == 1:
        return lines[0]
    superseded = {name for line in lines for name in _log(_tops(line)[-1], read)}
    return max(lines, key=lambda line: (_tops(line)[-1].name not in superseded, _tops(line)[-1].created))


def _live(files: list[Candidate], read: Read) -> list[Candidate]:
    """Leave out a dropped table's files, which may have the higher numbers."""
    line, dead = files, None
    while True:
        top = _tops(line)[0]
        later = [file for file in line if file.created > top.created]
        if not later or same_table(top, max(later, key=lambda file: file.created), read):
            break
        line, dead = later, top
    if dead:
        history = set(_log(top, read))
        if any(file.name in history and file.created < dead.created for file in files):
            raise Refused(
                f"{dirname(top.uri)} holds several tables that were written side by side: {dead.name} belongs to "
                f"{read(dead).uuid}, and {top.name} to {read(top).uuid}. Give a catalog or one file as source."
            )
    return line


def _before(
    tops: list[Candidate], line: list[Candidate], files: Sequence[Candidate], read: Read, settled_before: float
) -> tuple[Candidate | None, bool]:
    """The best file below the top version, and whether it is confirmed."""
    # Even a writer that goes on to lose its race has built on a committed file.
    parents = {name for top in tops for name in _log(top, read)[-1:]}
    if confirmed := [file for file in files if file.name in parents]:
        return _tops(confirmed)[-1], True
    # A busy writer that keeps no log.
    settled = [file for file in line if file.created <= settled_before and file not in tops]
    best = _tops(settled) if settled else []
    if best and sum(file.version == best[0].version for file in line) == 1 and same_table(best[0], tops[-1], read):
        return best[0], best[0].version.proves_commit
    return None, False


def _tops(files: Sequence[Candidate]) -> list[Candidate]:
    """The files with the highest number, oldest first."""
    highest = max(file.version.number for file in files)
    return sorted((file for file in files if file.version.number == highest), key=lambda file: file.created)


def _log(file: Candidate, read: Read) -> tuple[str, ...]:
    metadata = _readable(file, read)
    return metadata.log if metadata else ()


def _readable(file: Candidate, read: Read) -> Metadata | None:
    # Damage matters only in the file that is chosen, and is reported when that is read.
    try:
        return read(file)
    except DamagedMetadata:
        return None
