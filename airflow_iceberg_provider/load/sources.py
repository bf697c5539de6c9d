"""The two sources of a load, Parquet files and a query: what each holds now, and the job settings that read it."""

from __future__ import annotations

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from airflow_iceberg_provider.jobs.config import PARQUET, Work, named_parameters, query_parameters
from airflow_iceberg_provider.load.casts import Rows, definition_name
from airflow_iceberg_provider.load.files import (
    MAX_FILES,
    Batch,
    File,
    Footer,
    SourceUri,
    job_uris,
    list_files,
    parse_sources,
    read_footers,
)
from airflow_iceberg_provider.load.local_upload import upload_work
from airflow_iceberg_provider.load.new_files import MAX_LISTED_FILES, Feed
from airflow_iceberg_provider.load.options import FileOptions, LoadOptions
from airflow_iceberg_provider.load.rerun import Rerun
from airflow_iceberg_provider.load.schema_mapping import (
    NEEDS_QUERY,
    as_field,
    file_columns,
    group_files,
    infer_schema,
    known_values,
    partition_range,
    require_plain_names,
)
from airflow_iceberg_provider.load.sql import Write
from airflow_iceberg_provider.managed.history import MemoryState
from airflow_iceberg_provider.managed.kinds import kind_of
from airflow_iceberg_provider.model.arguments import text
from airflow_iceberg_provider.model.errors import (
    IcebergError,
    InvalidArgument,
    NotFound,
    NothingToDo,
    Refused,
    ServiceError,
    Unavailable,
)
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.schema import Column, Schema, by_key
from airflow_iceberg_provider.model.sql import is_recursive, quote_name, single_query
from airflow_iceberg_provider.model.tables import Partitioning, Resource, Table

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud
    from airflow_iceberg_provider.jobs.runner import JobRunner

log = logging.getLogger(__name__)

_MAX_LOAD_BYTES = 15 * 2**40
# A statement may name 1,000 tables, and one is the destination.
_MAX_GROUPS = 999
# One job may change this many partitions of a table. BigQuery's error for more has these words.
_MAX_PARTITIONS, TOO_MANY_PARTITIONS = 4000, "Too many partitions"
_PARTITION_LIMIT = f"One job may change {_MAX_PARTITIONS:,} partitions, so nothing was loaded."
_FEWER_PARTITIONS = "Load a shorter span of time in each task, or use a table that is partitioned by month or year."


class Source(ABC):
    """What a load asks of its source. The defaults are those of a source whose rows only the job itself can see."""

    # The SQL, if the source is a query.
    query: str | None = None
    # Chooses the files, with only_new_files.
    feed: Feed | None = None
    is_local = False
    # The URIs to name in the lineage. A query's inputs are known only from its job.
    inputs: tuple[str, ...] = ()

    @abstractmethod
    def read_ahead(self) -> None:
        """Begin the reads that need nothing of the table, while the load reads or makes that."""

    @abstractmethod
    def next_batch(self, bounded: Collection[str], state: MemoryState | None) -> Batch:
        """What to load now, if there is anything, with the bounds of the columns in ``bounded``."""

    def within_partition_limit(self, batch: Batch, table: Table) -> Batch:
        """Refuse a batch that is known to have rows in too many partitions. A feed takes its oldest files instead."""
        return batch

    def explain_partition_limit(self) -> str:
        """What to do about a job that would change too many partitions."""
        return f"{_PARTITION_LIMIT} {_FEWER_PARTITIONS}"

    def split(self, rerun: Rerun, footers: Sequence[Footer]) -> tuple[Sequence[Footer], Sequence[Footer]]:
        """For an append after a clear, what must be compared with the table's rows, and what is surely new."""
        return footers, ()

    def load_job(self, batch: Batch, write: Write, scratch: Path) -> Work | None:
        """The load job that does the write, or ``None`` if it takes SQL. Refuses a batch that neither may write."""
        return None

    @abstractmethod
    def settings(self, rows: Rows) -> Resource:
        """The job settings with which SQL reads the source."""


