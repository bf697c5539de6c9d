"""How a source's columns map to a table's: where each column gets its values, and which columns the source needs."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC
from typing import Any, NamedTuple

from airflow_iceberg_provider.load.files import File, Footer
from airflow_iceberg_provider.load.hive_partitions import (
    folder_kind,
    folder_value,
    folders_of,
    numeric_digits,
    supplied_by_folders,
)
from airflow_iceberg_provider.load.options import LoadOptions
from airflow_iceberg_provider.load.parquet_schema import TARGETS, UNSUPPORTED, Field, walk_fields
from airflow_iceberg_provider.model.errors import Refused
from airflow_iceberg_provider.model.schema import Column, Schema, by_key
from airflow_iceberg_provider.model.tables import Partitioning, Table

log = logging.getLogger(__name__)

# The kinds of value, and the column types, for which a footer's bounds are also the bounds of the loaded values.
_BOUNDED = {
    *(("integer", "INT64"), ("decimal", "NUMERIC"), ("string", "STRING"), ("boolean", "BOOL"), ("date", "DATE")),
    *(("timestamp", "TIMESTAMP"), ("zone-less timestamp", "TIMESTAMP"), ("zone-less timestamp", "DATETIME")),
}
# What a query's types are called among those of Parquet, with a decimal's precision and scale.
_KINDS = {
    "BOOL": "boolean",
    "INT64": "integer",
    "FLOAT64": "float",
    "STRING": "string",
    "BYTES": "binary",
    "DATE": "date",
    "TIME": "time",
    "DATETIME": "datetime",
    "TIMESTAMP": "timestamp",
    "STRUCT": "struct",
    **dict.fromkeys(("NUMERIC", "BIGNUMERIC"), "decimal"),
}
_DIGITS = {"NUMERIC": (38, 9), "BIGNUMERIC": (76, 38)}
NEEDS_QUERY = (
    "This load reads its files as an external table, as every load does except a plain append of files that share "
    "one schema, with the table's own types and modes."
)


class Match(NamedTuple):
    column: Column
    path: str
    # None where the file lacks the column. Without members or statistics, so that like files match alike.
    field: Field | None = None
    # An array's item, or a struct's fields. A struct of one field can also wrap a value that is no struct.
    members: tuple[Match, ...] = ()


@dataclass
class Group:
    """Files that BigQuery reads as one table, and that convert alike."""

    matches: tuple[Match, ...]
    footers: list[Footer]
    # A load job would put the right values in the table.
    loads_as_is: bool = True
    # The keys of the top-level columns in which, by the statistics, some file may have a NULL.
    nullable: frozenset[str] = frozenset()


class _Mismatch(Exception):
    pass


def group_files(footers: Sequence[Footer], schema: Schema, *, merging: bool = False) -> list[Group]:
    """Top-level columns that ``schema`` lacks are passed over: the caller has dealt with them."""
    groups: dict[tuple[str, tuple[Match, ...]], Group] = {}
    known: dict[object, Group] = {}
    problems: dict[str, str] = {}
    columns = by_key(schema)
    for footer in footers:
        fields = {field.key: field for field in footer.fields}
        for key, folder in supplied_by_folders(footer, columns).items():
            fields[key] = Field(folder.name, "folder", True, numbers=(folder.position,))
        form = (footer.layout, *fields.values())
        if form not in known:
            found = []
            for column in schema:
                try:
                    found.append(_member(fields.get(column.key), column, column.name, may_lack=merging))
                except _Mismatch as problem:
                    problems.setdefault(str(problem), str(footer.file))
            matches = tuple(found)
            known[form] = group = groups.setdefault((footer.layout, matches), Group(matches, []))
            group.loads_as_is &= _as_is(tuple(fields.values()), schema, False)
            group.nullable |= columns.keys() - {key for key, field in fields.items() if field.required or field.full}
        known[form].footers.append(footer)
    if problems:
        listed = [f"{file}: {problem}" for problem, file in problems.items()]
        raise Refused(f"The source does not fit the table. {'. '.join(listed[:20])}. Change the source or the table.")
    return list(groups.values())


def columns_to_read(footers: Sequence[Footer], stored: Schema, options: LoadOptions) -> Schema:
    """The schema by which to group the files: the stored columns, and then the ignored ones that conditions read."""
    if options.delete_when:
        # A delete may come with nothing but its key, so the merge itself checks the REQUIRED columns that it stores.
        stored = tuple(column if column.key in options.keys else _relaxed(column) for column in stored)
    return stored + _read_but_ignored(footers, options)


def as_field(column: Column) -> Field:
    """A query's column as if it were a file's."""
    if column.type not in _KINDS:
        flaw = f"is {column.type}, a type that Iceberg tables lack. Convert it in the query, for example to STRING"
        return Field(column.name, UNSUPPORTED, flaw=flaw)
    members = tuple(map(as_field, column.fields))
    field = Field(column.name, _KINDS[column.type], fields=members, numbers=_DIGITS.get(column.type, ()))
    return Field(column.name, "list", fields=(field,)) if column.mode == "REPEATED" else field


def is_plain_name(name: str) -> bool:
    """Google calls every other name of a column flexible."""
    return name.isascii() and name.isidentifier()


def require_plain_names(footers: Sequence[Footer]) -> None:
    """An external table has all of its files' columns, so this holds for ignored ones too."""
    for footer in {footer.layout: footer for footer in reversed(footers)}.values():
        stored = (field for field in walk_fields(footer.fields) if field.kind != "range")
        if names := [name for field in stored for name in (field.name, *field.levels) if not is_plain_name(name)]:
            raise Refused(
                f"{footer.file} has columns or fields whose names BigQuery does not take in an external table: "
                f"{', '.join(map(repr, names[:20]))}. {NEEDS_QUERY} Write the files with names of ASCII letters, "
                "digits and underscores that begin with no digit. Or load them into a staging table with a load job, "
                "and from there with BigQueryIcebergLoadQueryOperator."
            )


