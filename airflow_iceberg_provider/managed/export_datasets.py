"""Exporting the managed tables of whole datasets."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence

from airflow_iceberg_provider.cloud.parallel import in_parallel
from airflow_iceberg_provider.managed.export import export_table
from airflow_iceberg_provider.managed.runner import JobRunner, StillRunning
from airflow_iceberg_provider.managed.turns import Turns
from airflow_iceberg_provider.model.datasets import DatasetResult, Selection, summarize
from airflow_iceberg_provider.model.errors import IcebergError, NotFound
from airflow_iceberg_provider.model.ids import DatasetId, TableId
from airflow_iceberg_provider.model.jobs import JobRef
from airflow_iceberg_provider.model.results import Result
from airflow_iceberg_provider.model.tables import MANAGED, Table

log = logging.getLogger(__name__)


def export_datasets(
    jobs: JobRunner, datasets: Sequence[DatasetId], selection: Selection, max_concurrency: int, only_if_changed: bool
) -> DatasetResult:
    outcomes: dict[str, Result | IcebergError] = {}
    candidates: list[TableId] = []
    for dataset in dict.fromkeys(datasets):
        try:
            # A listing does not tell managed tables from standard ones, so each is read later.
            entries = [entry for entry in jobs.cloud.bigquery.list_tables(dataset) if entry.get("type") == "TABLE"]
        except IcebergError as error:
            outcomes[str(dataset)] = error
            continue
        listed = (TableId.from_reference(entry["tableReference"]) for entry in entries)
        candidates += [t for t in listed if selection.takes(t.table, f"{t.dataset}.{t.table}", str(t))]
    turns = Turns(candidates, max_concurrency)
    finished = itertools.count(1)

    def wait_out(table: Table) -> Result:
        while True:
            try:
                return export_table(jobs, table, only_if_changed=only_if_changed, turns=turns)
            except StillRunning:
                turns.waiting.discard(table.id)
                # Only the last jobs are worth a deferral, since each resumption looks at every table again.
                if not turns.waiting:
                    raise

    def export(table_id: TableId) -> Sequence[JobRef]:
        try:
            table = jobs.cloud.bigquery.find_table(table_id)
            if table and table.kind == MANAGED:
                outcomes[str(table_id)] = wait_out(table)
        except StillRunning as running:
            return running.jobs
        except IcebergError as error:
            outcomes[str(table_id)] = error
        finally:
            turns.leave(table_id)
        if (count := next(finished)) % max(1, len(candidates) // 10) == 0:
            log.info("Finished %d of %d tables.", count, len(candidates))
        return ()

    # Twice the threads: while one table's job runs, the next table is made ready.
    if unfinished := [ref for left in in_parallel(export, candidates, 2 * max_concurrency) for ref in left]:
        raise StillRunning(*unfinished)
    if selection.include and not outcomes:
        raise NotFound(f"No managed Iceberg table in {', '.join(map(str, datasets))} matches {selection.include}.")
    result = summarize(outcomes)
    result.raise_failures()
    return result
