"""Run a DAG through real Airflow in this process, and see what each task did."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from importlib import import_module
from typing import Any

import sqlalchemy
from airflow.listeners import hookimpl
from airflow.models import xcom
from airflow.utils import db
from airflow.utils.session import create_session

from airflow_iceberg_provider.compat import AIRFLOW_3, AIRFLOW_3_4


@dataclass
class TaskRun:
    """What one task instance did in a test run."""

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
    """A task of the DAG failed. The message has each failed task's last error."""


def run_dag(
    dag: Any, logical_date: datetime | None = None, *, check: bool = True, **options: Any
) -> dict[str, TaskRun]:
    """Run ``dag.test(**options)`` on the database of ``AIRFLOW_HOME``. Deferred tasks run; asset watchers do not.

    :param check: Raise ``DagRunFailed`` if a task fails.
    :return: Each task by its id. A mapped task has one entry for each index, named ``id[index]``. A task in a loop
        has one for each iteration, named ``id#iteration``, or ``id#iteration[index]`` if it is also mapped.
    """
    _create_database()
    if logical_date:
        options["logical_date" if AIRFLOW_3 else "execution_date"] = logical_date
    _register(dag)
    errors, listeners = _ErrorListener(), _listener_manager()
    listeners.register(errors)
    try:
        run = dag.test(**options)
    finally:
        listeners.unregister(errors)
    tasks = {}
    for ti in run.get_task_instances():
        name = _stored_name(ti)
        tasks[name] = TaskRun(
            ti.state and str(ti.state), ti.try_number, _stored_xcoms(ti), errors.by_task.get(name, [])
        )
    failures = [f"{name}: {' '.join(task.errors[-1:])}" for name, task in tasks.items() if task.state == "failed"]
    if check and failures:
        raise DagRunFailed(f"DAG {dag.dag_id} failed. " + "\n".join(failures))
    return tasks


@cache
def _create_database() -> None:
    """Create Airflow's tables in an empty database. One that already has tables is never migrated."""
    with create_session() as session:
        empty = not sqlalchemy.inspect(session.get_bind()).get_table_names()
    if empty:
        db.upgradedb()


def _register(dag: Any) -> None:
    """Let ``dag.test()`` run a DAG that no file in the DAG folder defines. On Airflow 3 this needs 3.2 or later."""
    if AIRFLOW_3:
        from airflow.dag_processing.bundles.manager import DagBundlesManager
        from airflow.dag_processing.dagbag import DagBag, sync_bag_to_db

        DagBundlesManager().sync_bundles_to_db()
        bag = DagBag(collect_dags=False)
        dag.relative_fileloc = dag.relative_fileloc or os.path.basename(dag.fileloc)
        bag.bag_dag(dag)
        sync_bag_to_db(bag, "dags-folder", None)
    else:
        type(dag).bulk_write_to_db([dag])


def _listener_manager() -> Any:
    """Return the plugin manager whose listeners hear about the tasks of a test run."""
    module = import_module("airflow.sdk.listener" if AIRFLOW_3 else "airflow.listeners.listener")
    return module.get_listener_manager().pm


def _stored_name(ti: Any) -> str:
    """Name a task instance from its row. On Airflow 3.4 the row's index can be a map index or a loop's iteration."""
    if not AIRFLOW_3_4:
        return _name(ti.task_id, None, ti.map_index)
    with create_session() as session:
        resolver = import_module("airflow.models.task_coordinates").TaskCoordinateResolver.for_dag(None, session)
        (iteration,) = resolver.get_loop_passes([ti])
        return _name(ti.task_id, iteration, resolver.public_map_index(ti))


def _stored_xcoms(ti: Any) -> dict[str, Any]:
    """Return the XComs that a task instance's last try left in the database."""
    model: Any = xcom.XComModel if AIRFLOW_3 else xcom.BaseXCom
    instance = {name: getattr(ti, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
    with create_session() as session:
        rows = session.query(model).filter_by(**({"task_instance_id": ti.id} if AIRFLOW_3_4 else instance))
        return {row.key: row.value for row in rows}


class _ErrorListener:
    """Collects the tasks' errors. A failure callback cannot, because Airflow 3.2's test runs give it no exception."""

    def __init__(self) -> None:
        self.by_task: dict[str, list[str]] = {}

    @hookimpl
    def on_task_instance_failed(self, task_instance: Any, error: object) -> None:
        loop = getattr(task_instance, "loop", None)
        name = _name(task_instance.task_id, loop.index if loop else None, task_instance.map_index)
        self.by_task.setdefault(name, []).append(str(error))


def _name(task_id: str, iteration: int | None, map_index: int | None) -> str:
    name = task_id if iteration is None else f"{task_id}#{iteration}"
    return name if map_index in (None, -1) else f"{name}[{map_index}]"
