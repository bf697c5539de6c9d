"""Dropping a managed table, and deleting the files that BigQuery leaves behind."""

from __future__ import annotations

import logging
import math
import re
from typing import TYPE_CHECKING

from airflow_iceberg_provider.cloud.parallel import in_parallel
from airflow_iceberg_provider.managed import prefixes
from airflow_iceberg_provider.managed.runner import JobRunner
from airflow_iceberg_provider.managed.work import Work
from airflow_iceberg_provider.model.errors import Refused
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.results import Result
from airflow_iceberg_provider.model.tables import MANAGED
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud

log = logging.getLogger(__name__)


def drop_table(jobs: JobRunner, table_id: TableId, purge: GcsUri | None) -> Result:
    cloud = jobs.cloud

    def plan() -> Work | None:
        table = cloud.bigquery.find_table(table_id)
        if table and purge and purge != table.storage_uri:
            raise Refused(f"{table_id} is stored at {table.storage_uri}, not at {purge}. Nothing was dropped.")
        if table:
            table.require(MANAGED)
        # A purge needs the job even when the table is gone: its end is the time before which files may go.
        leftovers = purge and _own_stub(cloud, table_id, purge)
        return Work.query(f"DROP TABLE IF EXISTS {table_id.sql}") if table or leftovers else None

    job = jobs.run("write", cloud.location or cloud.bigquery.dataset_location(table_id.dataset_id), plan)
    if job is None:
        return Result(table=str(table_id))
    if purge:
        _purge(jobs, table_id, purge, job.ended)
    return Result(table=str(table_id), job_id=job.ref.id, changed=bool(purge) or job.ddl_operation != "SKIP", job=job)


def _own_stub(cloud: Cloud, table: TableId, folder: GcsUri) -> prefixes.Stub | None:
    """The proof that ``folder`` holds this table and no other, or ``None`` if it holds nothing."""

    def refuse(reason: str) -> Refused:
        return Refused(f"{folder} was not purged: {reason}. Check purge_storage_uri, or delete the files yourself.")

    stub = prefixes.read_stub(cloud.storage, folder)
    if stub is None:
        if any(file.size for file in cloud.storage.objects(folder, page_size=10)):
            raise refuse(f"it has no {prefixes.STUB} to show that its files are those of {table}")
        return None
    if stub.owner != table:
        raise refuse(f"its {prefixes.STUB} names {stub.owner or 'no table'}, not {table}")
    for file in cloud.storage.objects(folder, glob=prefixes.METADATA_FILES):
        if not re.fullmatch(r"metadata/v(0|\d{10})\.metadata\.json", file.uri.name.removeprefix(folder.name)):
            raise refuse(f"{file.uri} belongs to another table")
    if reason := prefixes.overlapping_neighbour(cloud, folder, table, stub.file.created, math.inf):
        raise refuse(reason)
    return stub


def _purge(jobs: JobRunner, table: TableId, folder: GcsUri, dropped: float) -> None:
    cloud = jobs.cloud
    stub = _own_stub(cloud, table, folder)
    if stub is None:
        return
    deleted = newer = 0
    for page in cloud.storage.pages(folder):
        jobs.require_running()
        # Checked after each listing, so that no listed file can belong to a table made since.
        if (
            stub.file.created > dropped
            or cloud.bigquery.find_table(table)
            or cloud.storage.find(stub.file.uri) != stub.file
        ):
            raise Refused(f"A table was made again as {table} or at {folder} after the drop, so the purge stopped.")
        files = [file for file in page.objects if file.uri != stub.file.uri]
        old = [file for file in files if file.created <= dropped]
        in_parallel(cloud.storage.delete, old, 32)
        deleted, newer = deleted + len(old), newer + len(files) - len(old)
    if newer:
        log.warning("Deleted %d files under %s. Kept %d that are newer than the drop.", deleted, folder, newer)
    else:
        # Last, because a purge that is cut short needs it to resume.
        cloud.storage.delete(stub.file)
        log.info("Deleted all %d files under %s.", deleted + 1, folder)
