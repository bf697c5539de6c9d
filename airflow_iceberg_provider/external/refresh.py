"""Move an external table to its source's current file, by compare-and-swap."""

from __future__ import annotations

import logging
import random
import time
from dataclasses import dataclass, replace

from airflow_iceberg_provider.external import publish
from airflow_iceberg_provider.external.audits import Audit
from airflow_iceberg_provider.external.columns import as_fields, evolve
from airflow_iceberg_provider.external.files import published_file
from airflow_iceberg_provider.external.patience import Patience
from airflow_iceberg_provider.external.plan import Plan, check_breaking
from airflow_iceberg_provider.external.pointer import TASK, MetadataFile, Pointer, labels_for
from airflow_iceberg_provider.external.policy_tags import exporting_table
from airflow_iceberg_provider.external.sources import Source
from airflow_iceberg_provider.external.standing import Standing, read_standing
from airflow_iceberg_provider.model.arguments import choice, flag
from airflow_iceberg_provider.model.errors import AlreadyExists, IcebergError, PreconditionFailed, ServiceError
from airflow_iceberg_provider.model.ids import ConnectionId, TableId
from airflow_iceberg_provider.model.jobs import Attempt
from airflow_iceberg_provider.model.results import Result
from airflow_iceberg_provider.model.schema import Schema
from airflow_iceberg_provider.model.tables import Resource, Table

log = logging.getLogger(__name__)

_RACES = 20


@dataclass(frozen=True)
class RefreshOptions:
    # Used when the table is created.
    connection_id: str | None = None
    # None leaves the table's setting alone.
    require_partition_filter: bool | None = None
    fail_on_breaking_change: bool = False

    @classmethod
    def parse(
        cls, connection_id: str | None, require_partition_filter: bool | None, on_breaking_change: object
    ) -> RefreshOptions:
        if connection_id:
            ConnectionId.parse(connection_id, "any")
        fail = choice(on_breaking_change, "on_breaking_change", "follow", "fail") == "fail"
        if require_partition_filter is not None:
            require_partition_filter = flag(require_partition_filter, "require_partition_filter")
        return cls(connection_id or None, require_partition_filter, fail)


def refresh_table(
    source: Source, table_id: TableId, options: RefreshOptions, attempt: Attempt, audit: Audit = Audit.ALL
) -> Result:
    """``changed`` is true also when an earlier try of ``attempt``'s task made the change."""
    refresh, patience = _Refresh(source, table_id, options, attempt), Patience()
    for race in range(_RACES):
        standing = read_standing(source, table_id, patience.now, audit)
        while patience.waits_for(standing.finding, standing.pointer):
            standing = read_standing(source, table_id, patience.now, audit)
        try:
            return refresh.apply(standing)
        except (PreconditionFailed, AlreadyExists):
            log.info("%s changed meanwhile. Looking again.", table_id)
            time.sleep(random.uniform(0, 0.02 * race))
        except ServiceError:
            # BigQuery may read the file, which its writer can have deleted since.
            if race == _RACES - 1 or not _has_vanished(source, standing):
                raise
    raise IcebergError(f"{table_id} was changed by others {_RACES} times during its refresh. Find what writes to it.")


def changed_by(attempt: Attempt, pointer: Pointer | None) -> bool:
    return pointer is not None and pointer.task == attempt.digest


def _may_have_changed(attempt: Attempt, pointer: Pointer) -> bool:
    """Another task's refresh wipes out the mark of an earlier try, so a retry cannot rule its own change out."""
    during_run = (pointer.modified or 0) * 1e6 >= attempt.run_start
    return changed_by(attempt, pointer) or (attempt.try_number > 1 and pointer.task is not None and during_run)


def _has_vanished(source: Source, standing: Standing) -> bool:
    file = standing.finding.ahead
    return bool(file and file.generation and not published_file(source.cloud, Pointer(file.uri, file.generation)))


class _Refresh:
    def __init__(self, source: Source, table_id: TableId, options: RefreshOptions, attempt: Attempt) -> None:
        self.source = source
        self.cloud = source.cloud
        self.id = table_id
        self.options = options
        self.attempt = attempt
        # What the last write set out to do. A lost reply makes a write that succeeded look like a lost race.
        self._sent: Result | None = None

    def apply(self, standing: Standing) -> Result:
        if self._sent and not changed_by(self.attempt, standing.pointer):
            self._sent = None
        result = standing.result()
        if file := standing.finding.ahead:
            result, table = self._move(standing, file, result)
            log.info("%s now reads %s. %s", self.id, file.uri, "; ".join(result.schema_changes))
        elif standing.table and standing.pointer and not standing.finding.empty:
            result, table = self._stay(standing.table, standing.pointer, standing.retagged, result)
        else:
            raise self.source.empty()
        return replace(result, schema=table.schema, inputs=(str(self.source),))

    def _move(self, standing: Standing, file: MetadataFile, result: Result) -> tuple[Result, Table]:
        table = standing.table
        plan = standing.plan(self.cloud, file, standing.finding.managed or exporting_table(self.cloud, file.uri))
        if table and self.options.fail_on_breaking_change:
            check_breaking(table, file, plan)
        repair = standing.pointer is not None and standing.pointer.is_at(file.uri, file.generation, file.created)
        labels = labels_for(file, plan.schema, plan.digest, self.attempt.digest)
        result = self._sent = self._after_own_write(replace(result, schema_changes=tuple(c.text for c in plan.changes)))
        if table is None:
            connection = self.options.connection_id
            written = publish.create(self.cloud, self.id, file.uri, plan, labels, self._settings(None), connection)
        else:
            plan = replace(plan, send=True, detect=False) if repair else plan
            written = publish.patch(self.cloud, table, file.uri, plan, labels, self._settings(table))
        written = publish.verify(self.cloud, written, plan)
        if table and plan.columns is None:
            detected = evolve(table.schema, as_fields(written.schema), None).changes
            result = replace(result, schema_changes=tuple(change.text for change in detected))
        return result, written

    def _stay(self, table: Table, pointer: Pointer, retagged: Schema | None, result: Result) -> tuple[Result, Table]:
        """The file is the same, but a setting or the managed table's tags may be new."""
        changed = _may_have_changed(self.attempt, pointer)
        if (settings := self._settings(table)) or retagged:
            plan = Plan(retagged or table.schema, send=bool(retagged))
            table = publish.patch(self.cloud, table, pointer.uri, plan, {TASK: self.attempt.digest}, settings)
            table, changed = publish.verify(self.cloud, table, plan), True
        if pointer.confirmed is None and (file := published_file(self.cloud, pointer)):
            result = replace(result, snapshot_id=file.snapshot_id, confirmed=file.confirmed)
        log.info("%s already reads %s.", self.id, pointer.uri)
        previous = None if changed else pointer.uri
        return self._after_own_write(replace(result, changed=changed, previous_metadata_uri=previous)), table

    def _after_own_write(self, result: Result) -> Result:
        if self._sent is None:
            return result
        changes = tuple(dict.fromkeys(self._sent.schema_changes + result.schema_changes))
        return replace(result, previous_metadata_uri=self._sent.previous_metadata_uri, schema_changes=changes)

    def _settings(self, table: Table | None) -> Resource:
        wanted = self.options.require_partition_filter
        current = bool(table and table.resource.get("requirePartitionFilter"))
        return {} if wanted is None or wanted == current else {"requirePartitionFilter": bool(wanted)}
