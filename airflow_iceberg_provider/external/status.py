"""Whether external tables are current. Nothing here writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow_iceberg_provider.cloud.parallel import in_parallel
from airflow_iceberg_provider.external.audits import Audit
from airflow_iceberg_provider.external.datasets import for_each_table
from airflow_iceberg_provider.external.pointer import Pointer
from airflow_iceberg_provider.external.sources import FolderSource, Source, SourceOptions
from airflow_iceberg_provider.external.standing import read_standing
from airflow_iceberg_provider.external.warehouse import Warehouse
from airflow_iceberg_provider.model.errors import IcebergError, InvalidArgument
from airflow_iceberg_provider.model.ids import DatasetId, TableId
from airflow_iceberg_provider.model.tables import EXTERNAL, Table
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud

_LIMIT = 32


@dataclass(frozen=True)
class Status:
    table: str
    # "current", "behind", "settling" (a newer file is too young to trust), "missing" (no table yet) or "error".
    state: str
    # The file that the table reads, and the one that it should read.
    metadata_uri: str | None = None
    latest_uri: str | None = None
    # Since when it has been behind, in seconds since the epoch. From a catalog, the time of the latest commit.
    since: float | None = None
    schema_changes: tuple[str, ...] = ()
    error: str | None = None


def table_status(cloud: Cloud, table_id: TableId, source: Source | None = None) -> Status:
    """Without ``source``, the folder of the table's own file is taken."""
    try:
        return _status(source or _own_folder(cloud, cloud.bigquery.get_table(table_id)), table_id)
    except IcebergError as error:
        return Status(str(table_id), "error", error=str(error))


def dataset_status(
    cloud: Cloud, dataset: DatasetId, warehouse: Warehouse | None = None, options: SourceOptions | None = None
) -> list[Status]:
    """For each table of ``warehouse``, or else for each external Iceberg table of the dataset, in order of name."""
    if warehouse:
        folders = warehouse.discover(cloud.storage, _LIMIT)
        outcomes = for_each_table(cloud, dataset, folders, options or SourceOptions(), _LIMIT, _status)
        return [
            outcome if isinstance(outcome, Status) else Status(f"{dataset}.{name}", "error", error=str(outcome))
            for name, outcome in sorted(outcomes.items())
        ]

    def if_iceberg(table_id: TableId) -> Status | None:
        try:
            table = cloud.bigquery.find_table(table_id)
            return _status(_own_folder(cloud, table, options), table_id) if table and table.kind == EXTERNAL else None
        except IcebergError as error:
            return Status(str(table_id), "error", error=str(error))

    listed = cloud.bigquery.list_tables(dataset)
    tables = sorted(TableId.from_reference(entry["tableReference"]) for entry in listed if entry["type"] == "EXTERNAL")
    return [status for status in in_parallel(if_iceberg, tables, _LIMIT) if status]


def _own_folder(cloud: Cloud, table: Table, options: SourceOptions | None = None) -> Source:
    uri = Pointer.of(table).uri
    if not uri.startswith("gs://"):
        raise InvalidArgument(f"{table.id} reads {uri}, on another cloud. Give its catalog as the source.")
    return FolderSource(cloud, GcsUri.parse(uri, f"The URI of {table.id}").parent, options or SourceOptions())


def _status(source: Source, table_id: TableId) -> Status:
    standing = read_standing(source, table_id, audit=Audit.ALL)
    finding, name = standing.finding, str(table_id)
    uri = standing.pointer.uri if standing.pointer else None
    if finding.empty and uri:
        raise source.empty()
    if standing.retagged:
        return Status(name, "behind", uri, uri, schema_changes=("added policy tags",))
    if finding.ahead is None:
        if finding.pending:
            return Status(name, "settling", uri, finding.pending.uri, finding.pending.created)
        return Status(name, "current" if uri else "missing", uri, uri)
    state, latest = "behind" if uri else "missing", finding.ahead.uri
    try:
        changes = tuple(change.text for change in standing.plan(source.cloud, finding.ahead).changes)
    except IcebergError as error:
        return Status(name, state, uri, latest, finding.since, error=str(error))
    return Status(name, state, uri, latest, finding.since, changes)