def value_range(groups: Sequence[Group], column: Column) -> tuple[Any, Any] | None:
    """The least and the greatest value that the files give a column, if footers or folders tell it for every file."""
    by_file = list(known_values(groups, column).values())
    if not by_file or any(not found or None in found for found in by_file):
        return None
    return min(map(min, by_file)), max(map(max, by_file))


def known_values(groups: Sequence[Group], column: Column) -> dict[File, list[Any]]:
    """The values that each file is known to give a column: its folder's, or its least and its greatest."""
    values: dict[File, list[Any]] = {}
    for group in groups:
        field = next((match.field for match in group.matches if match.column.key == column.key), None)
        for footer in group.footers:
            found: list[Any] = []
            if field and field.kind == "folder":
                found = [folder_value(footer.file, column)]
            elif field and (field.kind, column.type) in _BOUNDED:
                found = [value for key, *bounds in footer.bounds if key == column.key for value in bounds]
            is_zoned = column.type == "TIMESTAMP"
            values[footer.file] = [value.replace(tzinfo=UTC) if value and is_zoned else value for value in found]
    return values


def partition_range(groups: Sequence[Group], table: Table) -> tuple[str, str] | None:
    """The ids of the first and the last partition that the files have rows in, if that is known."""
    by = Partitioning.of(table)
    bounds = by and value_range(groups, by_key(table.schema)[by.column])
    return (by.id_of(bounds[0]), by.id_of(bounds[1])) if by and bounds else None


def walk_matches(matches: Sequence[Match]) -> Iterator[Match]:
    for match in matches:
        yield match
        yield from walk_matches(match.members)


def decimal_fits(field: Field, column: Column) -> bool:
    """Whether the NUMERIC column holds every value that the decimal's type allows."""
    (precision, scale), (whole, fraction) = field.numbers, numeric_digits(column)
    return precision - scale <= whole and scale <= fraction


def _relaxed(column: Column) -> Column:
    """BigQuery refuses a stored row with a NULL in a REQUIRED field."""
    if column.mode == "REPEATED":
        return column
    return replace(column, mode="NULLABLE", fields=tuple(map(_relaxed, column.fields)))


