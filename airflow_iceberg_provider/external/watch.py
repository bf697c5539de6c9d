"""Asking whether a refresh would change anything. Sensors and triggers keep no state: the table is the cursor."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from airflow_iceberg_provider.external.audits import Audit, had_turn
from airflow_iceberg_provider.external.datasets import for_each_table, refresh_dataset
from airflow_iceberg_provider.external.files import published_file
from airflow_iceberg_provider.external.finding import Finding, is_step_back
from airflow_iceberg_provider.external.folder import Folder
from airflow_iceberg_provider.external.pointer import Pointer
from airflow_iceberg_provider.external.refresh import RefreshOptions, refresh_table
from airflow_iceberg_provider.external.sources import Source, SourceOptions, parse_source
from airflow_iceberg_provider.external.standing import Standing, read_standing
from airflow_iceberg_provider.external.warehouse import Warehouse
from airflow_iceberg_provider.model.arguments import number, text
from airflow_iceberg_provider.model.datasets import DatasetResult
from airflow_iceberg_provider.model.errors import IcebergError, InvalidArgument
from airflow_iceberg_provider.model.filenames import is_metadata_file
from airflow_iceberg_provider.model.ids import DatasetId, TableId
from airflow_iceberg_provider.model.jobs import Attempt
from airflow_iceberg_provider.model.locations import bigquery_uri, without_secrets
from airflow_iceberg_provider.model.results import Result
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud

Standings = dict[str, Standing | IcebergError]


class Watch(Protocol):
    def look(self, names: Collection[str] | None = None, since: float | None = None) -> Standings:
        """Where each table stands, or at least those called ``names``.

        These are audited, as is each table that has had its turn ``since`` the last look.
        """

    def concerned(self, file: GcsUri) -> str | None:
        """The name of the table that a new metadata file may belong to."""

    def refresh(self, options: RefreshOptions, attempt: Attempt) -> Result | DatasetResult:
        """Bring every table up to date."""


class TableWatch:
    def __init__(self, source: Source, table: TableId | None, after: str | None = None) -> None:
        """Without a table, the source is compared with the file ``after``, or with nothing."""
        self.source = source
        self.table = table
        self.name = str(table or source)
        self._after = _parse_after(after) if after else None

    def look(self, names: Collection[str] | None = None, since: float | None = None) -> Standings:
        audit = _audit(self.name, names, since)
        try:
            if self.table is None:
                return {self.name: self._look_after(audit is Audit.ALL)}
            return {self.name: read_standing(self.source, self.table, audit=audit)}
        except IcebergError as error:
            return {self.name: error}

    def concerned(self, file: GcsUri) -> str | None:
        return self.name if self.source.may_hold(file) else None

    def refresh(self, options: RefreshOptions, attempt: Attempt) -> Result:
        if self.table is None:
            raise InvalidArgument("A refresh needs external_table or external_dataset.")
        return refresh_table(self.source, self.table, options, attempt)

    def _look_after(self, in_full: bool) -> Standing:
        after, finding = self._after, self.source.look(self._after, in_full=in_full)
        # A table goes back when its file vanishes, but an earlier file is never after another.
        if after and finding.ahead and is_step_back(finding.ahead, after, published_file(self.source.cloud, after)):
            finding = replace(finding, ahead=None)
        return Standing(None, None, after, finding)


class DatasetWatch:
    def __init__(
        self, cloud: Cloud, dataset: DatasetId, warehouse: Warehouse, options: SourceOptions, limit: int
    ) -> None:
        self.cloud = cloud
        self.dataset = dataset
        self.warehouse = warehouse
        self.options = options
        self.limit = limit
        self._folders: dict[str, GcsUri | IcebergError] = {}

    def look(self, names: Collection[str] | None = None, since: float | None = None) -> Standings:
        if names is not None and self._folders.keys() >= set(names):
            return self._read(dict.fromkeys(names, Audit.ALL))
        try:
            idle = self._sweep()
        except IcebergError as error:
            return {str(self.dataset): error}
        # A copy, because a notification can add a table meanwhile.
        audits = {name: _audit(name, names, since) for name in self._folders.copy()}
        return idle | self._read({name: a for name, a in audits.items() if name not in idle or a is Audit.ALL})

    def concerned(self, file: GcsUri) -> str | None:
        if (folder := self.warehouse.table_of(file)) is None:
            return None
        name = self.warehouse.name(folder)
        self._folders.setdefault(name, folder)
        return name

    def refresh(self, options: RefreshOptions, attempt: Attempt) -> DatasetResult:
        return refresh_dataset(self.cloud, self.dataset, self.warehouse, self.options, options, attempt, self.limit)

    def _sweep(self) -> Standings:
        """Find the tables, and give those that are current by their labels, which one listing gives for all."""
        listed = self.cloud.bigquery.list_tables(self.dataset)
        labels = {entry["tableReference"]["tableId"]: entry.get("labels") or {} for entry in listed}
        idle: dict[GcsUri, Pointer] = {}

        def is_idle(folder: GcsUri) -> bool:
            own = labels.get(self.warehouse.name(folder), {})
            if pointer := Folder(self.cloud.storage, folder / "metadata/").idle_pointer(own):
                idle[folder] = pointer
            return folder in idle

        self._folders = self.warehouse.discover(self.cloud.storage, self.limit, is_idle)
        return {
            name: Standing(self.dataset.table(name), None, idle[folder], Finding())
            for name, folder in self._folders.copy().items()
            if isinstance(folder, GcsUri) and folder in idle
        }

    def _read(self, audits: Mapping[str, Audit]) -> Standings:
        def read(source: Source, table: TableId) -> Standing:
            return read_standing(source, table, audit=audits[table.table])

        folders = {name: self._folders[name] for name in audits}
        return for_each_table(self.cloud, self.dataset, folders, self.options, self.limit, read)


def _audit(name: str, names: Collection[str] | None, since: float | None) -> Audit:
    due = name in (names or ()) or (since is not None and had_turn(name, since, time.time()))
    return Audit.ALL if due else Audit.NONE


def parse_watch(
    cloud: Cloud,
    source: str,
    options: SourceOptions,
    external_table: str | None,
    external_dataset: str | None,
    after: str | None,
    include: object,
    exclude: object,
    max_concurrency: object,
) -> Watch:
    # A template renders a missing XCom as "None".
    after = None if str(after).strip() in ("", "None") else after
    if external_dataset is None:
        if external_table is not None and after:
            raise InvalidArgument("Both external_table and after were given. Set one of them to None.")
        table = None if external_table is None else TableId.parse(external_table, cloud.project, "external_table")
        return TableWatch(parse_source(cloud, source, options), table, after)
    if external_table is not None or after:
        raise InvalidArgument("external_dataset was given with external_table or after. Set one of them to None.")
    dataset = DatasetId.parse(external_dataset, cloud.project, "external_dataset")
    limit = int(number(max_concurrency, "max_concurrency", 1))
    return DatasetWatch(cloud, dataset, Warehouse.parse(source, include, exclude), options, limit)


def _parse_after(after: str) -> Pointer:
    uri = text(after, "after")
    if not is_metadata_file(uri):
        raise InvalidArgument(f"after must be the URI of a metadata file, not {without_secrets(uri)!r}.")
    return Pointer(bigquery_uri(uri))
