"""Run a DAG through real Airflow in this process, and see what each task did."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any

from airflow.listeners import hookimpl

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
    compat.register_for_test(dag)
    errors, listeners = _Errors(), compat.task_listeners()
    listeners.register(errors)
    try:
        run = dag.test(**options)
    finally:
        listeners.unregister(errors)
    tasks = {}
    for ti in run.get_task_instances():
        name = _name(ti.task_id, ti.map_index)
        tasks[name] = TaskRun(ti.state and str(ti.state), ti.try_number, errors=errors.by_task.get(name, []))
    for task_id, map_index, key, value in compat.stored_xcoms(run):
        tasks[_name(task_id, map_index)].xcoms[key] = value
    failures = [f"{name}: {' '.join(task.errors[-1:])}" for name, task in tasks.items() if task.state == "failed"]
    if check and failures:
        raise DagRunFailed(f"DAG {dag.dag_id} failed. " + "\n".join(failures))
    return tasks


class _Errors:
    """A listener, because Airflow 3.2's test runs give callbacks no exception."""

    def __init__(self) -> None:
        self.by_task: dict[str, list[str]] = {}

    @hookimpl
    def on_task_instance_failed(self, task_instance: Any, error: object) -> None:
        self.by_task.setdefault(_name(task_instance.task_id, task_instance.map_index), []).append(str(error))


def _name(task_id: str, map_index: int | None) -> str:
    return task_id if map_index in (None, -1) else f"{task_id}[{map_index}]"
