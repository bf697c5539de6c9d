"""What the statements of one job share."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field

import pyarrow as pa

from airflow_iceberg_provider.sandbox.api import Resource, not_implemented
from airflow_iceberg_provider.sandbox.bigquery.catalog import Catalog, Table
from airflow_iceberg_provider.sandbox.bigquery.engine import Engine
from airflow_iceberg_provider.sandbox.bigquery.errors import invalid, not_found
from airflow_iceberg_provider.sandbox.bigquery.fields import Field
from airflow_iceberg_provider.sandbox.bigquery.names import TableId, split_path


@dataclass
class Session:
    catalog: Catalog
    engine: Engine
    project: str
    # None for a test's own statements, which run anywhere and are free of the rate limit.
    location: str | None
    configuration: Resource = field(default_factory=dict)
    dry_run: bool = False
    parameters: dict[str, str] = field(default_factory=dict)
    variables: dict[str, tuple[Field, pa.Table]] = field(default_factory=dict)
    # While a transaction is open, the tables that it has changed, as they were before.
    undo: dict[TableId, Table] | None = None
    temporary_dataset: str = field(default_factory=lambda: f"_script{secrets.token_hex(20)}")

    def table_id(self, path: str) -> TableId:
        parts = split_path(path.removeprefix("_SESSION."))
        default = self.configuration.get("defaultDataset")
        if "INFORMATION_SCHEMA" in parts or len(parts) > 3 or path.endswith("*"):
            raise not_implemented(f"INFORMATION_SCHEMA, wildcard tables and catalog tables, such as {path}")
        if len(parts) > 1:
            return TableId(*[self.project, *parts][-3:])
        temporary = self.catalog.datasets.get((self.project, self.temporary_dataset))
        if temporary and parts[0] in temporary.tables:
            return temporary.tables[parts[0]].id
        if not default:
            raise invalid(f'Table "{path}" must be qualified with a dataset (e.g. dataset.table).')
        return TableId(default.get("projectId") or self.project, default["datasetId"], parts[0])

    def temporary_id(self, name: str) -> TableId:
        if (self.project, self.temporary_dataset) not in self.catalog.datasets:
            self.catalog.create_dataset(self.project, self.temporary_dataset, {"location": self.location})
        return TableId(self.project, self.temporary_dataset, name.removeprefix("_SESSION."))

    def find(self, table_id: TableId) -> Table | None:
        dataset = self.catalog.datasets.get((table_id.project, table_id.dataset))
        if dataset is None or self.location not in (None, dataset.location):
            where = f" was not found in location {self.location}" if self.location else ""
            raise not_found(f"Dataset {table_id.project}:{table_id.dataset}{where}")
        return dataset.tables.get(table_id.table)

    def table(self, table_id: TableId) -> Table:
        table = self.find(table_id)
        if table is None:
            raise not_found(f"Table {table_id}" + (f" was not found in location {self.location}" * bool(self.location)))
        return table

    def count_update(self, table: Table, *, refusable: bool = True) -> None:
        if self.location and not self.dry_run:
            self.catalog.count_update(table, refusable=refusable)

    def save(self, table: Table) -> None:
        if self.dry_run:
            return
        if self.undo is not None and (before := self.catalog.find(table.id)):
            self.undo.setdefault(table.id, before)
        self.catalog.save(table)

    def roll_back(self) -> None:
        for table in (self.undo or {}).values():
            self.catalog.put(table)
        self.undo = None

    def close(self) -> None:
        self.roll_back()
        if (self.project, self.temporary_dataset) in self.catalog.datasets:
            self.catalog.delete_dataset(self.project, self.temporary_dataset)
