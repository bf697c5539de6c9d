"""One external table for each table of a warehouse."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from airflow_iceberg_provider.cloud.parallel import in_parallel
from airflow_iceberg_provider.external.audits import in_refresh
from airflow_iceberg_provider.external.finding import Finding
from airflow_iceberg_provider.external.pointer import Pointer
from airflow_iceberg_provider.external.refresh import RefreshOptions, refresh_table
from airflow_iceberg_provider.external.sources import FolderSource, NoMetadata, SourceOptions
from airflow_iceberg_provider.external.warehouse import TRINO_SUFFIX, Warehouse
from airflow_iceberg_provider.model.datasets import DatasetResult, summarize
from airflow_iceberg_provider.model.errors import IcebergError, Refused
from airflow_iceberg_provider.model.ids import DatasetId, TableId
from airflow_iceberg_provider.model.jobs import Attempt
from airflow_iceberg_provider.model.results import Result
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud

log = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")


class MemberSource(FolderSource):
    """A warehouse's table. Its name was derived, so a table that has the name may be somebody else's."""

    def look(self, pointer: Pointer | None, now: float | None = None, in_full: bool = False) -> Finding:
        # A table that Trino has made again is in a new folder, and is for on_replaced to judge.
        if pointer and not _without_suffix(pointer.uri).startswith(_without_suffix(self.name)):
            raise Refused(
                f"The table for {self} already reads {pointer.uri}, in another folder. "
                "Drop the table, or leave this folder out with exclude."
            )
        return super().look(pointer, now, in_full)


def _without_suffix(uri: str) -> str:
    return re.sub(f"{TRINO_SUFFIX}/", "/", uri)


def for_each_table(
    cloud: Cloud,
    dataset: DatasetId,
    folders: Mapping[str, GcsUri | IcebergError],
    options: SourceOptions,
    limit: int,
    work: Callable[[MemberSource, TableId], Outcome],
) -> dict[str, Outcome | IcebergError]:
    """One bad table does not hold up the rest."""

    def attempt(name: str) -> Outcome | IcebergError:
        folder = folders[name]
        if isinstance(folder, IcebergError):
            return folder
        try:
            return work(MemberSource(cloud, folder, options), dataset.table(name))
        except IcebergError as error:
            return error

    return dict(zip(folders, in_parallel(attempt, folders, limit), strict=True))


def refresh_dataset(
    cloud: Cloud,
    dataset: DatasetId,
    warehouse: Warehouse,
    source_options: SourceOptions,
    options: RefreshOptions,
    attempt: Attempt,
    limit: int,
) -> DatasetResult:
    """The caller raises the failures, once it has reported the rest."""

    def refresh(source: MemberSource, table: TableId) -> Result:
        try:
            return refresh_table(source, table, options, attempt, in_refresh(table.table, len(folders), began))
        except NoMetadata:
            # A managed table before its first export.
            return Result(str(table))

    began = time.time()
    # One clear error, if the dataset is missing.
    cloud.bigquery.dataset_location(dataset)
    folders = warehouse.discover(cloud.storage, limit)
    if not folders:
        raise warehouse.empty()
    log.info("Refreshing %d tables of %s from %s.", len(folders), dataset, warehouse.prefix)
    return summarize(for_each_table(cloud, dataset, folders, source_options, limit, refresh))
