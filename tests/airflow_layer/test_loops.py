"""The write guarantee in the loops and mapped tasks of Airflow 3.4, where a clear can make new task instances."""

import pytest
from airflow.models.taskinstance import TaskInstance
from airflow.providers.common.compat.sdk import task, task_group
from airflow.utils.session import create_session

from airflow_iceberg_provider import compat
from airflow_iceberg_provider.model.jobs import digest
from airflow_iceberg_provider.operators import BigQueryIcebergDMLOperator as DML
from airflow_iceberg_provider.operators import BigQueryIcebergLoadParquetOperator as Load
from airflow_iceberg_provider.testing.dags import run_dag
from tests.support.loops import GATE, clear_once, loop, needs_loops

pytestmark = needs_loops

INSERT = "INSERT lake.t VALUES ({{ loop.index }})"


@pytest.fixture(autouse=True)
def _as_under_a_scheduler(monkeypatch):
    """A test run gives each first try job ids of its own, which would hide two task instances that share theirs."""
    monkeypatch.setattr(compat, "is_test_run", lambda *_: False)


@pytest.fixture
def rows(sandbox):
    sandbox.query("CREATE TABLE lake.t (a INT64) WITH CONNECTION us.lake OPTIONS(storage_uri='gs://lake/t')")
    return lambda: [row["a"] for row in sandbox.query("SELECT a FROM lake.t ORDER BY a")]


def fail_tries(*numbers):
    """Arguments that make these tries fail after their write."""

    def fail(context, _):
        if context["ti"].try_number in numbers:
            raise RuntimeError("The worker was lost.")

    return {"retries": 1, "post_execute": fail}


def test_each_iteration_writes_once_however_often_it_is_tried(new_dag, rows, deferrable):
    with new_dag() as dag:
        loop(lambda: DML(task_id="t", sql=INSERT, deferrable=deferrable, **fail_tries(1)), 3)
    tasks = run_dag(dag)
    assert rows() == [1, 2, 3]
    iterations = [tasks[f"body.t#{index}"] for index in (1, 2, 3)]
    assert [(task.tries, task.errors) for task in iterations] == [(2, ["The worker was lost."])] * 3
    assert len({task.value["job_id"] for task in iterations}) == 3


def test_each_index_of_a_mapped_task_writes_in_each_iteration(new_dag, rows):
    statements = [f"INSERT lake.t VALUES ({{{{ loop.index }}}}{index})" for index in range(2)]
    with new_dag() as dag:
        loop(lambda: DML.partial(task_id="t").expand(sql=statements), 2)
    assert run_dag(dag)["body.t#2[1]"].value["rows_inserted"] == 1
    assert rows() == [10, 11, 20, 21]


def test_a_test_run_keeps_the_iterations_apart_and_finds_their_jobs(new_dag, rows, monkeypatch):
    monkeypatch.setattr(compat, "is_test_run", lambda *_: True)
    with new_dag() as dag:
        loop(lambda: DML(task_id="t", sql=INSERT, **fail_tries(1)), 2)
    run_dag(dag)
    assert rows() == [1, 2]


def test_clearing_one_iteration_runs_its_sql_again(new_dag, rows):
    with new_dag() as dag:
        loop(lambda: DML(task_id="t", sql=INSERT), 3) >> clear_once("body.t", iteration=2)
    run_dag(dag)
    assert rows() == [1, 2, 2, 3]


@pytest.mark.parametrize("failing", [(), (1,)], ids=["first try", "retried"])
def test_iterations_that_a_clear_makes_anew_run_their_sql_again(new_dag, rows, failing):
    """Their try numbers start again, so they would look like retries, or like tries older than the last job."""
    with new_dag() as dag:
        loop(lambda: DML(task_id="t", sql=INSERT, **fail_tries(*failing)), 2) >> clear_once(GATE, iteration=1)
    run_dag(dag)
    assert rows() == [1, 2, 2]


def test_an_append_that_a_clear_makes_anew_adds_only_the_late_file(sandbox, new_dag, rows):
    @task
    def deliver(*, loop):
        value = 10 * loop.index + loop.trajectory
        sandbox.put_parquet(f"gs://lake/in/{loop.index}/{value}.parquet", [{"a": value}])

    def body():
        deliver() >> Load(task_id="t", table="lake.t", source_uris="gs://lake/in/{{ loop.index }}/*.parquet")

    with new_dag() as dag:
        loop(body, 2) >> clear_once(GATE, iteration=1)
    run_dag(dag)
    assert rows() == [11, 21, 22]


@pytest.mark.parametrize("kind", ["task", "group", "task from before the upgrade"])
def test_a_mapped_task_keeps_its_job_ids_and_tells_a_clear_from_a_retry(new_dag, rows, kind):
    statements = [f"INSERT lake.t VALUES ({index})" for index in range(2)]

    @task_group(prefix_group_id=False)
    def group(sql):
        DML(task_id="t", sql=sql, **fail_tries(1, 3))

    @task
    def age(ti):
        # Airflow's migration leaves older rows outside any region, and a clear replaces them with new ones.
        if kind == "task from before the upgrade":
            forget_regions(ti.dag_id)
        return ti.run_id

    with new_dag() as dag:
        mapped = group if kind == "group" else DML.partial(task_id="t", **fail_tries(1, 3))
        mapped.expand(sql=statements) >> age() >> clear_once("t")
    tasks = run_dag(dag)
    second = tasks["t[1]"]
    assert (rows(), second.tries) == ([0, 0, 1, 1], 4)
    instance = digest(compat.base_url().rstrip("/"), dag.dag_id, tasks["age"].value, "t", 1)
    assert second.value["job_id"].endswith(f"{instance}_write_1")


def forget_regions(dag_id):
    from airflow.models.dynamic_region import SENTINEL_REGION_ID, DynamicRegion

    with create_session() as session:
        rows = session.query(TaskInstance).execution_options(include_all_attempts=True).filter_by(dag_id=dag_id)
        rows.update({"region_id": SENTINEL_REGION_ID})
        session.query(DynamicRegion).filter_by(dag_id=dag_id).delete()
