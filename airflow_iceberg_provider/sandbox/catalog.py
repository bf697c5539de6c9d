"""A small Iceberg catalog that stands for another engine writing to the sandbox's buckets.

pyiceberg's own SQL catalog needs SQLAlchemy 2, which Airflow 2 rules out.
"""

from __future__ import annotations

import itertools
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import (
    CommitFailedException,
    NamespaceAlreadyExistsError,
    NoSuchTableError,
    TableAlreadyExistsError,
)
from pyiceberg.io.pyarrow import pyarrow_to_schema
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.serializers import FromInputFile, ToOutputFile
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata, new_table_metadata
from pyiceberg.table.name_mapping import NameMapping
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER, SortOrder
from pyiceberg.table.update import TableRequirement, TableUpdate, update_table_metadata
from pyiceberg.typedef import EMPTY_DICT, Identifier, Properties

from airflow_iceberg_provider.sandbox.fileio import FOLDER, FolderFileIO

_SETUP = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS namespaces (name TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS tables (name TEXT PRIMARY KEY, location TEXT NOT NULL);
"""


class FolderCatalog(NoopCatalog):
    """Keeps its pointers in the sandbox's folder, where every catalog name and process sees the same tables.

    Creating a table creates its namespace. Views, staged creation and namespace properties are not implemented.
    """

    def __init__(self, name: str, **properties: str) -> None:
        super().__init__(name, **properties)
        self._io = FolderFileIO(properties)

    def create_namespace(self, namespace: str | Identifier, properties: Properties = EMPTY_DICT) -> None:
        if properties:
            raise NotImplementedError("The sandbox does not implement namespace properties.")
        if not self._run("INSERT OR IGNORE INTO namespaces VALUES (?) RETURNING name", _key(namespace)):
            raise NamespaceAlreadyExistsError(f"Namespace {_key(namespace)} already exists")

    def namespace_exists(self, namespace: str | Identifier) -> bool:
        return bool(self._run("SELECT name FROM namespaces WHERE name = ?", _key(namespace)))

    def list_namespaces(self, namespace: str | Identifier = ()) -> list[Identifier]:
        return self._children("SELECT name FROM namespaces ORDER BY name", namespace)

    def list_tables(self, namespace: str | Identifier) -> list[Identifier]:
        return self._children("SELECT name FROM tables ORDER BY name", namespace)

    def table_exists(self, identifier: str | Identifier) -> bool:
        return bool(self._run("SELECT name FROM tables WHERE name = ?", _key(identifier)))

    def create_table(
        self,
        identifier: str | Identifier,
        schema: Schema | pa.Schema,
        location: str | None = None,
        partition_spec: PartitionSpec = UNPARTITIONED_PARTITION_SPEC,
        sort_order: SortOrder = UNSORTED_SORT_ORDER,
        properties: Properties = EMPTY_DICT,
    ) -> Table:
        if self.table_exists(identifier):
            raise TableAlreadyExistsError(f"Table {_key(identifier)} already exists")
        if not isinstance(schema, Schema):
            schema = pyarrow_to_schema(schema, NameMapping.model_validate(_numbered(schema, itertools.count(1))))
        location = location or "/".join([self.properties["warehouse"].rstrip("/"), *_key(identifier).split(".")])
        metadata = new_table_metadata(schema, partition_spec, sort_order, location.rstrip("/"), dict(properties))
        return self.register_table(identifier, self._write(metadata, 0))

    def register_table(self, identifier: str | Identifier, metadata_location: str, overwrite: bool = False) -> Table:
        insert = f"INSERT OR {'REPLACE' if overwrite else 'IGNORE'} INTO tables VALUES (?, ?) RETURNING name"
        if not self._run(insert, _key(identifier), metadata_location):
            raise TableAlreadyExistsError(f"Table {_key(identifier)} already exists")
        self.create_namespace_if_not_exists(self.namespace_from(identifier))
        return self.load_table(identifier)

    def load_table(self, identifier: str | Identifier) -> Table:
        location = self._on_table("SELECT location FROM tables WHERE name = ?", identifier)
        metadata = FromInputFile.table_metadata(self._io.new_input(location))
        return Table(self.identifier_to_tuple(identifier), metadata, location, self._io, self)

    def drop_table(self, identifier: str | Identifier) -> None:
        self._on_table("DELETE FROM tables WHERE name = ? RETURNING location", identifier)

    def commit_table(
        self, table: Table, requirements: tuple[TableRequirement, ...], updates: tuple[TableUpdate, ...]
    ) -> CommitTableResponse:
        current = self.load_table(table.name())
        for requirement in requirements:
            requirement.validate(current.metadata)
        location = current.metadata_location
        metadata = update_table_metadata(current.metadata, updates, metadata_location=location)
        if metadata != current.metadata:
            version = location.rpartition("/")[2].partition("-")[0]
            location = self._write(metadata, int(version) + 1 if version.isdecimal() else 0)
            swap = "UPDATE tables SET location = ? WHERE name = ? AND location = ? RETURNING name"
            if not self._run(swap, location, _key(table.name()), current.metadata_location):
                raise CommitFailedException(f"Table has been updated by another process: {_key(table.name())}")
        return CommitTableResponse.model_validate({"metadata": metadata, "metadata-location": location})

    def _write(self, metadata: TableMetadata, version: int) -> str:
        provider = load_location_provider(metadata.location, metadata.properties)
        location = provider.new_table_metadata_file_location(version)
        ToOutputFile.table_metadata(metadata, self._io.new_output(location))
        return location

    def _children(self, sql: str, parent: str | Identifier) -> list[Identifier]:
        return [tuple(name.split(".")) for name in self._run(sql) if name.rpartition(".")[0] == _key(parent)]

    def _on_table(self, sql: str, identifier: str | Identifier) -> str:
        for location in self._run(sql, _key(identifier)):
            return location
        raise NoSuchTableError(f"Table does not exist: {_key(identifier)}")

    def _run(self, sql: str, *parameters: str) -> list[str]:
        file = Path(self.properties[FOLDER], "catalog.sqlite")
        with closing(sqlite3.connect(file, timeout=60, isolation_level=None)) as database:
            database.executescript(_SETUP)
            return [value for (value,) in database.execute(sql, parameters)]


def _key(identifier: str | Identifier) -> str:
    return identifier if isinstance(identifier, str) else ".".join(identifier)


def _numbered(fields: Any, ids: Iterator[int]) -> list[dict[str, Any]]:
    """A name mapping that gives each Arrow field an id."""
    return [{"field-id": next(ids), "names": [f.name], "fields": _numbered(_members(f.type), ids)} for f in fields]


def _members(kind: pa.DataType) -> list[pa.Field]:
    if pa.types.is_map(kind):
        return [pa.field("key", kind.key_type), pa.field("value", kind.item_type)]
    if pa.types.is_struct(kind):
        return list(kind)
    return [pa.field("element", kind.value_type)] if kind.num_fields else []
