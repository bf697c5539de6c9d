"""Creating a managed table, or checking the one that is there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from airflow_iceberg_provider.managed import prefixes
from airflow_iceberg_provider.managed.alter import alter_table
from airflow_iceberg_provider.managed.columns import check_columns
from airflow_iceberg_provider.managed.policy_tags import set_policy_tags
from airflow_iceberg_provider.managed.runner import JobRunner
from airflow_iceberg_provider.managed.spec import TableSpec
from airflow_iceberg_provider.managed.work import Work
from airflow_iceberg_provider.model.arguments import choice
from airflow_iceberg_provider.model.errors import InvalidArgument, Refused
from airflow_iceberg_provider.model.jobs import Job
from airflow_iceberg_provider.model.results import Result
from airflow_iceberg_provider.model.schema import Schema, tags_by_path
from airflow_iceberg_provider.model.tables import Table

# A note on the job: it put the table on a prefix that was not the table's before.
_NEW_PREFIX = "iceberg-new-prefix"


def create_table(jobs: JobRunner, given: TableSpec, if_exists: str | None = None) -> Result:
    default = "fail" if given.query else "verify"
    if_exists = choice(if_exists or default, "if_exists", "verify", "evolve", "replace", "fail")
    bigquery = jobs.cloud.bigquery
    location = jobs.cloud.location or bigquery.dataset_location(given.id.dataset_id)
    # DDL cannot set policy tags, so a query's rows go in only after a patch has set them.
    fill_later = bool(given.query and tags_by_path(given.columns))
    existing = cache(lambda: bigquery.find_table(given.id))

    @cache
    def spec() -> TableSpec:
        if given.columns:
            return given
        if given.parquet:
            from airflow_iceberg_provider.managed.load import schema_from_parquet

            return replace(given, columns=schema_from_parquet(jobs.cloud, given.parquet))
        query = jobs.options.configure(Work.query(given.query or ""))
        return replace(given, columns=bigquery.dry_run(query, location).schema)

    def plan() -> Work | None:
        if table := existing():
            if if_exists == "fail":
                raise Refused(f"{given.id} already exists. Set if_exists to 'replace' or 'verify', or drop it first.")
            if if_exists != "replace":
                return None
            _check_replace(spec(), table, fill_later)
        verb = "CREATE OR REPLACE TABLE" if table else "CREATE TABLE"
        verb += " IF NOT EXISTS" if if_exists in ("verify", "evolve") else ""
        ddl = spec().ddl(verb, with_query=not fill_later, list_columns=bool(given.columns or not given.query))
        if table and table.storage_uri == given.storage_uri:
            return Work.query(ddl)
        if reason := prefixes.why_taken(jobs.cloud.storage, given.storage_uri, given.id):
            existing.cache_clear()
            if not table and existing():
                # Another run made this very table a moment ago.
                return plan()
            raise Refused(
                f"{given.id} cannot be stored at {given.storage_uri}: {reason}. BigQuery deletes the files under a "
                "storage_uri that its table does not track, so choose an empty folder outside any other table's."
            )
        return Work.query(ddl, {_NEW_PREFIX: "true"})

    job = jobs.run("write", location, plan)
    if job is None or job.ddl_operation == "SKIP":
        table = (None if job else existing()) or bigquery.get_table(given.id)
        return _evolve(jobs, spec(), table) if if_exists == "evolve" else _verify(spec(), table, table.schema)
    if _NEW_PREFIX in job.labels:
        _require_sole_owner(jobs, given, job)
    table = set_policy_tags(bigquery, bigquery.get_table(given.id), given.columns)
    if fill_later:
        insert = Work.query(f"INSERT INTO {given.id.sql}\n{given.query}")
        job = jobs.run("fill", location, lambda: insert) or job
    return Result(
        table=str(given.id),
        job_id=job.ref.id,
        rows_inserted=job.rows and job.rows[0],
        changed=True,
        job=job,
        schema=table.schema,
        inputs=tuple(str(source) for source in job.referenced if source != given.id),
    )


def _verify(spec: TableSpec, table: Table, columns: Schema) -> Result:
    _refuse_differences(spec, spec.differences(table, columns), "Alter the table, or change the task's arguments.")
    return Result(table=str(table.id), schema=table.schema)


def _evolve(jobs: JobRunner, spec: TableSpec, table: Table) -> Result:
    check_columns(spec.columns)
    changes, columns = spec.evolution(table.schema)
    _verify(spec, table, columns)
    # Each step is looked up, whatever is left to do, so that a retry reports what an earlier try changed.
    result = alter_table(jobs, table, changes, steps=("add", "widen", "relax"))
    if tags_by_path(spec.columns).items() <= tags_by_path(result.schema).items():
        return result
    tagged = set_policy_tags(jobs.cloud.bigquery, jobs.cloud.bigquery.get_table(table.id), spec.columns)
    return replace(result, changed=True, schema=tagged.schema)


def _check_replace(spec: TableSpec, table: Table, fill_later: bool) -> None:
    _refuse_differences(spec, spec.placement_differences(table), "BigQuery cannot replace it so: drop it first.")
    if lost := tags_by_path(table.schema).items() - tags_by_path(spec.columns).items():
        raise Refused(
            f"Replacing {table.id} would drop the policy tag of {', '.join(sorted(repr(path) for path, _ in lost))}. "
            "State the tags in schema_fields, or replace the rows with DML."
        )
    if fill_later:
        raise InvalidArgument(
            f"{table.id} cannot be replaced from sql with policy tags: its rows would be readable, or missing, until "
            "the tags were set again. Replace the rows with DML."
        )


def _refuse_differences(spec: TableSpec, differences: Iterable[str], advice: str) -> None:
    if found := list(differences):
        raise Refused(f"{spec.id} exists, but {'; '.join(found[:20])}. {advice}")


def _require_sole_owner(jobs: JobRunner, spec: TableSpec, job: Job) -> None:
    def plan() -> Work | None:
        reason = prefixes.rival(jobs.cloud, spec.storage_uri, job.target or spec.id, job.created, job.ended)
        reasons.append(reason)
        # Dropping leaves every file in place, and stops the new table's garbage collection.
        return Work.query(f"DROP TABLE IF EXISTS {spec.id.sql}") if reason and job.ddl_operation == "CREATE" else None

    reasons: list[str | None] = []
    undone = jobs.run("undo", job.ref.location, plan)
    if undone or any(reasons):
        raise Refused(
            f"Another table took {spec.storage_uri}, or a prefix that overlaps it, while {spec.id} was being made"
            f"{''.join(f': {reason}' for reason in reasons)}. The two would delete each other's files. "
            + (f"{spec.id} was dropped again: give it another folder." if undone else "Move one of them now.")
        )
