"""Running users' SQL, and finding out what it changed."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from airflow_iceberg_provider.managed.parameters import query_parameters
from airflow_iceberg_provider.managed.runner import JobRunner
from airflow_iceberg_provider.managed.work import Work
from airflow_iceberg_provider.model.errors import AccessDenied, InvalidArgument, NotFound, ServiceError, Unavailable
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.jobs import Job
from airflow_iceberg_provider.model.results import Result
from airflow_iceberg_provider.model.sql import dotted_names


def run_sql(jobs: JobRunner, sql: str, params: object, table: TableId | None) -> Result:
    parameters = query_parameters(params)
    work = Work.query(sql, parameterMode="NAMED", queryParameters=parameters) if parameters else Work.query(sql)
    job = jobs.run("write", _location(jobs, work, table), lambda: work)
    assert job
    statements = committed(jobs.cloud.bigquery.child_jobs(job.ref) if job.children else [job])
    statements = [with_target(statement, jobs.cloud.project) for statement in statements]
    writes = [s for s in statements if not _temporary(s.target)]
    targets = list(dict.fromkeys(statement.target for statement in writes if statement.target))
    main = table if table in targets or not targets else targets[0]
    read = (source for statement in statements for source in statement.referenced if source not in targets)
    return replace(
        _counted(main, job, writes),
        inputs=tuple(dict.fromkeys(str(source) for source in read if not _temporary(source))),
        others=tuple(_counted(t, job, [s for s in writes if s.target == t]) for t in targets if t != main),
    )


def committed(statements: Iterable[Job]) -> list[Job]:
    """A script can succeed although it caught an error, or rolled a transaction back."""
    kept: list[Job] = []
    begin = 0
    for statement in statements:
        if statement.statement_type == "BEGIN_TRANSACTION":
            begin = len(kept)
        elif statement.statement_type == "ROLLBACK_TRANSACTION":
            del kept[begin:]
        elif not statement.failed:
            kept.append(statement)
    return kept


def with_target(statement: Job, project: str) -> Job:
    """Google promises a target in a job's statistics only for DML, CREATE and DROP. For others the text names it."""
    if statement.statement_type in ("ALTER_TABLE", "LOAD_DATA") and not statement.target:
        for name in dotted_names(statement.sql)[:1]:
            with suppress(InvalidArgument):
                return replace(statement, target=TableId.parse(name, project))
    return statement


def _temporary(table: TableId | None) -> bool:
    return bool(table and table.dataset.startswith("_script"))


def _counted(table: TableId | None, job: Job, statements: list[Job]) -> Result:
    inserted, updated, deleted = (sum(s.rows[kind] for s in statements if s.rows) for kind in range(3))
    return Result(
        table=str(table) if table else None,
        job_id=job.ref.id,
        rows_inserted=inserted,
        rows_updated=updated,
        rows_deleted=deleted,
        changed=any(any(s.rows) if s.rows else s.target and s.ddl_operation != "SKIP" for s in statements),
        job=job,
    )


def _location(jobs: JobRunner, work: Work, table: TableId | None) -> str:
    """Never a guess: in a wrong location an earlier try's job would look missing."""
    cloud = jobs.cloud
    if known := cloud.location or next((ref.location for ref in jobs.awaited), None):
        return known
    if table:
        return cloud.bigquery.dataset_location(table.dataset_id)
    try:
        return cloud.bigquery.dry_run(jobs.options.configure(work)).location
    except Unavailable:
        raise
    except ServiceError:
        # A statement such as DROP COLUMN stops being valid once it has run. All of its datasets share one location.
        for name in dotted_names(work.configuration["query"]["query"]):
            with suppress(InvalidArgument, NotFound, AccessDenied):
                return cloud.bigquery.dataset_location(TableId.parse(name, cloud.project).dataset_id)
        raise