def _read_but_ignored(footers: Sequence[Footer], options: LoadOptions) -> Schema:
    """The ignored columns that conditions read. One that no file has, as in a feed's first full copy, is NULL."""
    wanted = [name for name in options.ignored if options.reads(name)]
    found = file_columns(footers) if wanted else {}

    def column(name: str) -> Column:
        if all(field.kind == "null" for field in found.get(name, ())):
            return options.as_used(name)
        inferred = infer_schema([found[name]])[0]
        # The folder hour=09 looks like text and hour=10 like a number, but one condition must fit both.
        is_folder = not any(field.key == name for footer in footers for field in footer.fields)
        return options.as_used(name, inferred.type) if is_folder and inferred.type in ("INT64", "STRING") else inferred

    return tuple(map(column, wanted))


def _member(field: Field | None, column: Column, path: str, *, may_lack: bool = False) -> Match:
    if field:
        return _match(field, column, path, False)
    if column.mode == "REQUIRED" and not may_lack:
        raise _Mismatch(f"it lacks the REQUIRED column {path!r}")
    return Match(column, path)


def _match(field: Field, column: Column, path: str, is_item: bool) -> Match:
    match = Match(column, path, field._replace(fields=(), empty=False, full=False, flaw=""))
    if field.kind == "folder":
        return match
    if field.kind == UNSUPPORTED and not field.empty:
        raise _Mismatch(f"column {path!r} {field.flaw}")
    if column.mode == "REPEATED":
        if field.kind == "list":
            return match._replace(members=(_match(field.fields[0], replace(column, mode="NULLABLE"), path, True),))
    elif field.kind == "struct" and column.type == "STRUCT":
        return match._replace(members=_members(field, column, path))
    elif len(column.fields) == 1 and (is_item or field.kind == "list"):
        # How BigQuery keeps an array in an array, or a NULL in one.
        return match._replace(members=(_match(field, column.fields[0], path, False),))
    elif field.nanoseconds and column.type == "INT64":
        return match
    elif column.type in TARGETS.get(field.kind, ()):
        if field.flaw:
            raise _Mismatch(f"column {path!r} {field.flaw}")
        if field.kind == "decimal" and max(field.numbers[1], field.numbers[0] - field.numbers[1]) > 38:
            raise _Mismatch(f"column {path!r} is decimal{field.numbers}, which is wider than BigQuery can read")
        return match
    if field.empty:
        return match._replace(field=Field(field.name, "null"))
    raise _Mismatch(f"column {path!r} is of type {field.kind}, which {column.declared_type} cannot hold without loss")


def _members(field: Field, column: Column, path: str) -> tuple[Match, ...]:
    fields, known = {member.key: member for member in field.fields}, by_key(column.fields)
    for key, member in fields.items():
        if key not in known and member.kind != "null":
            raise _Mismatch(f"the table lacks the field {f'{path}.{member.name}'!r}, and ALTER TABLE cannot add one")
    return tuple(_member(fields.get(key), member, f"{path}.{member.name}") for key, member in known.items())


def _as_is(fields: Sequence[Field], schema: Schema, in_list: bool) -> bool:
    columns = by_key(schema)
    return all(field.key in columns and _field_as_is(field, columns[field.key], in_list) for field in fields)


def _mode(field: Field) -> str:
    return "REPEATED" if field.kind == "list" else "REQUIRED" if field.required else "NULLABLE"


def _field_as_is(field: Field, column: Column, in_list: bool) -> bool:
    # Users report that a load job refuses a change of mode in either direction.
    if column.mode != _mode(field):
        return False
    if field.kind == "list":
        # Google does not say what list inference does with a null item, a list in a list, or an older layout.
        item = field.fields[0]
        usual = (field.levels[:1], len(field.levels)) == (("list",), 2) or field.levels in ((), ("key_value",))
        no_nulls = item.required or any(leaf.full for leaf in walk_fields([item]))
        return usual and no_nulls and not in_list and _field_as_is(item, replace(column, mode=_mode(item)), True)
    if field.kind == "struct":
        return column.type == "STRUCT" and _as_is(field.fields, column.fields, in_list)
    if field.kind not in TARGETS or field.kind in ("JSON", "range") or field.nanoseconds or field.unbounded:
        return False
    arrives_as = "TIMESTAMP" if field.kind.endswith("timestamp") else TARGETS[field.kind][0]
    return column.type == arrives_as and (field.kind != "decimal" or decimal_fits(field, column))


