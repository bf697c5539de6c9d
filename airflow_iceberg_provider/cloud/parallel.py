"""Many requests at once."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def in_parallel(work: Callable[[Item], Outcome], items: Iterable[Item], limit: int = 16) -> list[Outcome]:
    """``work`` for each item, in order. After an error or a signal, items that have not begun never do."""
    items = list(items)
    if len(items) < 2:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(limit)
    try:
        # The context carries the task's log routing into each thread.
        futures = [pool.submit(contextvars.copy_context().run, work, item) for item in items]
        return [future.result() for future in futures]
    except Exception:
        # Nothing may still be at work when the caller acts on the error. A signal or a timeout does not wait.
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
