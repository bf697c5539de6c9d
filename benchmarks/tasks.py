"""An operator's own work, without the start of a task around it."""

import uuid
from datetime import UTC, datetime
from types import SimpleNamespace


def execute(operator, clears=0, **arguments):
    """Run the operator class in a new run, and again after each of `clears` clears. Give what it returned last."""
    from airflow.sdk import DAG

    task = operator(task_id="task", dag=DAG("benchmark"), **arguments)
    instance = {"dag_id": task.dag_id, "task_id": task.task_id, "run_id": uuid.uuid4().hex, "map_index": -1}
    run = SimpleNamespace(start_date=datetime.now(UTC))
    for earlier in range(clears + 1):
        ti = SimpleNamespace(**instance, try_number=earlier + 1, max_tries=earlier)
        result = task.execute({"ti": ti, "dag_run": run})
    return result
