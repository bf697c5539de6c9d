"""An operator's own work, without the start of a task around it."""

import uuid
from datetime import UTC, datetime
from types import SimpleNamespace


def execute(operator, **arguments):
    """Run the operator class as the first try of a new run, and give what it returned."""
    from airflow.sdk import DAG

    task = operator(task_id="task", dag=DAG("benchmark"), **arguments)
    instance = SimpleNamespace(
        dag_id=task.dag_id, task_id=task.task_id, run_id=uuid.uuid4().hex, map_index=-1, try_number=1, max_tries=0
    )
    return task.execute({"ti": instance, "dag_run": SimpleNamespace(start_date=datetime.now(UTC))})
