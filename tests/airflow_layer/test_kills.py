"""Airflow kills a task in the same way whether a person stopped it or a new scheduler reset it."""

import threading
import uuid

import airflow
import pytest
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session

from airflow_iceberg_provider import compat
from airflow_iceberg_provider import context as task_context
from airflow_iceberg_provider.compat import AIRFLOW_3
from airflow_iceberg_provider.operators import BigQueryIcebergDMLOperator

LATER_TRY = {"try_number": 2, **({"id": uuid.UUID(int=1)} if AIRFLOW_3 else {})}


def store(dag_id, values):
    """Changes the task's row, and gives what it held."""
    with create_session() as session:
        row = session.query(TaskInstance).filter_by(dag_id=dag_id)
        before = {name: getattr(row.one(), name) for name in values}
        row.update(values, synchronize_session=False)
    return before


@pytest.fixture
def kill_cancels(sandbox, run_task):
    """Kills a task while its job runs and its row holds `values`. Gives whether the job was asked to stop."""
    sandbox.query("CREATE TABLE lake.t (a INT64) WITH CONNECTION us.lake OPTIONS(storage_uri='gs://lake/t')")
    sandbox.job_seconds = 60

    def run(values):
        tasks = []

        def kill():
            before = store(tasks[0].dag_id, values)
            tasks[0].on_kill()
            store(tasks[0].dag_id, before)

        sandbox.inject("jobs.getQueryResults", status=503, call=kill)
        remember = {"pre_execute": lambda context: tasks.append(context["ti"].task)}
        task = run_task(BigQueryIcebergDMLOperator, check=False, sql="INSERT lake.t VALUES (1)", **remember)
        assert "stopped" in task.errors[0]
        return "jobs.cancel" in [request.operation for request in sandbox.requests]

    return run


@pytest.mark.parametrize("values", [{"state": None}, {"state": "up_for_retry"}, LATER_TRY], ids=str)
def test_a_task_that_another_try_takes_over_leaves_its_job_running(kill_cancels, values):
    if values is LATER_TRY and airflow.__version__.startswith("3.2."):
        pytest.skip("Airflow 3.2 cannot tell a task that a later try has started")
    assert not kill_cancels(values)


@pytest.mark.parametrize("state", ["running", "failed", "restarting"])
def test_a_task_that_is_terminated_marked_or_cleared_cancels_its_job(kill_cancels, state):
    assert kill_cancels({"state": state})


def test_a_job_is_left_running_when_airflow_does_not_answer(kill_cancels, monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(task_context, "STATE_TIMEOUT", 0)
    monkeypatch.setattr(compat, "stored_state", lambda _: answer.wait())
    try:
        assert not kill_cancels({"state": "failed"})
    finally:
        answer.set()


def test_a_job_is_cancelled_and_the_log_says_why_when_the_state_cannot_be_read(kill_cancels, monkeypatch):
    def refuse(_):
        raise compat.stored_state_errors()[-1]("The connection was closed.")

    warnings = []
    monkeypatch.setattr(compat, "stored_state", refuse)
    monkeypatch.setattr(task_context.log, "warning", lambda message, *values: warnings.append(message % values))
    assert kill_cancels({"state": None})
    assert "The connection was closed." in warnings[0]


def test_a_signal_after_the_task_has_failed_leaves_its_job_to_the_retry(sandbox, run_task):
    sandbox.query("CREATE TABLE lake.t (a INT64) WITH CONNECTION us.lake OPTIONS(storage_uri='gs://lake/t')")
    sandbox.job_seconds = 60
    sandbox.inject("jobs.get*", 403, "accessDenied", times=None, match=lambda _: sandbox.jobs())
    tasks = []
    remember = {"pre_execute": lambda context: tasks.append(context["ti"].task)}
    task = run_task(BigQueryIcebergDMLOperator, check=False, sql="INSERT lake.t VALUES (1)", **remember)
    assert "Could not read job" in task.errors[0]
    tasks[0].on_kill()
    assert "jobs.cancel" not in [request.operation for request in sandbox.requests]