class FileSource(Source):
    """Lists its files once, and reads each footer once, however often the load plans again."""

    def __init__(self, jobs: JobRunner, files: FileOptions, options: LoadOptions) -> None:
        self.feed = Feed(jobs, files, options) if files.only_new else None
        self.is_local = files.is_local
        self.inputs = tuple(str(source) if source.bucket else f"file://{source}" for source in files.sources)
        self._jobs = jobs
        self._files = files
        self._options = options
        self._footers: dict[File, Footer] = {}

    def read_ahead(self) -> None:
        # Only SQL needs the buckets' settings, and a feed may well find nothing to load.
        if self._needs_sql and not self.feed:
            for bucket in {source.bucket for source in self._files.sources if source.bucket}:
                self._jobs.reads.begin(self._jobs.cloud.storage.bucket_settings, bucket)
        self._jobs.reads.begin(self._list_files)

    def next_batch(self, bounded: Collection[str], state: MemoryState | None) -> Batch:
        listed, unmatched = self._listing
        # The folders of a feed that has run before may well be empty, once old files have been cleared away.
        may_be_empty = self.feed and state and state.history_started
        if len(unmatched) == len(self._files.sources) and not may_be_empty:
            return self._empty(_no_match(unmatched))
        if unmatched and not may_be_empty:
            if self._options.overwrites or self._options.on_empty == "fail":
                raise NotFound(f"{_no_match(unmatched)} The other source_uris were not loaded without it.")
            log.warning("%s Loading the other source_uris.", _no_match(unmatched))
        elif unmatched:
            log.warning("%s That is no error, because the table has loaded files before.", _no_match(unmatched))
        if not (listed or self.feed):
            return self._empty("files_created_after and exclude_files leave out every file.")
        files, batch = self.feed.choose(listed, state) if self.feed else (listed, Batch())
        unread = [file for file in files if file not in self._footers]
        self._footers.update(zip(unread, read_footers(self._jobs.cloud, unread, bounded), strict=True))
        batch = batch._replace(footers=[self._footers[file] for file in files])
        if unread:
            log.info("Found %d rows in %d files.", sum(footer.rows for footer in batch.footers), len(files))
        if self._options.overwrites and not batch.with_rows:
            return self._empty(f"The files, such as {files[0]}, have no rows to overwrite with.")
        if self._needs_sql:
            # This is checked now, so that the load is refused before it creates a table.
            require_plain_names(batch.with_rows)
        return batch

    def within_partition_limit(self, batch: Batch, table: Table) -> Batch:
        by, options = Partitioning.of(table), self._options
        # Each file shows at most two of its partitions. A merge may have no use for older rows, or for deletes.
        may_pass_over_rows = (options.order or options.delete_when) and not self.feed
        if not by or 2 * len(batch.footers) <= _MAX_PARTITIONS or may_pass_over_rows or by.column in options.ignored:
            return batch
        column = by_key(table.schema)[by.column]
        values = known_values(group_files(batch.with_rows, (column,), merging=True), column)
        partitions = set()
        for place, footer in enumerate(batch.footers):
            partitions |= {value and by.id_of(value) for value in values.get(footer.file, ())}
            if len(partitions) > _MAX_PARTITIONS and self.feed:
                return batch._replace(footers=batch.footers[:place], has_more=True, listing=None)
            if len(partitions) > _MAX_PARTITIONS:
                raise Refused(
                    f"The files have rows in too many partitions of {table.id}. {self.explain_partition_limit()}"
                )
        return batch

    def explain_partition_limit(self) -> str:
        if self.feed:
            return f"{_PARTITION_LIMIT} {self.feed.oldest} alone changes more. Split it, and name it in exclude_files."
        return super().explain_partition_limit()

    def split(self, rerun: Rerun, footers: Sequence[Footer]) -> tuple[Sequence[Footer], Sequence[Footer]]:
        if self.is_local:
            raise rerun.refusal("local files cannot be compared with the table's rows")
        if not footers:
            raise rerun.refusal("the files now have no rows")
        return rerun.split(dict(zip(self._uris(footers), footers, strict=True)))

    def load_job(self, batch: Batch, write: Write, scratch: Path) -> Work | None:
        table, rows = write.table, write.rows
        _require_outside_table(batch, table)
        if self._options.mode == "overwrite" and self._options.where is None:
            _require_whole_source(self._files.sources, rows, table)
        if self.is_local:
            return upload_work(table.id, rows, scratch / "upload.parquet")
        if kind_of(table.id).takes_load_jobs and rows.loads_as_is and not (self._needs_sql or write.rerun):
            return self.load_work(table.id, rows)
        try:
            self._require_queryable(batch.with_rows, table)
        except Refused as why:
            raise write.rerun.refusal(f"they cannot be compared. {str(why)[:-1]}") if write.rerun else why from None
        return None

    def load_work(self, table: TableId, rows: Rows) -> Work:
        """The load job for files that fit the table as they are."""
        if sum(footer.file.size for footer in rows.groups[0].footers) > _MAX_LOAD_BYTES:
            raise InvalidArgument("The files are past BigQuery's limit of 15 TB for a load job. Split the load.")
        return Work.load(table, sourceUris=self._uris(rows.groups[0].footers))

    def settings(self, rows: Rows) -> Resource:
        """Each group of files is a temporary external table."""
        if len(rows.groups) > _MAX_GROUPS:
            raise InvalidArgument(
                f"The files have {len(rows.groups):,} schemas, past the limit of {_MAX_GROUPS}. Split the load."
            )
        common = {**PARQUET, "parquetOptions": {"enumAsString": True, "enableListInference": False}}
        tables = ({**common, "sourceUris": self._uris(group.footers)} for group in rows.groups)
        return {"tableDefinitions": {definition_name(number): table for number, table in enumerate(tables)}}

    @property
    def _needs_sql(self) -> bool:
        """Whether the arguments rule out a load job, whatever the files are like."""
        return bool(self._options.mode != "append" or self._options.checks or self.feed)

    def _require_queryable(self, footers: Sequence[Footer], table: Table) -> None:
        """Refuse files that a load job could read, but a temporary external table cannot."""
        require_plain_names(footers)
        for bucket in sorted({footer.file.bucket for footer in footers if footer.file.bucket}):
            advice = f"{NEEDS_QUERY} Copy the files to a bucket in {table.location}."
            self._jobs.cloud.require_colocated(bucket, table.id.dataset_id, advice, table.location, self._jobs.reads)

    def _uris(self, footers: Sequence[Footer]) -> list[str]:
        """Each file is named, so that one that arrived after the listing is not loaded unchecked."""
        return job_uris(self._jobs.cloud, [footer.file for footer in footers])

    @cached_property
    def _listing(self) -> tuple[list[File], list[SourceUri]]:
        return self._jobs.reads.take(self._list_files)

    def _list_files(self) -> tuple[list[File], list[SourceUri]]:
        after, limit = self._files.created_after, MAX_LISTED_FILES if self.feed else MAX_FILES

        def leaves_out(file: File) -> bool:
            return (after is not None and file.created <= after) or self._files.excludes(str(file))

        return list_files(self._jobs.cloud, self._files.sources, leaves_out, limit)

    def _empty(self, found: str) -> Batch:
        if error := when_empty(self._options, found, "Check source_uris"):
            raise error
        return Batch()


