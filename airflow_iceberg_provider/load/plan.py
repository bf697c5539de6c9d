"""A load from start to end: make the table, find what the source holds, add columns, and write in one job."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_iceberg_provider.jobs.config import Work
from airflow_iceberg_provider.jobs.identity import Move, next_move
from airflow_iceberg_provider.jobs.runner import CAN_BE_RETRIED, JobRunner
from airflow_iceberg_provider.load.casts import CHECK_FAILED, Rows, raising
from airflow_iceberg_provider.load.files import Batch, Footer
from airflow_iceberg_provider.load.options import LoadOptions
from airflow_iceberg_provider.load.rerun import COMPARED, PARTITION, Rerun, as_append
from airflow_iceberg_provider.load.schema_mapping import (
    columns_to_read,
    file_columns,
    group_files,
    infer_schema,
    new_columns,
)
from airflow_iceberg_provider.load.sources import TOO_MANY_PARTITIONS, Source, when_empty
from airflow_iceberg_provider.load.sql import Write
from airflow_iceberg_provider.managed import history
from airflow_iceberg_provider.managed.alter import add_columns_work, described_changes
from airflow_iceberg_provider.managed.create import create_table
from airflow_iceberg_provider.managed.history import Memory, MemoryState, describe_merge
from airflow_iceberg_provider.managed.kinds import kind_of
from airflow_iceberg_provider.managed.table_spec import TableSpec
from airflow_iceberg_provider.model.errors import IcebergError, JobFailed, NotFound, NothingToDo, Refused
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.jobs import Job, is_temporary, row_counts
from airflow_iceberg_provider.model.results import Result
from airflow_iceberg_provider.model.schema import Schema, by_key, check_columns
from airflow_iceberg_provider.model.sql import quote_string
from airflow_iceberg_provider.model.tables import Partitioning, Table

log = logging.getLogger(__name__)

# Labels on a job that writes: how many files it adds for certain, and that more new files wait for another job.
_FILES, _MORE_FILES = "iceberg-files", "iceberg-more-files"
_NO_ROWS = "The query gave no rows."
# BigQuery's words for SQL that it cannot compile.
_BAD_SQL = "Syntax error|Unrecognized name|No matching signature|Function not found|Field name|Query parameter"


def load(jobs: JobRunner, table_id: TableId, source: Source, options: LoadOptions) -> Result:
    """Write the source's rows to the table. A retry that adopts an earlier job does not need the source."""
    kind = kind_of(table_id)
    kind.refuse(_features(source, options))
    # A query may read the very table that the task has yet to make.
    if not (source.query and options.create_table is not None):
        source.read_ahead()
    jobs.look_ahead("write")

    # Make the table, if the task asks for that and it is missing.
    created = _create(jobs, table_id, source, options) if options.create_table is not None else Result()
    if created is None:
        return Result(table_id, rows_inserted=0, rows_updated=0, rows_deleted=0, last_write=0)
    if not (found := created.as_read or kind.find(jobs.cloud)):
        raise NotFound(f"Table {table_id} does not exist. Check its name, or have create_table make it.")
    table = kind.writable(found)

    # Add the new columns, and then write. Only a feed with more new files than one job takes goes round again.
    alters: list[Job] = []
    writes: list[Job] = []
    with TemporaryDirectory(prefix="airflow-iceberg-") as scratch:
        for number in count(1):
            step = _Step(jobs, table, source, options, "" if number == 1 else str(number), Path(scratch))
            alters += step.add_columns()
            written = step.write()
            writes += written
            table = step.table
            if not (written and _MORE_FILES in written[0].labels):
                break

    return _result(jobs, step, created, alters, writes)


def _features(source: Source, options: LoadOptions) -> dict[str, bool]:
    """Whether the load uses each feature that not every kind of table has."""
    return {
        "only_new_files": source.feed is not None,
        "delete_when with merge_order_by": options.remembers_deletes,
        "write_mode='overwrite_partitions'": options.mode == "overwrite_partitions",
        "a local file": source.is_local,
    }


def _create(jobs: JobRunner, table_id: TableId, source: Source, options: LoadOptions) -> Result | None:
    """``None`` if the table is missing, and there is no file to take its columns from."""
    spec, if_exists = TableSpec.for_load(table_id, options.create_table or {})

    def columns() -> Schema:
        # A feed's table evolves by its new files alone.
        table = kind_of(table_id).find(jobs.cloud) if if_exists == "evolve" else None
        memory = Memory.of(table) if table and source.feed else None
        state = MemoryState.read(jobs.cloud.bigquery, memory) if memory else None
        # The write uses the footers that are read here, and a table keeps a clustering that the task does not state.
        clustering = spec.cluster_fields or (table.cluster_fields if table else ())
        if footers := source.next_batch(_bounded(options, spec.partitioning, clustering), state).footers:
            return infer_schema(file_columns(footers, options.ignored).values())
        if table:
            return table.schema
        raise _NoColumns

    try:
        return create_table(jobs, spec, if_exists, columns, verify_source_columns=False, step="create")
    except _NoColumns:
        return None


