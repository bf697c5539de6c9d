"""Threads for many requests at once, and a pool of clients for those threads."""

from __future__ import annotations

import contextvars
import itertools
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

Client = TypeVar("Client")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# Items are left behind when none has finished for this many seconds, or for twice an item's usual time if that is more.
STRAGGLER_TIME = 1.0


def in_parallel(work: Callable[[Item], Outcome], items: Iterable[Item], limit: int = 16) -> list[Outcome]:
    """Call ``work`` for each item, and give the outcomes in order. After an error or a signal, no new item begins."""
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


class Stragglers:
    """Works in parallel without waiting for items that take far longer than the rest, such as a folder that hangs.

    Such an item runs on. A later call with the same item does not start it again, and takes its outcome if it is ready.
    """

    def __init__(self) -> None:
        # Whether calls wait for every item after all.
        self.awaited = False
        self._running: dict[Hashable, Future[Any]] = {}
        self._durations = deque([0.0], maxlen=100)

    def __contains__(self, item: Hashable) -> bool:
        return item in self._running

    def __len__(self) -> int:
        return len(self._running)

    def in_parallel(
        self, work: Callable[[Item], Outcome], items: Sequence[Item], limit: int, late: Callable[[Item], Outcome]
    ) -> list[Outcome]:
        """The outcomes in order, with ``late(item)`` for each item that is left behind."""
        finished = threading.Semaphore(0)

        def timed(item: Item) -> Outcome:
            began = time.monotonic()
            outcome = work(item)
            self._durations.append(time.monotonic() - began)
            return outcome

        new = [item for item in items if item not in self._running]
        pool = ThreadPoolExecutor(limit)
        try:
            for item in new:
                self._running[item] = pool.submit(contextvars.copy_context().run, timed, item)
                self._running[item].add_done_callback(lambda _: finished.release())
            for _ in new:
                if not finished.acquire(timeout=max(STRAGGLER_TIME, 2 * statistics.median_low(self._durations.copy()))):
                    break
            return [
                self._running.pop(item).result() if self.awaited or self._running[item].done() else late(item)
                for item in items
            ]
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            self._running.clear()
            raise
        finally:
            pool.shutdown(wait=False)


def with_progress(
    work: Callable[[Item], Outcome], total: int, report: Callable[[str], object]
) -> Callable[[Item], Outcome]:
    """Wrap the ``work`` for each of ``total`` tables, so that ``report`` hears when another tenth is finished."""
    finished = itertools.count(1)

    def counted(item: Item) -> Outcome:
        try:
            return work(item)
        finally:
            if (count := next(finished)) % math.ceil(total / 10) == 0 or count == total:
                report(f"Finished {count} of {total} tables.")

    return counted


def in_background(work: Callable[[], Outcome], name: str) -> Future[Outcome]:
    """Start ``work`` in a thread of its own. Use it for a call that may block: the process can exit without it."""
    outcome: Future[Outcome] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name=name, daemon=True).start()
    return outcome


class ReadAhead(Generic[Item, Outcome]):
    """A read that may be begun before its outcome is needed. Only the next call gets that outcome, or its error."""

    def __init__(self, read: Callable[[Item], Outcome]) -> None:
        self._read = read
        self._begun: dict[Item, Future[Outcome]] = {}

    def begin(self, item: Item) -> None:
        self._begun[item] = in_background(lambda: self._read(item), "read-ahead")

    def __call__(self, item: Item) -> Outcome:
        begun = self._begun.pop(item, None)
        return begun.result() if begun else self._read(item)


class ClientPool(Generic[Client]):
    """Lends each thread a client of its own, and builds a new client when none is idle."""

    def __init__(self, build: Callable[[], Client], *, reuse_after_error: bool = True) -> None:
        self._build = build
        self._reuse_after_error = reuse_after_error
        # There is no lock, because on_kill runs in a signal handler, perhaps in the middle of another request.
        self._idle: list[Client] = []

    @contextmanager
    def borrow(self) -> Iterator[Client]:
        try:
            client = self._idle.pop()
        except IndexError:
            client = self._build()
        try:
            yield client
        except Exception:
            if self._reuse_after_error:
                self._idle.append(client)
            raise
        self._idle.append(client)
