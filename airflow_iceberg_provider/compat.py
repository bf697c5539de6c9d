"""The only module that knows Airflow's version."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from airflow import __version__ as airflow_version
from airflow.providers.common.compat.sdk import conf

AIRFLOW_3 = not airflow_version.startswith("2.")
# What dag.test() calls it.
LOGICAL_DATE = "logical_date" if AIRFLOW_3 else "execution_date"
# Airflow 3 asks the operator that has just run for its links. Airflow 2 asks in the web server, which has only XCom.
LINKS_NEED_XCOM = not AIRFLOW_3


def base_url() -> str:
    return str(conf.get("api" if AIRFLOW_3 else "webserver", "base_url", fallback=""))


def is_test_run(task_instance: Any, dag_run: Any) -> bool:
    """Whether ``airflow tasks test`` or ``dags test`` runs the task. Both can reuse a run's id and start date."""
    if os.environ.get("AIRFLOW_TEST_MODE") == "True":
        return True
    if AIRFLOW_3:
        return getattr(dag_run, "triggering_user_name", None) == "dag_test"
    return task_instance.job_id is None


def previous_run(task_instance: Any, dag_run: Any) -> Any:
    """The DAG run before this one, or ``None``. On Airflow 3 this needs 3.1."""
    find = getattr(task_instance if AIRFLOW_3 else dag_run, "get_previous_dagrun", None)
    return find and (find() if AIRFLOW_3 else find(dag_run))


def stored_state(context: Any) -> tuple[str | None, bool]:
    """The state that Airflow holds for the running task instance, and whether it is that of a later try."""
    ti, is_later_try = context["ti"], False
    if not AIRFLOW_3:
        stored = context["dag_run"].get_task_instance(ti.task_id, map_index=ti.map_index)
        return stored.state, stored.try_number > ti.try_number
    # No call gives the current try number. But each try has an id of its own, and 3.3's store refuses an old one.
    if (store := context.get("task_state_store")) is not None:
        try:
            store.delete("iceberg-unused-key")
        except Exception:
            is_later_try = True
    states = ti.get_task_states(ti.dag_id, ti.map_index, [ti.task_id], run_ids=[ti.run_id])
    (state,) = states[ti.run_id].values()
    return state, is_later_try


def register_for_test(dag: Any) -> None:
    """Let ``dag.test()`` run a DAG that no file in the DAG folder defines. On Airflow 3 this needs 3.2."""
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


def task_listeners() -> Any:
    """The plugin manager that a test run tells of its tasks."""
    module = import_module("airflow.sdk.listener" if AIRFLOW_3 else "airflow.listeners.listener")
    return module.get_listener_manager().pm


def stored_xcoms(dag_run: Any) -> list[tuple[str, int, str, Any]]:
    """The task id, map index, key and value of each XCom that a test run left in the database."""
    from airflow.models import xcom
    from airflow.utils.session import create_session

    model: Any = xcom.XComModel if AIRFLOW_3 else xcom.BaseXCom
    with create_session() as session:
        rows = session.query(model).filter_by(dag_id=dag_run.dag_id, run_id=dag_run.run_id).all()
        return [(row.task_id, row.map_index, row.key, row.value) for row in rows]


if TYPE_CHECKING:
    from airflow.triggers.base import BaseEventTrigger as BaseEventTrigger


def __getattr__(name: str) -> object:
    # On first use, so that a DAG file without a watcher does not pay for Airflow's trigger module.
    if name == "BaseEventTrigger":
        from airflow.triggers import base

        return base.BaseEventTrigger if AIRFLOW_3 else base.BaseTrigger
    raise AttributeError(name)
