"""Waiting for a file that may not be committed."""

from __future__ import annotations

import logging
import time

from airflow_iceberg_provider.external.finding import Finding
from airflow_iceberg_provider.external.pointer import Pointer
from airflow_iceberg_provider.model.filenames import Version

log = logging.getLogger(__name__)


class Patience:
    """Waits out the settle time of what a source held at the first look, and not that of later commits."""

    def __init__(self) -> None:
        self._goal: Version | None = None
        self._reached = 0.0

    @property
    def now(self) -> float:
        # Files are dated by Google's clock. Time that was slept has passed on that too, even if this one is behind.
        return max(time.time(), self._reached)

    def waits_for(self, finding: Finding, pointer: Pointer | None) -> bool:
        """Sleep and return true, if the caller must look again."""
        if finding.pending is None:
            return False
        self._goal = goal = self._goal or finding.pending.version
        best = Version.of(finding.ahead.uri) if finding.ahead else pointer.version if pointer else None
        # A number above the pending one is a dropped table's.
        if best and best.scheme is goal.scheme and not best.precedes(goal) and best.precedes(finding.pending.version):
            return False
        log.info("Waiting %.1f s, because %s may not be committed.", finding.wait, finding.pending.uri)
        reached = max(self.now, finding.pending.created) + finding.wait
        time.sleep(finding.wait)
        self._reached = reached + 0.001
        return True
