"""What the job chain relies on."""

import time

import pytest
from google.api_core import exceptions
from google.cloud import bigquery

from airflow_iceberg_provider.model.jobs import JobRef


def test_a_job_id_stays_used_after_its_job_failed(site):
    with pytest.raises(exceptions.BadRequest):
        site.run("SELECT ERROR('no')", job_id=site.name)
    with pytest.raises(exceptions.Conflict):
        site.run("SELECT 1", job_id=site.name)


def test_a_job_is_found_by_id_with_its_labels_and_sql(site):
    sql = 'SELECT 1\n-- changes: ["kept"]'
    site.run(sql, job_id=site.name, job_config=bigquery.QueryJobConfig(labels={"iceberg-try": "1"}))
    job = site.bigquery.get_job(site.name)
    assert (job.labels, job.query, job.state) == ({"iceberg-try": "1"}, sql, "DONE")
    assert job.created <= job.ended
    with pytest.raises(exceptions.NotFound):
        site.bigquery.get_job(f"{site.name}_unused")


def test_a_dry_run_gives_the_location_and_the_columns(site):
    site.managed()
    sql = f"SELECT status FROM `{site.dataset}.t`"
    checked = site.cloud.bigquery.dry_run({"query": {"query": sql, "useLegacySql": False}})
    assert (checked.location.lower(), checked.schema[0].name) == (site.location.lower(), "status")


def test_dml_names_its_target_and_counts_its_rows(site):
    site.managed()
    job = site.run("INSERT ~.t VALUES (1, 'a'), (2, 'b')")
    assert (job.destination.table_id, job.dml_stats.inserted_row_count) == ("t", 2)


def test_a_script_has_a_child_job_for_each_statement_newest_first(site):
    site.managed()
    script = site.run("BEGIN TRANSACTION; INSERT ~.t VALUES (1, 'a'); ROLLBACK TRANSACTION")
    children = list(site.bigquery.list_jobs(parent_job=script))
    assert [child.statement_type for child in children] == ["ROLLBACK_TRANSACTION", "INSERT", "BEGIN_TRANSACTION"]
    assert children[1].destination.table_id == "t"


def test_a_failed_statement_changes_nothing_and_a_failed_script_keeps_its_start(site):
    site.managed()
    failing = "INSERT ~.t SELECT n, IF(n = 3, ERROR('no'), 'x') FROM UNNEST([2, 3]) AS n"
    with pytest.raises(exceptions.BadRequest):
        site.run(f"INSERT ~.t VALUES (1, 'a'); {failing}")
    assert site.rows("SELECT id FROM ~.t") == [(1,)]


def test_ddl_says_whether_it_did_anything(site):
    verbs = ("CREATE TABLE IF NOT EXISTS", "CREATE TABLE IF NOT EXISTS", "CREATE OR REPLACE TABLE")
    jobs = [*(site.managed(verb=verb) for verb in verbs), *(site.run("DROP TABLE IF EXISTS ~.t") for _ in range(2))]
    assert [job.ddl_operation_performed for job in jobs] == ["CREATE", "SKIP", "REPLACE", "DROP", "SKIP"]


@pytest.mark.parametrize(
    "sql",
    ["ALTER TABLE ~.t ADD COLUMN note STRING", "INSERT ~.t VALUES (1, 'a')", "EXPORT TABLE METADATA FROM ~.t"],
    ids=["DDL", "DML", "export"],
)
@pytest.mark.unproven
def test_a_request_for_no_results_may_return_at_the_end_of_the_job(site, sql):
    site.managed()
    job = site.bigquery.query(sql.replace("~", f"`{site.dataset}`"), job_retry=None)
    ref = JobRef(project=job.project, location=job.location, id=job.job_id)
    while site.cloud.bigquery.is_running_after(ref, 10):
        time.sleep(0.1)
    site.report(returns_at_the_end=site.bigquery.get_job(job).state == "DONE")
    job.result()
    assert job.error_result is None
