"""The loops of Airflow 3.4, and a way to clear their tasks during a test run."""

import pytest
from airflow.models import taskinstance
from airflow.providers.common.compat.sdk import task, task_group
from airflow.utils.session import create_session

from airflow_iceberg_provider.compat import AIRFLOW_3_4

needs_loops = pytest.mark.skipif(not AIRFLOW_3_4, reason="Loops came with Airflow 3.4")
# Airflow's own task that ends each iteration. Clearing it discards the later iterations, which are then made anew.
GATE = "body.__loop_gate"


def loop(body, iterations):
    return task_group(group_id="body")(body).loop(max_iterations=iterations)


def clear_once(*task_ids, iteration=None):
    """A task that clears others as Airflow's API does. The DAG run is still running, so it keeps its start."""

    @task
    def clear(ti):
        with create_session() as session:
            rows = session.query(taskinstance.TaskInstance).filter_by(dag_id=ti.dag_id)
            chosen = [row for row in rows if row.task_id in task_ids and iteration in (None, row.region_index)]
            whole = [(ti.dag_id, ti.run_id, task_id) for task_id in task_ids if iteration is None]
            taskinstance.clear_task_instances_for_runs(chosen, session=session, whole_task_keys=whole)

    return clear()
