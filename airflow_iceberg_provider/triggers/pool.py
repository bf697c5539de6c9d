"""What a triggerer's watchers share, so that a thousand of them do not need a thousand tokens and sockets."""

from __future__ import annotations

import asyncio
import gc
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from typing import ClassVar
from weakref import WeakKeyDictionary

from airflow_iceberg_provider.hooks import BigQueryIcebergHook
from airflow_iceberg_provider.triggers.base import Reply, off_loop

_LOOKS_AT_ONCE = 32
# Seconds for which a new watcher takes over a hook, with the connection as it was then read.
_SHARED_FOR = 60

# The event loop's own pool has a handful of threads, which a few hanging requests would take from every trigger.
threads = ThreadPoolExecutor(_LOOKS_AT_ONCE, "iceberg-watch")

_loading = threading.Lock()
_LIBRARIES = (
    "airflow.providers.google.common.hooks.base_google",
    *(
        f"airflow_iceberg_provider.{name}"
        for name in ("cloud.storage", "cloud.bigquery", "external.sensing", "sourcing")
    ),
)


@cache
def _load_libraries() -> None:
    """Once for the process, and never on the event loop."""
    # A full garbage collection stops every thread, for over 200 ms if it has to walk all that is imported.
    gc.freeze()
    for name in _LIBRARIES:
        import_module(name)
        gc.freeze()


class Pool:
    """Used only on its event loop, so it needs no lock."""

    _by_loop: ClassVar[WeakKeyDictionary[asyncio.AbstractEventLoop, Pool]] = WeakKeyDictionary()

    def __init__(self) -> None:
        # Watchers queue here, because handing a thousand to the threads in one go would stall the loop.
        self._turns = asyncio.Semaphore(_LOOKS_AT_ONCE)
        self._hooks: dict[str, tuple[float, BigQueryIcebergHook]] = {}

    @classmethod
    def current(cls) -> Pool:
        loop = asyncio.get_running_loop()
        return cls._by_loop.get(loop) or cls._by_loop.setdefault(loop, cls())

    async def run(self, work: Callable[[], Reply]) -> Reply:
        def load_and_work() -> Reply:
            with _loading:
                _load_libraries()
            return work()

        async with self._turns:
            return await off_loop(load_and_work, threads)

    def shared(self, like: BigQueryIcebergHook) -> BigQueryIcebergHook:
        now = time.monotonic()
        self._hooks = {key: entry for key, entry in self._hooks.items() if now - entry[0] < _SHARED_FOR}
        if (key := json.dumps(like.arguments)) not in self._hooks:
            self._hooks[key] = now, BigQueryIcebergHook(**like.arguments)
        return self._hooks[key][1]

    def forget(self, hook: BigQueryIcebergHook) -> None:
        self._hooks = {key: entry for key, entry in self._hooks.items() if entry[1] is not hook}
