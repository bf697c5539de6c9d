"""Looks at a source at intervals, and sooner when a notification or a deadline asks for it."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from airflow_iceberg_provider.hooks import BigQueryIcebergHook
from airflow_iceberg_provider.model.errors import AccessDenied, IcebergError, InvalidArgument
from airflow_iceberg_provider.triggers.base import off_loop
from airflow_iceberg_provider.triggers.pool import Pool, threads

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.pubsub import Subscription
    from airflow_iceberg_provider.external.standing import Standing
    from airflow_iceberg_provider.external.watch import Watch

log = logging.getLogger(__name__)

# Seconds from a notification to a second look: a catalog's pointer moves just after the file is written.
_SECOND_LOOK = 2
_SHORTEST_INTERVAL = 0.05


class Look(NamedTuple):
    outcomes: Mapping[str, Standing | Exception]
    # Whether it covered every table.
    whole: bool


class Poller:
    def __init__(
        self, hook: BigQueryIcebergHook, arguments: Mapping[str, Any], interval: float, subscription: str | None
    ) -> None:
        self._hook = hook
        self._arguments = arguments
        self._interval = max(interval, _SHORTEST_INTERVAL)
        self._subscription_name = subscription
        self._watch: Watch | None = None
        self._subscription: Subscription | None = None
        self._listener: asyncio.Task[None] | None = None
        self._last_sweep: float | None = None
        self._next_sweep = 0.0
        # Tables to look at before the next sweep, and when.
        self._visits: dict[str, float] = {}
        self._notified: set[str] = set()
        self._wake = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._listener:
            self._listener.cancel()
        if self._subscription:
            threads.submit(self._subscription.close)

    def visit(self, name: str, when: float) -> None:
        self._visits[name] = min(when, self._visits.get(name, math.inf))

    async def next_look(self, deadline: float = math.inf) -> Look | None:
        """``None`` once ``deadline`` has passed."""
        while (
            not self._notified and (pause := min(self._next_sweep, deadline, *self._visits.values()) - time.time()) > 0
        ):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), pause)
            self._wake.clear()
        if (now := time.time()) >= deadline:
            return None
        notified, self._notified = self._notified, set()
        due = notified | {name for name, when in self._visits.items() if when <= now}
        self._visits = {name: when for name, when in self._visits.items() if name not in due}
        whole = now >= self._next_sweep or self._watch is None
        pool = Pool.current()
        if self._watch is None:
            self._hook = pool.shared(self._hook)
        outcomes = await pool.run(lambda: self._look(None if whole else due))
        if whole and outcomes and all(map(_may_be_the_connection, outcomes.values())):
            # Read the connections again next time: somebody may be mending them.
            pool.forget(self._hook)
            self._watch = None
        if whole:
            self._last_sweep = now
            # A sweep that outlasts the interval still leaves the processor to others.
            self._next_sweep = max(now + self._interval, time.time() + self._interval / 2)
        for name, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                log.warning("Could not look at %s: %s", name, outcome)
            elif outcome.finding.pending:
                self.visit(name, time.time() + outcome.finding.wait + 0.01)
            elif name in notified:
                self.visit(name, time.time() + _SECOND_LOOK)
            elif outcome.finding.empty:
                log.info("The source of %s has no metadata file yet.", name)
        if self._subscription_name and self._watch and not self._listener:
            self._listener = asyncio.create_task(self._listen(self._watch, self._subscription_name))
        return Look(outcomes, whole)

    def _look(self, names: Collection[str] | None) -> Mapping[str, Standing | Exception]:
        from airflow_iceberg_provider.sourcing import open_watch

        try:
            self._watch = self._watch or open_watch(self._hook.cloud, **self._arguments)
            return self._watch.look(names, self._last_sweep)
        except Exception as error:
            # Airflow would start a watcher that raised again at once, for ever.
            return {"the source": error}

    async def _listen(self, watch: Watch, name: str) -> None:
        def pull() -> set[str]:
            from airflow_iceberg_provider.cloud.pubsub import Subscription
            from airflow_iceberg_provider.model.filenames import is_metadata_file

            self._subscription = self._subscription or Subscription(self._hook.cloud, name)
            files = (file for file in self._subscription.changed_objects() if is_metadata_file(file.name))
            return {table for file in files if (table := (self._watch or watch).concerned(file))}

        # A pull holds its thread until a message comes.
        thread = ThreadPoolExecutor(1, "iceberg-pubsub")
        try:
            while True:
                try:
                    tables = await off_loop(pull, thread)
                except Exception as error:
                    log.warning("No notifications for now, only polls: %s", error)
                    await asyncio.sleep(min(max(self._interval, 1), 60))
                    continue
                self._notified |= tables
                self._wake.set()
                # Lets a burst gather, and keeps a subscription that answers at once from spinning.
                await asyncio.sleep(0.1)
        finally:
            thread.shutdown(wait=False)


def _may_be_the_connection(outcome: Standing | Exception) -> bool:
    unforeseen = isinstance(outcome, Exception) and not isinstance(outcome, IcebergError)
    return unforeseen or isinstance(outcome, AccessDenied | InvalidArgument)
