"""Who owns a Cloud Storage prefix.

BigQuery deletes every file under a managed table's ``storage_uri`` that the table does not track, and does not check
that the prefix is free. The only trace of an owner in the bucket is the stub that CREATE TABLE writes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow_iceberg_provider.cloud.parallel import in_parallel
from airflow_iceberg_provider.model.errors import InvalidArgument
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.tables import MANAGED
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud
    from airflow_iceberg_provider.cloud.storage import Storage, StoredObject

STUB = "metadata/v0.metadata.json"
METADATA_FILES = "**.metadata.json*"

# Seconds by which another table's creation may precede ours and still have been missed by our first check.
_RACE_WINDOW = 60


@dataclass(frozen=True)
class Stub:
    file: StoredObject
    owner: TableId | None


def read_stub(storage: Storage, folder: GcsUri) -> Stub | None:
    file = storage.find(folder / STUB)
    if not file:
        return None
    try:
        content = json.loads(storage.read(file.uri, file.generation, end=1 << 16) or b"")
        return Stub(file, TableId.parse(content["properties"]["bigquery-table-id"], None))
    except (ValueError, KeyError, TypeError, InvalidArgument):
        return Stub(file, None)


def why_taken(storage: Storage, folder: GcsUri, table: TableId | None) -> str | None:
    """Why ``table`` must not be created at ``folder``, or ``None`` if the prefix is free."""
    reasons = in_parallel(
        lambda uri: _holds_files(storage, uri, table) if uri == folder else _holds_table(storage, uri),
        [folder, *_ancestors(folder)],
    )
    return next(filter(None, reasons), None)


def rival(cloud: Cloud, folder: GcsUri, table: TableId, began: float, ended: float) -> str | None:
    """The table that took the same, an inner or an outer prefix while ``table`` was being created."""

    def same() -> str | None:
        stub = read_stub(cloud.storage, folder)
        return f"it belongs to {stub.owner}" if stub and stub.owner and not _may_be(stub.owner, table) else None

    def inner() -> str | None:
        stubs = (file.uri for file in cloud.storage.objects(folder, glob=f"**/{STUB}") if file.uri != folder / STUB)
        return next((f"another table lies inside it, at {uri.parent.parent}" for uri in stubs), None)

    def outer() -> str | None:
        return next(filter(None, in_parallel(lambda uri: _holds_table(cloud.storage, uri), _ancestors(folder))), None)

    def neighbour() -> str | None:
        return overlapping_neighbour(cloud, folder, table, began, ended)

    return next(filter(None, in_parallel(lambda check: check(), (same, inner, outer, neighbour))), None)


def overlapping_neighbour(cloud: Cloud, folder: GcsUri, table: TableId, since: float, until: float) -> str | None:
    """A table of the same dataset, made in that time, whose prefix overlaps. Two on one prefix leave only one stub."""
    recent = [
        TableId.from_reference(entry["tableReference"])
        for entry in cloud.bigquery.list_tables(table.dataset_id)
        if entry.get("type") == "TABLE" and since - _RACE_WINDOW <= int(entry["creationTime"]) / 1000 <= until
    ]
    for other in in_parallel(cloud.bigquery.find_table, [other for other in recent if other.table != table.table]):
        if other and other.kind == MANAGED:
            shorter, longer = sorted((str(folder), str(other.storage_uri)), key=len)
            if longer.startswith(shorter):
                return f"{other.id} is stored at {other.storage_uri}"
    return None


def _may_be(one: TableId, other: TableId) -> bool:
    """A project goes by its id or by its number."""
    numbered = one.project.isdecimal() != other.project.isdecimal()
    return one == other or (numbered and (one.dataset, one.table) == (other.dataset, other.table))


def _ancestors(folder: GcsUri) -> Iterator[GcsUri]:
    while folder.name:
        folder = folder.parent
        yield folder


def _holds_files(storage: Storage, folder: GcsUri, table: TableId | None) -> str | None:
    stub = None
    for file in storage.objects(folder, page_size=10):
        # The console's "Create folder" makes an empty object, and a table that was dropped empty leaves its stub.
        if file.uri.name.endswith("/") and not file.size:
            continue
        stub = stub or read_stub(storage, folder)
        if not (stub and stub.owner):
            return f"it already holds {file.uri}"
        if stub.owner != table:
            return f"it holds the files of {stub.owner}"
        if file.uri != stub.file.uri:
            return f"it holds the files of an earlier {table}; drop that with purge_storage_uri to delete them"
    return None


def _holds_table(storage: Storage, folder: GcsUri) -> str | None:
    if not next(storage.objects(folder / "metadata/", glob=METADATA_FILES, shallow=True, page_size=1), None):
        return None
    stub = read_stub(storage, folder)
    return f"it lies inside {stub.owner if stub and stub.owner else 'the Iceberg table'} at {folder}"