class QuerySource(Source):
    """A query, whose columns stand in for a file's footer."""

    query: str

    def __init__(self, jobs: JobRunner, sql: object, params: object) -> None:
        self.query = single_query(text(sql, "sql"), "sql")
        self._settings = named_parameters(query_parameters(params))
        self._jobs = jobs

    def read_ahead(self) -> None:
        self._jobs.reads.begin(self._dry_run, self.query)

    def next_batch(self, bounded: Collection[str], state: MemoryState | None) -> Batch:
        return self._batch

    def settings(self, rows: Rows) -> Resource:
        return self._settings

    @cached_property
    def _batch(self) -> Batch:
        """A dry run gives the query's columns. Only the job itself finds out whether there are rows."""
        columns = self._jobs.reads.take(self._dry_run, self.query)
        keys = {column.key for column in columns}
        # BigQuery makes such names up for a result, as f0_ for an expression and as id_1 for a second id.
        doubtful = [key for key in keys if re.fullmatch(r"f\d+_", key) or re.sub(r"_\d+$", "", key) in keys - {key}]
        if doubtful and not self._gives_names(doubtful):
            raise InvalidArgument(
                f"The query has a column without a name of its own, which BigQuery calls {min(doubtful)}. Its columns "
                "match the table's by name, so name each with AS."
            )
        fields = tuple(as_field(column)._replace(empty=self._is_bare_null(column)) for column in columns)
        return Batch([Footer(File(None, "the query", 0), 1, fields, "")])

    def _gives_names(self, names: Sequence[str]) -> bool:
        """Whether the query itself names these columns. A name that BigQuery made up cannot be selected from it."""
        if is_recursive(self.query):
            return set(names) <= set(re.findall(r"\w+", self.query.lower()))
        try:
            self._dry_run(f"SELECT {', '.join(map(quote_name, names))} FROM ({self.query})")
        except Unavailable:
            raise
        except ServiceError:
            return False
        return True

    def _dry_run(self, sql: str) -> Schema:
        configuration = self._jobs.options.configure(Work.query(sql, **self._settings))
        return self._jobs.cloud.bigquery.dry_run(configuration, self._jobs.cloud.location).schema

    def _is_bare_null(self, column: Column) -> bool:
        """BigQuery calls the type of ``NULL AS note`` INT64, although it fits any column."""
        return column.type_sql == "INT64" and column.key in self._names_after_null

    @cached_property
    def _names_after_null(self) -> set[str]:
        names = re.findall(r"(?i)\bNULL\s+(?:AS\b\s*)?(`[^`]+`|\w+)", self.query)
        return {name.strip("`").lower() for name in names}


