"""Whether a task is being killed only because Airflow has handed it to another try."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any

from airflow_iceberg_provider import compat

# Airflow 3 follows its SIGTERM with SIGKILL after five seconds, and a cancellation must still fit in.
ANSWER_SECONDS = 3.0
_WAITS_FOR_ANOTHER_TRY = (None, "scheduled", "queued", "deferred", "up_for_retry")


def is_handed_over(context: Any) -> bool:
    """True when a new scheduler has reset this task, or Airflow does not answer: nobody then wants its job stopped.

    Airflow sends the same SIGTERM for that as for a task that a person marks or clears. Only the task's state differs.
    """
    handed_over = False

    def ask() -> None:
        nonlocal handed_over
        with suppress(Exception):
            state, is_later_try = _stored_on_3(context) if compat.AIRFLOW_3 else _stored_on_2(context)
            handed_over = state in _WAITS_FOR_ANOTHER_TRY or (state == "running" and is_later_try)

    # The signal may have interrupted this thread in the middle of its own exchange with Airflow.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    return thread.is_alive() or handed_over


def _stored_on_2(context: Any) -> tuple[str | None, bool]:
    ti = context["ti"]
    stored = context["dag_run"].get_task_instance(ti.task_id, map_index=ti.map_index)
    return stored.state, stored.try_number > ti.try_number


def _stored_on_3(context: Any) -> tuple[str | None, bool]:
    ti, is_later_try = context["ti"], False
    # No call gives the current try number. But each try has an id of its own, and 3.3's store refuses an old one.
    if (store := context.get("task_state_store")) is not None:
        try:
            store.delete("iceberg-unused-key")
        except Exception:
            is_later_try = True
    states = ti.get_task_states(ti.dag_id, ti.map_index, [ti.task_id], run_ids=[ti.run_id])
    (state,) = states[ti.run_id].values()
    return state, is_later_try
