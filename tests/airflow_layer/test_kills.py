"""Airflow kills a task in the same way whether a person stopped it or a new scheduler reset it."""

import threading
from contextlib import contextmanager
from functools import partial

import airflow
import pytest
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session

from airflow_iceberg_provider import compat
from airflow_iceberg_provider import context as task_context
from airflow_iceberg_provider.compat import AIRFLOW_3, AIRFLOW_3_4
from airflow_iceberg_provider.operators import BigQueryIcebergDMLOperator
from airflow_iceberg_provider.testing.dags import run_dag
from tests.support.loops import clear_once, loop, needs_loops

RESTORED = ["state", "try_number", *["id"] * AIRFLOW_3, *["working_set", "archived_reason"] * AIRFLOW_3_4]


@contextmanager
def stored_as(ti, state, later_try):
    """Gives the running task instance this state in Airflow's database, for the length of the block."""
    own_row = {"id": ti.id} if AIRFLOW_3_4 else {"dag_id": ti.dag_id}
    with create_session() as session:
        row = session.query(TaskInstance).filter_by(**own_row).one()
        before = {name: getattr(row, name) for name in RESTORED}
        if later_try and AIRFLOW_3:
            # Airflow 3.4 archives the row and adds another. Earlier versions give the same row a new id.
            row = row.prepare_db_for_next_try(session) or row
        if later_try and state == "running":
            # Before 3.4, a try gets its number only when it is scheduled.
            row.try_number = ti.try_number + 1
        row.state = state
        added = row.id if AIRFLOW_3_4 and later_try else None
    yield
    # A test run has no scheduler to go on from there, so the task gets its row back.
    with create_session() as session:
        rows = session.query(TaskInstance).execution_options(include_all_attempts=True)
        if added:
            rows.filter_by(id=added).delete()
        rows.filter_by(**own_row).update(before, synchronize_session=False)


@pytest.fixture
def kill_cancels(sandbox, new_dag):
    """Kills a task while its job runs and Airflow holds `state` for it. Gives whether the job was asked to stop."""
    sandbox.query("CREATE TABLE lake.t (a INT64) WITH CONNECTION us.lake OPTIONS(storage_uri='gs://lake/t')")

    def run(state, later_try=False, build=lambda insert: insert()):
        running = []

        def kill():
            with stored_as(running[-1], state, later_try):
                running[-1].task.on_kill()

        def prepare(context):
            running.append(context["ti"])
            sandbox.job_seconds = 60
            sandbox.inject("jobs.getQueryResults", status=503, call=kill)

        with new_dag() as dag:
            build(partial(BigQueryIcebergDMLOperator, task_id="t", sql="INSERT lake.t VALUES (1)", pre_execute=prepare))
        (error,) = (error for task in run_dag(dag, check=False).values() for error in task.errors)
        assert "stopped" in error
        return "jobs.cancel" in [request.operation for request in sandbox.requests]

    return run


@pytest.mark.parametrize("state", [None, "up_for_retry", "running"])
def test_a_task_that_another_try_takes_over_leaves_its_job_running(kill_cancels, state):
    if state == "running" and airflow.__version__.startswith("3.2."):
        pytest.skip("Airflow 3.2 cannot tell a task that a later try has started")
    assert not kill_cancels(state, later_try=True)


@pytest.mark.parametrize("state", ["running", "failed", "restarting"])
def test_a_task_that_is_terminated_marked_or_cleared_cancels_its_job(kill_cancels, state):
    assert kill_cancels(state)


@needs_loops
@pytest.mark.parametrize(("state", "later_try", "cancels"), [(None, True, False), ("restarting", False, True)])
def test_a_kill_in_a_loop_goes_by_its_own_iteration_and_not_the_latest(kill_cancels, state, later_try, cancels):
    def build(insert):
        def kill_second_try(context):
            if context["ti"].try_number == 2:
                insert.keywords["pre_execute"](context)

        loop(lambda: insert(pre_execute=kill_second_try), 2) >> clear_once("body.t", iteration=1)

    assert kill_cancels(state, later_try, build) == cancels


def test_a_job_is_left_running_when_airflow_does_not_answer(kill_cancels, monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(task_context, "STATE_TIMEOUT", 0)
    monkeypatch.setattr(compat, "stored_state", lambda _: answer.wait())
    try:
        assert not kill_cancels("failed")
    finally:
        answer.set()


def test_a_job_is_cancelled_and_the_log_says_why_when_the_state_cannot_be_read(kill_cancels, monkeypatch):
    def refuse(_):
        raise compat.stored_state_errors()[-1]("The connection was closed.")

    warnings = []
    monkeypatch.setattr(compat, "stored_state", refuse)
    monkeypatch.setattr(task_context.log, "warning", lambda message, *values: warnings.append(message % values))
    assert kill_cancels(None)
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
