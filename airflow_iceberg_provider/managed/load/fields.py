"""A Parquet file's columns, and what its statistics say of their values."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

# The column types that each kind of value can go into without loss, its own first.
TARGETS = {
    "boolean": ("BOOL",),
    "integer": ("INT64", "NUMERIC", "FLOAT64"),
    "float": ("FLOAT64", "INT64", "NUMERIC"),
    "decimal": ("NUMERIC", "INT64"),
    "string": ("STRING", "BYTES"),
    "JSON": ("STRING", "BYTES"),
    "binary": ("BYTES", "STRING"),
    "UUID": ("BYTES", "STRING"),
    "date": ("DATE", "DATETIME", "TIMESTAMP"),
    "time": ("TIME",),
    "timestamp": ("TIMESTAMP",),
    "zone-less timestamp": ("DATETIME", "TIMESTAMP", "DATE"),
    "INT96 timestamp": ("TIMESTAMP", "DATETIME", "DATE"),
    # A pandas RangeIndex with a name, which the file describes but does not store.
    "range": ("INT64", "NUMERIC", "FLOAT64"),
}
# Seconds since the epoch at the start of year 1 and of year 10000.
CALENDAR = (-62_135_596_800, 253_402_300_800)
OUTSIDE_CALENDAR = "holds a date outside BigQuery's years 1 to 9999"

_LOGICAL = {"STRING": "string", "ENUM": "string", "JSON": "JSON", "UUID": "UUID", "DATE": "date", "TIME": "time"}
_PHYSICAL = {"BOOLEAN": "boolean", "INT32": "integer", "INT64": "integer", "FLOAT": "float", "DOUBLE": "float"}
_PER_SECOND = {"milliseconds": 10**3, "microseconds": 10**6}


class Field(NamedTuple):
    name: str
    # A key of TARGETS, or struct, list, null, half float or folder. A map is a list of structs.
    kind: str
    required: bool = False
    # A struct's members, or a list's item.
    fields: tuple[Field, ...] = ()
    # The names on the way from a list to its items: ("list", "element"), or fewer in maps and from older writers.
    levels: tuple[str, ...] = ()
    # A decimal's precision and scale, a range's start and step, or a folder's position in the URI.
    numbers: tuple[int, ...] = ()
    nanoseconds: bool = False
    # The statistics prove that every value is null, or (looked at in lists only) that none is.
    empty: bool = False
    full: bool = False
    # A date or timestamp without statistics, which may lie outside BigQuery's calendar.
    unbounded: bool = False
    # What the statistics show that BigQuery cannot hold.
    flaw: str = ""

    @property
    def key(self) -> str:
        return self.name.lower()


def walk_fields(fields: Iterable[Field]) -> Iterator[Field]:
    for field in fields:
        yield field
        yield from walk_fields(field.fields)


def read_fields(metadata: Any) -> tuple[Field, ...]:
    """Raises ``ValueError`` for columns that BigQuery cannot read."""
    fields = _Reader(metadata).members(metadata.schema.to_arrow_schema(), 0, False)
    try:
        ranges = list(_ranges(metadata))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError("its pandas metadata, which may describe an index, is damaged") from None
    return fields + tuple(field for field in ranges if field.key not in {other.key for other in fields})


def _ranges(metadata: Any) -> Iterator[Field]:
    described = json.loads((metadata.metadata or {}).get(b"pandas", "{}"))
    for index in described.get("index_columns", ()):
        # Other tools carry the description over to files with other rows, and pyarrow then ignores it too.
        named = isinstance(index, dict) and index.get("name") is not None
        if named and len(range(index["start"], index["stop"], index["step"])) == metadata.num_rows:
            yield Field(str(index["name"]), "range", True, numbers=(index["start"], index["step"]))


class _Reader:
    """Walks Arrow's tree beside the file's leaf columns, whose paths show the levels that Arrow hides."""

    def __init__(self, metadata: Any) -> None:
        self._schema = metadata.schema
        self._groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self._next = 0

    def members(self, members: Any, depth: int, in_list: bool) -> tuple[Field, ...]:
        seen = set()
        for member in members:
            if member.name.lower() in seen:
                raise ValueError(f"it has two columns named {member.name!r}, and BigQuery ignores letter case")
            seen.add(member.name.lower())
            if "." in member.name:
                raise ValueError(f"BigQuery cannot read the column {member.name!r}, because its name holds a dot")
        return tuple(self._field(member, depth, in_list) for member in members)

    def _field(self, source: Any, depth: int, in_list: bool) -> Field:
        kind = _stored(source.type)
        field = Field(source.name, "struct", not source.nullable)
        if pa.types.is_struct(kind):
            return field._replace(fields=self.members(kind, depth + 1, in_list))
        if not pa.types.is_nested(kind):
            return self._leaf(field, kind, in_list)
        path = self._schema.column(self._next).path.split(".")[depth:]
        item, levels = _item(kind, path) or (kind.value_field, 2)
        return field._replace(
            kind="list", levels=tuple(path[1 : levels + 1]), fields=(self._field(item, depth + levels, True),)
        )

    def _leaf(self, field: Field, arrow_type: Any, in_list: bool) -> Field:
        index, self._next = self._next, self._next + 1
        leaf = self._schema.column(index)
        logical = leaf.logical_type
        details = json.loads(logical.to_json()) if logical.type in ("TIME", "TIMESTAMP", "INT") else {}
        kind = _LOGICAL.get(logical.type) or _PHYSICAL.get(leaf.physical_type, "binary")
        if pa.types.is_null(arrow_type):
            return field._replace(kind="null", empty=True)
        if pa.types.is_float16(arrow_type):
            kind = "half float"
        elif leaf.physical_type == "INT96":
            kind = "INT96 timestamp"
        elif logical.type == "TIMESTAMP":
            kind = "timestamp" if details["isAdjustedToUTC"] else "zone-less timestamp"
        elif logical.type == "DECIMAL":
            kind, field = "decimal", field._replace(numbers=(leaf.precision, leaf.scale))
        nanoseconds = details.get("timeUnit") == "nanoseconds"
        dated = logical.type in ("DATE", "TIMESTAMP") and not nanoseconds
        extremes = list(self._extremes(index)) if dated or nanoseconds or details.get("isSigned") is False else []
        flaws = (_flaw(logical.type, details, value) for value in extremes if value is not None)
        return field._replace(
            kind=kind,
            nanoseconds=nanoseconds,
            unbounded=dated and None in extremes,
            empty=all(nulls == values for nulls, values in self._counts(index)),
            full=in_list and all(nulls == 0 for nulls, _ in self._counts(index)),
            flaw=next(filter(None, flaws), ""),
        )

    def _counts(self, index: int) -> Iterator[tuple[int | None, int]]:
        for group in self._groups:
            chunk = group.column(index)
            statistics = chunk.statistics
            yield statistics.null_count if statistics and statistics.has_null_count else None, chunk.num_values

    def _extremes(self, index: int) -> Iterator[int | None]:
        """``None`` for a row group whose values have no stated bounds."""
        for group, (nulls, values) in zip(self._groups, self._counts(index), strict=True):
            if (statistics := group.column(index).statistics) and statistics.has_min_max:
                yield from (statistics.min_raw, statistics.max_raw)
            elif nulls != values:
                yield None


def _flaw(logical: str, details: dict[str, Any], value: int) -> str:
    if logical == "INT":
        return "holds an unsigned integer past the range of INT64" if details["bitWidth"] == 64 and value < 0 else ""
    if details.get("timeUnit") == "nanoseconds":
        return "holds nanoseconds, and BigQuery keeps microseconds" if value % 1000 else ""
    seconds = value * 86_400 if logical == "DATE" else value // _PER_SECOND[details["timeUnit"]]
    return "" if CALENDAR[0] <= seconds < CALENDAR[1] else OUTSIDE_CALENDAR


def _stored(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _item(kind: Any, path: list[str]) -> tuple[Any, int] | None:
    """A list's item and how many levels down it lies, given the path from the list to its first leaf."""
    if pa.types.is_map(kind):
        return pa.field(path[1], pa.struct([kind.key_field, kind.item_field]), nullable=False), 1
    return next(((kind.value_field, n) for n in (2, 1, 0) if _spells(kind.value_field, path[n:])), None)


def _spells(field: Any, path: list[str]) -> bool:
    kind = _stored(field.type)
    if path[:1] != [field.name]:
        return False
    if pa.types.is_struct(kind):
        return _spells(kind.field(0), path[1:])
    if pa.types.is_map(kind):
        return len(path) > 2
    return bool(_item(kind, path)) if pa.types.is_nested(kind) else len(path) == 1
