"""What a new Iceberg schema means for an external table's columns, their policy tags and their descriptions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from airflow_iceberg_provider.external.pointer import MetadataFile, Pointer
from airflow_iceberg_provider.model.errors import IcebergError
from airflow_iceberg_provider.model.filenames import basename
from airflow_iceberg_provider.model.iceberg_schema import Field, Fields, parse_fields
from airflow_iceberg_provider.model.jobs import digest
from airflow_iceberg_provider.model.schema import Column, Schema, by_key, walk


@dataclass(frozen=True)
class Change:
    text: str
    # Whether a query that names the column can stop working, or get other data.
    breaking: bool = False


@dataclass(frozen=True)
class Evolution:
    columns: Schema
    changes: tuple[Change, ...]
    # Tagged columns, by path, that are gone from the schema though nothing proves that their data is.
    unmatched: Mapping[str, tuple[str, ...]]


def evolve(columns: Schema, fields: Fields, earlier: Fields | None) -> Evolution:
    """Match by field id if ``earlier`` gives the ids that ``columns`` have in ``fields``' own history, else by name."""
    changes: list[Change] = []
    unmatched: dict[str, tuple[str, ...]] = {}

    def level(old: Schema, new: Fields, known: Fields | None, prefix: str) -> Schema:
        history = {field.name.lower(): field for field in known or ()}
        by_id = {history[column.key].id: column for column in old if column.key in history}
        by_name = {column.key: column for column in old if column.key not in history}
        evolved, kept = [], set()
        for field in new:
            path = prefix + field.name
            before = by_id.get(field.id) or by_name.get(field.name.lower())
            if before is None or before.key in kept:
                evolved.append(_column(field))
                changes.append(Change(f"added {path} {evolved[-1].type_sql}"))
                continue
            kept.add(before.key)
            inner = history[before.key].fields if before.key in history else None
            evolved.append(_carried(before, field, level(before.fields, field.fields, inner, f"{path}.")))
            changes.extend(_differences(before, evolved[-1], prefix))
        for column in old:
            if column.key not in kept:
                changes.append(Change(f"dropped {prefix}{column.name}", breaking=True))
                if column.key not in history:
                    unmatched.update((path, c.policy_tags) for path, c in walk([column], prefix) if c.policy_tags)
        order = [column.key for column in old]
        if order != [column.key for column in evolved] and sorted(order) == sorted(by_key(evolved)):
            changes.append(Change(f"reordered the {f'fields of {prefix[:-1]}' if prefix else 'columns'}"))
        return tuple(evolved)

    return Evolution(level(columns, fields, earlier, ""), tuple(changes), unmatched)


def continuous_fields(file: MetadataFile, pointer: Pointer, published: MetadataFile | None) -> Fields | None:
    """The pointer's schema, if its field ids are proven to mean the same in ``file``. A new table restarts them."""
    new, old = file.metadata, published.metadata if published else None
    uuid = pointer.uuid or (old.uuid if old else None)
    if new is None or (uuid and new.uuid and uuid != new.uuid):
        return None
    wanted = pointer.schema
    if old:
        with suppress(IcebergError):
            fields = parse_fields(old.schema, pointer.uri)
            if basename(pointer.uri) in new.log or basename(file.uri) in old.log:
                return fields
            wanted = fields_digest(fields)
    for schema in reversed(new.schemas):
        # An old schema may have a type that BigQuery cannot read.
        with suppress(IcebergError):
            if fields_digest(fields := parse_fields(schema, file.uri)) == wanted:
                return fields
    return None


def fields_digest(fields: Fields) -> str:
    """Stored in a label, so the recipe must never change."""

    def plain(members: Fields) -> list[object]:
        return [(f.id, f.name, f.type, f.required, f.repeated, f.parameters, plain(f.fields)) for f in members]

    return digest(plain(fields))


def columns_digest(columns: Schema) -> str:
    """Covers what BigQuery is documented to detect, and nothing else. Stored in a label."""
    return digest([(path, column.type, column.mode == "REPEATED") for path, column in walk(columns)])


def as_fields(columns: Sequence[Column]) -> Fields:
    """Columns as fields without ids, to compare two schemas of BigQuery's by name."""
    return tuple(
        Field(0, c.name, c.type, c.mode == "REQUIRED", c.mode == "REPEATED", as_fields(c.fields), c.parameters)
        for c in columns
    )


def is_annotated(columns: Schema) -> bool:
    return any(column.policy_tags or column.description for _, column in walk(columns))


def _column(field: Field) -> Column:
    return Column(
        field.name, field.type, "REPEATED" if field.repeated else "NULLABLE", tuple(map(_column, field.fields))
    )


def _carried(before: Column, field: Field, members: Schema) -> Column:
    # Whether BigQuery detects REQUIRED and a decimal's digits is undocumented, so they are kept only where present.
    column = _column(field)
    return replace(
        column,
        mode="REQUIRED" if before.mode == "REQUIRED" and field.required else column.mode,
        fields=members,
        description=before.description,
        policy_tags=before.policy_tags,
        other_settings=before.other_settings,
        parameters=before.parameters and (field.parameters or (before.parameters if before.type == field.type else ())),
    )


def _differences(before: Column, after: Column, prefix: str) -> Iterator[Change]:
    path = prefix + after.name
    if before.name != after.name:
        yield Change(f"renamed {prefix}{before.name} to {path}", breaking=before.key != after.key)
    if (before.type, before.mode == "REPEATED") != (after.type, after.mode == "REPEATED"):
        yield Change(f"retyped {path} from {before.type_sql} to {after.type_sql}", breaking=True)
    elif before.parameters != after.parameters:
        narrower = after.parameters < before.parameters or after.parameters[1:] != before.parameters[1:]
        yield Change(f"retyped {path} from {before.declared_type} to {after.declared_type}", breaking=narrower)
    elif before.mode != after.mode:
        yield Change(f"relaxed {path}")
