"""Run a DAG through real Airflow in this process, and see what each task did."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any

from airflow_iceberg_provider import compat


@dataclass
class TaskRun:
    state: str | None
    tries: int
    xcoms: dict[str, Any] = field(default_factory=dict)
    # The message of each try that failed.
    errors: list[str] = field(default_factory=list)

    @property
    def value(self) -> Any:
        """What the task returned."""
        return self.xcoms.get("return_value")


class DagRunFailed(AssertionError):
    pass


@cache
def _create_database() -> None:
    """A database that is already in use is never migrated."""
    import sqlalchemy
    from airflow.utils import db
    from airflow.utils.session import create_session

    with create_session() as session:
        empty = not sqlalchemy.inspect(session.get_bind()).get_table_names()
    if empty:
        db.upgradedb()


def run_dag(
    dag: Any, logical_date: datetime | None = None, *, check: bool = True, **options: Any
) -> dict[str, TaskRun]:
    """Run ``dag.test(**options)`` on the database of ``AIRFLOW_HOME``. Triggers run, but no asset watcher.

    Gives each task by its id, and a mapped one as ``id[index]``. Unless ``check`` is false, a failed task raises.
    """
    _create_database()
    if logical_date:
        options[compat.LOGICAL_DATE] = logical_date
    errors: dict[str, list[str]] = {}

    def record(context: Any) -> None:
        errors.setdefault(_name(context["ti"].task_id, context["ti"].map_index), []).append(str(context["exception"]))

    originals = [(task, name, getattr(task, name)) for task in dag.tasks for name in _CALLBACKS]
    compat.register_for_test(dag)
    try:
        for task, name, own in originals:
            setattr(task, name, [*(own if isinstance(own, list | tuple) else filter(None, [own])), record])
        run = dag.test(**options)
    finally:
        for task, name, own in originals:
            setattr(task, name, own)
    tasks = {}
    for ti in run.get_task_instances():
        name = _name(ti.task_id, ti.map_index)
        tasks[name] = TaskRun(ti.state and str(ti.state), ti.try_number, errors=errors.get(name, []))
    for task_id, map_index, key, value in compat.stored_xcoms(run):
        tasks[_name(task_id, map_index)].xcoms[key] = value
    failures = [f"{name}: {' '.join(task.errors[-1:])}" for name, task in tasks.items() if task.state == "failed"]
    if check and failures:
        raise DagRunFailed(f"DAG {dag.dag_id} failed. " + "\n".join(failures))
    return tasks


_CALLBACKS = ("on_failure_callback", "on_retry_callback")


def _name(task_id: str, map_index: int | None) -> str:
    return task_id if map_index in (None, -1) else f"{task_id}[{map_index}]"
