"""Whether a sensor's wait is over. The task and its trigger ask in the same way."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from airflow_iceberg_provider.external.alarms import Hold, need_of
from airflow_iceberg_provider.external.refresh import changed_by
from airflow_iceberg_provider.external.standing import Standing
from airflow_iceberg_provider.model.datasets import DatasetResult
from airflow_iceberg_provider.model.errors import IcebergError, Unavailable
from airflow_iceberg_provider.model.jobs import Attempt
from airflow_iceberg_provider.model.results import Result

log = logging.getLogger(__name__)


def release_times(outcomes: Mapping[str, Standing | Exception], hold: Hold) -> dict[str, float]:
    """For each table that needs the task, the time from which it may have it. A transport error never does."""
    return {
        name: hold.until(outcome)
        for name, outcome in outcomes.items()
        if need_of(outcome) and not isinstance(outcome, Unavailable)
    }


def sensed(
    outcomes: Mapping[str, Standing | IcebergError], hold: Hold, now: float, refresher: Attempt | None, many: bool
) -> Result | DatasetResult | None:
    """``None`` while the sensor must wait. Raises what needs a person, unless another table can go ahead."""
    standings = [outcome for outcome in outcomes.values() if isinstance(outcome, Standing)]
    failures = {name: outcome for name, outcome in outcomes.items() if not isinstance(outcome, Standing)}
    for error in failures.values():
        log.warning("%s", error)
    # An earlier try that refreshed and then died has left nothing to wait for.
    done = bool(refresher and any(changed_by(refresher, standing.pointer) for standing in standings))
    if not (done or any(time <= now for time in release_times(outcomes, hold).values())):
        return None
    result = DatasetResult(tuple(standing.result() for standing in standings), failures)
    if not (done or result.changed):
        if not many:
            raise next(iter(failures.values()))
        result.raise_failures()
    return result if many else result.results[0]