# Each form that a column takes, with the first file that has it.
Forms = dict[Field, File]

# Where files disagree, the first of these that one of them has and all of them fit.
_WIDEST_FIRST = ("FLOAT64", "NUMERIC", "INT64", "TIMESTAMP", "DATETIME", "DATE", "TIME", "BYTES", "STRING", "BOOL")


def file_columns(footers: Sequence[Footer], ignored: Collection[str] = ()) -> dict[str, Forms]:
    """What the files and their folders hold, by lower-case name, without pandas' row numbers."""
    found = _by_key((field, footer.file) for footer in footers for field in footer.fields if not field.numbers_rows)
    folders = defaultdict(list)
    for footer in footers:
        for key, folder in folders_of(footer.file).items():
            folders[key].append((folder, footer.file))
    for key, places in folders.items():
        if all(field.empty for field in found.get(key, ())):
            (first, file), kind = places[0], folder_kind(folder.text for folder, _ in places)
            found.setdefault(key, {})[Field(first.name, kind, empty=kind == "null")] = file
    return {key: forms for key, forms in found.items() if key not in ignored}


def infer_schema(columns: Iterable[Forms], parent: str = "") -> Schema:
    """Every column is nullable, since later files may need that."""
    return tuple(_column(forms, next(iter(forms)).name, parent) for forms in columns)


def new_columns(footers: Sequence[Footer], known: Collection[str], *, adding: bool) -> list[Forms]:
    """The columns whose values would be lost in a table that has only the ``known`` ones."""
    stored = {field.key for footer in footers for field in footer.fields}
    folders = [folders_of(footer.file) for footer in footers]

    def only_a_place(key: str) -> bool:
        # Such as run=17 in gs://raw/run=17/: it tells no row from another, and the user has seen it.
        places = {(folder.text, folder.typed) for found in folders if (folder := found.get(key))}
        return key not in stored and len(places) == 1 and places.pop()[1]

    return [
        forms
        for key, forms in file_columns(footers).items()
        if key not in known and any(field.kind != "null" for field in forms) and (adding or not only_a_place(key))
    ]


def _by_key(places: Iterable[tuple[Field, File]]) -> dict[str, Forms]:
    found: dict[str, Forms] = {}
    for field, file in places:
        found.setdefault(field.key, {}).setdefault(field, file)
    return found


def _column(forms: Forms, name: str, parent: str) -> Column:
    path = parent + name
    # Writers guess the type of a column without values, so it counts only where there is no other.
    for field, file in forms.items():
        if field.kind == UNSUPPORTED and not field.empty:
            raise Refused(f"{file}: column {path!r} {field.flaw}.")
    typed = {field: file for field, file in forms.items() if field.kind not in ("null", UNSUPPORTED)}
    typed = {field: file for field, file in typed.items() if not field.empty} or typed
    kinds = {field.kind: file for field, file in typed.items()}
    if not kinds:
        log.warning("%r has no values and no type in %s, so it becomes STRING.", path, next(iter(forms.values())))
        return Column(name, "STRING")
    below = [(member, file) for field, file in typed.items() for member in field.fields]
    if kinds.keys() == {"struct"}:
        return Column(name, "STRUCT", fields=infer_schema(_by_key(below).values(), f"{path}."))
    if kinds.keys() == {"list"}:
        item = _column(dict(below), name, parent)
        # BigQuery has no array of arrays.
        inner = Column(name, "STRUCT", fields=(replace(item, name="element"),)) if item.mode == "REPEATED" else item
        return replace(inner, mode="REPEATED")
    targets = [TARGETS.get(kind, ()) for kind in kinds]
    for type_name in _WIDEST_FIRST:
        if all(type_name in types for types in targets) and any(types[0] == type_name for types in targets):
            return Column(name, type_name)
    found = " and ".join(f"{kind} in {file}" for kind, file in kinds.items())
    raise Refused(f"No BigQuery type holds the column {path!r}, which is {found}. Write it with another type.")