class _NoColumns(Exception):
    """The source is empty, and ``on_empty`` lets the task succeed."""


@dataclass
class _Step:
    """One job that writes a batch, after the one that adds its new columns. ``suffix`` ends the steps' names."""

    jobs: JobRunner
    table: Table
    source: Source
    options: LoadOptions
    suffix: str
    scratch: Path

    def __post_init__(self) -> None:
        self.kind = kind_of(self.table.id)
        self.name = f"write{self.suffix}"
        self.state: MemoryState | None = None
        self._check_name, self._add_name = f"check{self.suffix}", f"add{self.suffix}"
        # Other loads may change the table while this one works, so every plan but the first reads it again.
        self._is_fresh = not self.suffix
        # A batch that brought no new column. The next plan takes it, because no job has run since it was read.
        self._unwritten: Batch | None = None

    def add_columns(self) -> list[Job]:
        if not self.options.add_new_columns:
            return []
        # Rows that fail a check must not leave their columns behind. Without new columns, neither step has a job.
        if self.options.checks:
            self._run(self._check_name, partial(self._plan_for_new_columns, check=True))
        if not (job := self.jobs.run(self._add_name, self.table.location, self._plan_for_new_columns)):
            return []
        self._is_fresh, self._unwritten = False, None
        return [job]

    def write(self) -> list[Job]:
        job = self._run(self.name, self._plan)
        return [job] if job else []

    def _run(self, step: str, plan: Callable[[], Work | None]) -> Job | None:
        try:
            return self.jobs.run(step, self.table.location, plan, replan_if=self._can_take_fewer)
        except JobFailed as failure:
            raise self._explained(failure) from None

    def _plan_for_new_columns(self, *, check: bool = False) -> Work | None:
        """The job that adds the batch's new columns, or with ``check`` the one that first checks its rows."""
        if next_move(self.jobs.look_up(self.name, self.table.location), self.jobs.attempt) in (Move.WAIT, Move.ADOPT):
            return None
        batch = self._next_batch()
        new = self._new_columns(batch, adding=True)
        self._unwritten = None if new else batch
        if not (new and (write := self._prepare(batch, new))):
            return None
        # The write is planned now too, so that a refusal leaves the table as it was.
        self._work(batch, write)
        if check:
            return replace(Work.query(write.check(), **self.source.settings(write.rows)), repeatable=True)
        return add_columns_work(self.table, new)

    def _can_take_fewer(self, job: Job) -> bool:
        """Whether a feed's job failed for its number of partitions, and had files that can be split."""
        return bool(self.source.feed) and TOO_MANY_PARTITIONS in job.error_message and int(job.labels[_FILES]) > 1

    def _plan(self) -> Work | None:
        if self.source.feed:
            for job in filter(self._can_take_fewer, self.jobs.own_jobs(self.name)):
                self.source.feed.take_at_most(int(job.labels[_FILES]) // 2)
        batch = self._next_batch()
        self._new_columns(batch, adding=False)
        write = self._prepare(batch, ())
        work = self._work(batch, write)
        # The memory is made only for a load that has passed every check so far. Another task may have made it first.
        if work and (self._make_memory(write) or self._missed_tombstones()):
            return self._plan()
        # The same SQL may have read other content, so a job from before a clear never stands in for this one.
        return work and replace(work, repeatable=True)

    def _next_batch(self) -> Batch:
        """Read the table, its memory if this load needs it, and then the source."""
        bigquery, options = self.jobs.cloud.bigquery, self.options
        batch, self._unwritten = self._unwritten, None
        # An earlier job may have been waited for, and may have committed, since that batch or the table was read.
        has_jobs = any(map(self.jobs.own_jobs, (self._check_name, self._add_name, self.name)))
        if batch and not has_jobs:
            return batch
        if has_jobs or not self._is_fresh:
            self.table = self.kind.writable(self.kind.get(self.jobs.cloud))
        self._is_fresh = False
        if options.mode == "overwrite_partitions" and not Partitioning.of(self.table):
            raise Refused(
                f"write_mode='overwrite_partitions' needs a partitioned table, and {self.table.id} is not one."
            )
        memory = Memory.of(self.table)
        is_merge = options.mode == "merge"
        needed = memory and (self.source.feed or options.replaces_table or (is_merge and memory.has_tombstones))
        self.state = MemoryState.read(bigquery, memory) if memory and needed else None
        if self.state and is_merge:
            self.state.require_same_merge(describe_merge(options.keys, options.order))
        bounded = _bounded(options, Partitioning.of(self.table), self.table.cluster_fields)
        return self.source.within_partition_limit(self.source.next_batch(bounded, self.state), self.table)

    def _new_columns(self, batch: Batch, *, adding: bool) -> Schema:
        new = new_columns(batch.with_rows, {*by_key(self.table.schema), *self.options.ignored}, adding=adding)
        if new and not adding:
            found = ", ".join(f"{field.name!r} in {file}" for forms in new[:20] for field, file in [*forms.items()][:1])
            raise Refused(
                f"{self.table.id} lacks columns that the source has: {found}. Add them to the table, name them in "
                "ignore_columns, or set add_new_columns=True, which adds columns once in each run or clear of a task."
            )
        if columns := infer_schema(new):
            check_columns(columns)
        return columns

    def _prepare(self, batch: Batch, new: Schema) -> Write | None:
        """Match the batch's columns with the table's, and decide what an earlier run leaves to do."""
        options, footers = self.options, batch.with_rows
        compared: Sequence[Footer] = ()
        rest: Sequence[Footer] = footers
        if rerun := self._earlier_appends():
            compared, rest = self.source.split(rerun, footers)
            rerun.require_unmasked(self.table)
            log.info("An earlier run of this task appended %d rows. Only what the table lacks is added.", rerun.rows)
        if not footers:
            return None
        stored = tuple(column for column in self.table.schema + new if column.key not in options.ignored)
        by = Partitioning.of(self.table)
        if options.mode == "overwrite_partitions" and by and by.column in options.ignored:
            raise Refused(f"ignore_columns names {by.column!r}, which write_mode='overwrite_partitions' needs.")
        for column in self.table.schema:
            if column.key in options.ignored and column.mode == "REQUIRED" and options.mode != "merge":
                raise Refused(f"ignore_columns names {column.name!r}, which is REQUIRED in {self.table.id}.")
        read = columns_to_read(footers, stored, options)
        groups = group_files(compared, read)
        everything = [*groups, *group_files(rest, read, merging=options.mode == "merge")]
        uses_tombstones = self.state and self.state.tombstones_fit(describe_merge(options.keys, options.order))
        tombstones = self.state.memory.tombstones if self.state and uses_tombstones else None
        rows = Rows(everything, stored, self.source.query, len(groups))
        return Write(self.table, stored, rows, options, rerun, tombstones)

    def _earlier_appends(self) -> Rerun | None:
        """With only_new_files the history decides instead."""
        if self.options.mode != "append" or self.options.append_again or self.source.feed:
            return None
        committed = self.jobs.committed(self.name)
        return Rerun.after([as_append(job, self.jobs.statements(job), self.table.id) for job in committed])

    def _work(self, batch: Batch, write: Write | None) -> Work | None:
        """The job: a load job where the files fit as they are, or else one statement, or else one script."""
        source, feed = self.source, self.source.feed
        # A feed records even the files that have no rows.
        if not (write or (feed and batch.footers)):
            return None
        notes = self._notes(batch, write)
        if write and (load_job := source.load_job(batch, write, self.scratch)):
            return replace(load_job, notes=notes)
        settings = (source.settings(write.rows) if write else {}) | (feed.settings(batch) if feed else {})
        before, after = self._transaction(batch, write)
        if write is None:
            sql = ";\n".join([*before, *after])
        elif before or source.query or self.options.mode == "overwrite_partitions":
            sql = write.script(before, after, self._if_empty(write, in_transaction=bool(before)))
        else:
            sql = write.statement()
        return replace(Work.query(sql, notes, **settings), competes_for_lock=bool(before))

    def _notes(self, batch: Batch, write: Write | None) -> dict[str, str]:
        """What a later try or a clear must know about the job."""
        compared = (
            [footer for group in write.rows.groups[: write.rows.compared] for footer in group.footers] if write else []
        )
        notes = {} if self.source.query else {_FILES: str(len(batch.footers) - len(compared))}
        if batch.has_more:
            notes[_MORE_FILES] = "true"
        if write and write.rerun:
            notes[COMPARED] = str(write.rerun.rows if self.source.query else sum(f.rows for f in batch.footers))
        if write and self.options.mode == "append" and not self.source.feed and (ids := write.partition_range):
            notes[PARTITION] = ids[0]
        return notes

    def _transaction(self, batch: Batch, write: Write | None) -> tuple[list[str], list[str]]:
        """The statements before and after the write, for a load that uses the table's memory."""
        state, replaces_table = self.state, self.options.replaces_table
        if state and self.source.feed:
            before, after = self.source.feed.transaction(self.table, state, batch)
        elif state and (replaces_table or (write and write.tombstones)):
            before, after = state.begin(as_planned=False), (state.reset() if replaces_table else [])
        else:
            return [], []
        return before, [*after, "COMMIT TRANSACTION"]

    def _if_empty(self, write: Write, *, in_transaction: bool) -> str | None:
        """What the script does if a query gives no rows. It fails there, so that a retry runs the query again."""
        if not self.source.query:
            return None
        if write.rerun:
            return raising(str(write.rerun.refusal("the query now gives no rows")))
        if self.options.overwrites and self.options.on_empty == "fail":
            return raising(_NO_ROWS)
        return "ROLLBACK TRANSACTION" if in_transaction else f"SELECT {quote_string(_NO_ROWS)}"

    def _make_memory(self, write: Write | None) -> bool:
        """Make the history or the tombstones if this load needs them and the table has none. Says whether it did."""
        lacks_history = bool(self.source.feed) and not (self.state and self.state.history)
        lacks_tombstones = bool(write and self.options.remembers_deletes and not write.tombstones)
        if lacks_history:
            history.make_history(self.jobs, self.table)
        if write and lacks_tombstones:
            merge = describe_merge(self.options.keys, self.options.order)
            history.make_tombstones(self.jobs, self.table, write.tombstone_columns, merge)
        elif write and write.tombstones and self.state and self.state.tombstones:
            history.align_tombstones(self.jobs, self.state.tombstones, write.tombstone_columns)
        return lacks_history or lacks_tombstones

    def _missed_tombstones(self) -> bool:
        """Whether a merging feed's table has got its tombstones since its labels were read.

        The feed's job notices only the deletes that commit after the lock row was read, which is later.
        """
        if not (self.source.feed and self.options.mode == "merge" and self.state) or self.state.tombstones:
            return False
        memory = Memory.of(self.kind.get(self.jobs.cloud))
        return bool(memory and memory.has_tombstones)

    def _explained(self, failure: JobFailed) -> IcebergError:
        message = str(failure).removesuffix(CAN_BE_RETRIED)
        if CHECK_FAILED in message:
            return Refused(message)
        if _NO_ROWS.rstrip(".") in message and (error := when_empty(self.options, _NO_ROWS, "Check the query")):
            return error
        if TOO_MANY_PARTITIONS in message:
            return Refused(f"{message} {self.source.explain_partition_limit()}")
        if re.search(_BAD_SQL, message) and (arguments := self.options.arguments_with_sql):
            message += f" Check the SQL of {' and '.join(arguments)}."
        elif rerun := self._earlier_appends():
            # A comparison also fails on a bucket outside the dataset's location, or on a row access policy.
            message += f" {rerun.explain('the job that compares them failed')}"
        return JobFailed(message)


def _result(jobs: JobRunner, last: _Step, created: Result, alters: Sequence[Job], writes: Sequence[Job]) -> Result:
    table, source = last.table, last.source
    statements = [statement for job in writes for statement in jobs.statements(job)]
    own = [statement for statement in statements if statement.target == table.id and statement.rows]
    if source.query and not own and last.options.on_empty == "skip":
        raise NothingToDo(f"{_NO_ROWS} The table was left as it is.")
    inserted, updated, deleted = row_counts(own)
    files = sum(_files_loaded(job, inserted) for job in writes)
    read = (name for job in statements if is_temporary(job.target) for name in job.referenced if not is_temporary(name))
    changed = bool(inserted or updated or deleted or alters or created.changed)
    last_write = table.modified
    if source.feed:
        # The lock's time is that of the last load, whether or not DML moves the time of a managed table.
        last_write = last.state.modified if last.state else 0
    return Result(
        table=table.id,
        job_id=writes[-1].ref.id if writes else created.job_id,
        rows_inserted=inserted,
        rows_updated=updated,
        rows_deleted=deleted,
        files_loaded=None if source.query else files,
        bytes_billed=sum(job.bytes_billed or 0 for job in writes),
        changed=changed,
        schema_changes=(*created.schema_changes, *(words for job in alters for words in described_changes(job))),
        job=writes[-1] if writes else created.job,
        schema=table.schema,
        as_read=table,
        inputs=source.inputs or tuple(dict.fromkeys(read)),
        last_write=None if writes or changed else last_write,
    )


def _files_loaded(job: Job, inserted: int) -> int:
    is_all = _FILES not in job.labels or job.labels.get(COMPARED) == str(inserted)
    return len(job.source_uris) if is_all else int(job.labels[_FILES])


def _bounded(options: LoadOptions, by: Partitioning | None, clustering: Sequence[str] = ()) -> Collection[str]:
    """The columns whose least and greatest values the load can use."""
    return {name.lower() for name in clustering if name.lower() in options.keys} | ({by.column} if by else set())