def schema_from_parquet(cloud: Cloud, source_uris: object) -> Schema:
    """The files' columns and ``key=value`` folders, in the types that loading them wants."""
    files, unmatched = list_files(cloud, parse_sources(source_uris, "schema_from_parquet"))
    if unmatched or not files:
        raise NotFound(f"{_no_match(unmatched)} Check schema_from_parquet.")
    return infer_schema(file_columns(read_footers(cloud, files)).values())


def when_empty(options: LoadOptions, found: str, advice: str) -> IcebergError | None:
    """The error that ``on_empty`` asks for, or ``None`` if the task is to succeed."""
    message = f"{found} The table was left as it is."
    if options.on_empty == "fail":
        return NotFound(f"{message} {advice}, or set on_empty to 'skip' or 'succeed'.")
    log.info("%s", message)
    return NothingToDo(message) if options.on_empty == "skip" else None


def _require_outside_table(batch: Batch, table: Table) -> None:
    folder = str(table.storage_uri)
    for file in (footer.file for footer in batch.footers if str(footer.file).startswith(folder)):
        raise Refused(
            f"{file} lies in the storage_uri of {table.id}. A file there is either the table's own, whose rows "
            "would be doubled, or one that BigQuery will delete. Keep source files in another folder."
        )


def _require_whole_source(sources: Sequence[SourceUri], rows: Rows, table: Table) -> None:
    """Refuse to replace every row from a folder that names a column's value, or the date of its only partition."""
    paths: Mapping[object, str] = {given: unquote(given.name) for given in sources}
    keys = {key.lower() for path in paths.values() for key in re.findall(r"([^/=]+)=", path)}
    patterns = [rf"(?<![^/]){re.escape(key)}=[^/]*[^/*][^/]*" for key in keys & by_key(rows.stored).keys()]
    if (ids := partition_range(rows.groups, table)) and ids[0] == ids[1]:
        year, rest = ids[0][:4], [f"0?{int(part)}" for part in re.findall("..", ids[0][4:])]
        # A whole date is not the name of its month or its year: it may be that of a daily snapshot.
        patterns.append(r"(?<!\d)" + r"\D*".join([year, *rest]) + (r"(?!\d)" if rest[1:] else r"(?![-/_]?\d)"))
    for given, path in paths.items() if patterns else ():
        if part := re.search("|".join(patterns), path, re.IGNORECASE):
            raise Refused(
                f"{given} holds only the part {part[0]} of the data, but the overwrite would delete every row of "
                f"{table.id}. Give overwrite_where for that part, or overwrite_where='TRUE' to replace the table."
            )


def _no_match(sources: Sequence[SourceUri]) -> str:
    return f"No file matches {', '.join(map(str, sources[:10])) or 'an empty list of sources'}."
