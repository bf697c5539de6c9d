"""When a watcher fires: at once for news, and after a growing interval while the table does not move."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from airflow_iceberg_provider.external.standing import Standing
from airflow_iceberg_provider.model.errors import IcebergError, ServiceError

# Seconds. The first outlasts the start of a DAG run and its refresh.
FIRST_REPEAT = 30.0
LAST_REPEAT = 900.0


class Need(NamedTuple):
    """Why a table needs a task."""

    # Where the table stands. A new commit alone does not change it, so a failing refresh is not run for each.
    position: str
    # An error that may mend by itself, such as a denial while a grant spreads.
    doubtful: bool = False


@dataclass(frozen=True)
class Alarm:
    need: Need
    due: float
    interval: float


def ring(
    alarms: Mapping[str, Alarm], seen: Mapping[str, Need | None], now: float
) -> tuple[dict[str, Alarm], list[str]]:
    """The alarms after a look, and the tables to fire for. ``seen`` lacks the tables that were not looked at."""
    after = {name: alarm for name, alarm in alarms.items() if name not in seen}
    for name, need in seen.items():
        if need and name in alarms and alarms[name].need == need:
            after[name] = alarms[name]
        elif need:
            after[name] = Alarm(need, now + FIRST_REPEAT if need.doubtful else now, FIRST_REPEAT)
    due = [name for name, alarm in after.items() if name in seen and alarm.due <= now]
    if due:
        # One task serves every table, so the others' waits start again too.
        for name, alarm in after.items():
            if name in due:
                after[name] = Alarm(alarm.need, now + alarm.interval, min(2 * alarm.interval, LAST_REPEAT))
            else:
                after[name] = replace(alarm, due=max(alarm.due, now + alarm.interval / 2))
    return after, due


def need_of(outcome: Standing | Exception) -> Need | None:
    if isinstance(outcome, Standing):
        pointer = outcome.pointer
        return Need(f"{pointer.uri}#{pointer.generation}" if pointer else "") if outcome.behind else None
    doubtful = isinstance(outcome, ServiceError) or not isinstance(outcome, IcebergError)
    return Need(type(outcome).__name__, doubtful)


class Hold(NamedTuple):
    """Keeps a continuous DAG from spinning. Times are seconds since the epoch."""

    not_before: float = 0
    # After a failed run, nothing is tried again before this...
    retry_at: float = 0
    # ...except a table that fell behind after this, and so was not the one that failed. 0 exempts none.
    news_after: float = 0

    @classmethod
    def after_run(cls, started: float, ended: float, failed: bool, interval: float, longest: float, many: bool) -> Hold:
        """The last run's own hold is part of its length, so the pauses grow with no state kept."""
        interval = min(max(interval, 1), longest)
        if not failed:
            return cls(started + interval)
        pause = min(2 * (ended - started), 60 * interval, LAST_REPEAT, longest)
        return cls(ended + interval, ended + pause, ended - FIRST_REPEAT if many else 0)

    def until(self, outcome: Standing | Exception) -> float:
        since = outcome.finding.since if isinstance(outcome, Standing) else None
        is_news = since and self.news_after and since > self.news_after
        return self.not_before if is_news else max(self.not_before, self.retry_at)
