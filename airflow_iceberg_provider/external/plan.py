"""What a refresh writes, decided from the table and the file alone."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_iceberg_provider.external.columns import (
    Change,
    columns_digest,
    continuous_fields,
    evolve,
    fields_digest,
    is_annotated,
)
from airflow_iceberg_provider.external.pointer import MetadataFile, Pointer
from airflow_iceberg_provider.external.policy_tags import inherit_tags
from airflow_iceberg_provider.model.errors import Refused
from airflow_iceberg_provider.model.iceberg_schema import parse_fields
from airflow_iceberg_provider.model.schema import Schema, tags_by_path
from airflow_iceberg_provider.model.tables import Table


@dataclass(frozen=True)
class Plan:
    # What the table's columns must be afterwards. None for a file that cannot be read from here.
    columns: Schema | None
    changes: tuple[Change, ...] = ()
    # Send ``columns``, or have BigQuery detect them, or neither.
    send: bool = False
    detect: bool = False
    # The digest of the Iceberg schema.
    schema: str | None = None

    @property
    def digest(self) -> str | None:
        return None if self.columns is None else columns_digest(self.columns)


def needs_history(file: MetadataFile, pointer: Pointer) -> bool:
    """Whether the pointer's own file can add anything to a plan."""
    return file.metadata is not None and continuous_fields(file, pointer, None) is None


def plan_columns(
    table: Table | None, file: MetadataFile, published: MetadataFile | None, managed: Table | None
) -> Plan:
    """``published`` is the pointer's file, and ``managed`` the table that exported ``file``."""
    before = table.schema if table else ()
    if file.metadata is None:
        if table and is_annotated(before):
            raise Refused(
                f"The columns of {table.id} have policy tags or descriptions, which cannot be carried over without "
                f"the schema in {file.uri}, on another cloud. Give the table's catalog as source."
            )
        return Plan(None, detect=True)
    fields = parse_fields(file.metadata.schema, file.uri)
    pointer = Pointer.of(table) if table else None
    # Columns that were left behind by an interrupted refresh are not those of the pointer's file.
    in_step = pointer is not None and pointer.columns in (None, columns_digest(before))
    evolution = evolve(before, fields, continuous_fields(file, pointer, published) if pointer and in_step else None)
    columns = inherit_tags(evolution.columns, managed, file.uri) if managed else evolution.columns
    had, has = tags_by_path(before), tags_by_path(columns)
    # A managed table's tag follows its column through a rename.
    inherited = [tags for path, tags in has.items() if path not in had]
    if table and (lost := [path for path, tags in evolution.unmatched.items() if tags not in inherited]):
        raise Refused(
            f"Column {lost[0]} of {table.id} has a policy tag, but {file.uri} has no such column and no history that "
            "shows what became of it. If it was dropped, take its tag off; if it was renamed, give the table the "
            "new URI and a schema with the tag by hand."
        )
    changes = evolution.changes if table else ()
    differs = columns != before
    send = differs and (is_annotated(columns) or is_annotated(before))
    return Plan(columns, changes, send, differs and not send, fields_digest(fields))


def check_breaking(table: Table, file: MetadataFile, plan: Plan) -> None:
    if plan.columns is None:
        raise Refused(
            f"on_breaking_change='fail' needs the schema in {file.uri}, which is on another cloud. "
            "Give the table's catalog as source."
        )
    if breaking := [change.text for change in plan.changes if change.breaking]:
        raise Refused(
            f"{file.uri} would break queries on {table.id}: it has {', '.join(breaking)}. The table was left as it "
            "is. Once its readers are ready, refresh it with on_breaking_change='follow'."
        )
