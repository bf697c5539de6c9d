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
            state, is_later_try = compat.stored_state(context)
            handed_over = state in _WAITS_FOR_ANOTHER_TRY or (state == "running" and is_later_try)

    # The signal may have interrupted this thread in the middle of its own exchange with Airflow.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    return thread.is_alive() or handed_over
