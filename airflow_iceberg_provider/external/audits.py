"""When to look beyond what a poll can afford: at a table's whole folder, its own URI and its exporter's tags."""

from __future__ import annotations

import zlib
from enum import Enum, auto

# Seconds. Not a whole hour, so that a task on a schedule meets each table's turn sooner or later.
EVERY = 59 * 60
# A folder is listed in full only once its table has stood still this long. That spares busy tables, whose
# histories are the long ones.
QUIET = 10 * 60
# A refresh of more tables than this audits only those whose turn has just come, for which a watcher may have fired.
_FEW = 32
_JUST_NOW = 5 * 60


class Audit(Enum):
    """What is checked when the usual look finds nothing new."""

    NONE = auto()
    TAGS = auto()
    ALL = auto()


def had_turn(name: str, since: float, now: float) -> bool:
    """Turns go by the clock, so they need no state, and by the name, so that they are spread out."""
    offset = zlib.crc32(name.encode())
    return (since + offset) // EVERY != (now + offset) // EVERY


def in_refresh(name: str, tables: int, now: float) -> Audit:
    return Audit.ALL if tables <= _FEW or had_turn(name, now - _JUST_NOW, now) else Audit.TAGS


def is_quiet(modified: float | None, now: float) -> bool:
    return modified is None or now - modified >= QUIET
