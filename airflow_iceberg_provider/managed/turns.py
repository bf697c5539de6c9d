"""A limit on jobs rather than on threads, so that one table's requests overlap with the job of another."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from airflow_iceberg_provider.model.ids import TableId


class Turns:
    """Lets ``limit`` of the tables have a job at once. One thread works on each table."""

    def __init__(self, tables: Iterable[TableId], limit: int) -> None:
        # The tables that may yet need a first job.
        self.waiting = set(tables)
        self._holders: set[TableId] = set()
        self._places = threading.Semaphore(limit)

    def take(self, table: TableId) -> None:
        """Wait for a place, unless the table has one."""
        if table not in self._holders:
            self._places.acquire()
            self._holders.add(table)
        self.waiting.discard(table)

    def leave(self, table: TableId) -> None:
        self.waiting.discard(table)
        if table in self._holders:
            self._holders.remove(table)
            self._places.release()
