"""The sensor. Importing it loads no Google client."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import (
    AirflowSensorTimeout,
    AirflowSkipException,
    BaseSensorOperator,
    PokeReturnValue,
    TaskDeferred,
    conf,
)

from airflow_iceberg_provider import compat
from airflow_iceberg_provider.model.arguments import flag
from airflow_iceberg_provider.model.errors import InvalidArgument
from airflow_iceberg_provider.operators.base import task_outcome
from airflow_iceberg_provider.operators.sources import BigQueryIcebergSourceOperator

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context

    from airflow_iceberg_provider.external.alarms import Hold
    from airflow_iceberg_provider.external.watch import Watch
    from airflow_iceberg_provider.model.jobs import Attempt

__all__ = ["BigQueryIcebergMetadataSensor"]

_WATCHED = ("external_table", "external_dataset", "after", "include", "exclude", "max_concurrency")
# The trigger keeps the deadline. Airflow's own timeout, this much later, serves when no triggerer runs.
_TRIGGER_GRACE = 60


class _Waiting(BaseException):
    """Leaves the base class's loop, which catches ``Exception``, in order to defer."""


class BigQueryIcebergMetadataSensor(BigQueryIcebergSourceOperator, BaseSensorOperator):
    """Wait until a source is ahead of an external table, of any table of a dataset, or of a given file.

    :param external_table: ``[project.]dataset.table``. A table that does not exist is behind any file.
    :param external_dataset: ``[project.]dataset``, with a warehouse's prefix as ``source``.
    :param after: The URI of a metadata file. With none of these three, the sensor waits for the first file.
    :param include: With ``external_dataset``, patterns of the tables to watch.
    :param exclude: Patterns of tables to leave out.
    :param max_concurrency: How many of a dataset's tables are looked at together.
    :param deferrable: Wait in the triggerer.
    :param subscription: A Pub/Sub subscription to the bucket's notifications, which wake a deferred sensor at once.
    :param refresh: Refresh in the same task, and return that result.
    """

    template_fields: Sequence[str] = (
        *("external_table", "external_dataset", "after", "include", "exclude", "subscription"),
        *BigQueryIcebergSourceOperator.template_fields,
    )

    def __init__(
        self,
        *,
        external_table: str | None = None,
        external_dataset: str | None = None,
        after: str | None = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        max_concurrency: int = 32,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        subscription: str | None = None,
        refresh: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.external_table = external_table
        self.external_dataset = external_dataset
        self.after = after
        self.include = include
        self.exclude = exclude
        self.max_concurrency = max_concurrency
        self.deferrable = flag(deferrable, "deferrable")
        self.subscription = subscription
        self.refresh = flag(refresh, "refresh")
        self._waiting: tuple[Watch, Attempt, Hold] | None = None
        self._event: Mapping[str, Any] | None = None

    def execute(self, context: Context, event: Mapping[str, Any] | None = None) -> Any:
        deadline = event["deadline"] if event else time.time() + self.timeout
        self._event = event
        try:
            return super().execute(context)
        except _Waiting:
            hold = self._waiting[2] if self._waiting else None
        finally:
            self._waiting = None
        if (time_left := deadline - time.time()) <= 0:
            raise self._timed_out()

        from airflow_iceberg_provider.triggers import BigQueryIcebergSensorTrigger

        not_before, *rest = hold or (0, 0, 0)
        if event:
            # The trigger saw what this task does not. They must not hand the task back and forth without a pause.
            not_before = max(not_before, time.time() + max(self.poke_interval, 1))
        trigger = BigQueryIcebergSensorTrigger(
            watch=self.arguments(*_WATCHED),
            poke_interval=self.poke_interval,
            subscription=self.subscription,
            deadline=deadline,
            hold=[not_before, *rest],
            **self.build_hook().arguments,
        )
        raise TaskDeferred(
            trigger=trigger, method_name="execute", timeout=timedelta(seconds=time_left + _TRIGGER_GRACE)
        )

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method != "__fail__":
            return self.execute(context, **(next_kwargs or {}))
        if "timeout" in str((next_kwargs or {}).get("error", "")).lower():
            raise self._timed_out()
        return super().resume_execution(next_method, next_kwargs, context)

    def poke(self, context: Context) -> PokeReturnValue:
        with task_outcome():
            value = self._sense(context)
        if value is None and self.deferrable:
            raise _Waiting
        return PokeReturnValue(value is not None, value)

    def _sense(self, context: Context) -> dict[str, Any] | None:
        from airflow_iceberg_provider.external.sensing import sensed

        watch, attempt, hold = self._waiting = self._waiting or self._prepare(context)
        # The trigger may have seen in an audit what the usual look cannot. A rescheduled task has no last look.
        outcomes = watch.look((self._event or {}).get("tables") or None, time.time() - self.poke_interval)
        result = sensed(
            outcomes, hold, time.time(), attempt if self.refresh else None, self.external_dataset is not None
        )
        if result is None:
            self.log.info("Nothing new in %s.", self.source)
            return None
        return self.refresh_and_report(context, watch, attempt) if self.refresh else self.report(context, result)

    def _prepare(self, context: Context) -> tuple[Watch, Attempt, Hold]:
        from airflow_iceberg_provider.attempts import current_attempt
        from airflow_iceberg_provider.external.alarms import Hold
        from airflow_iceberg_provider.sourcing import open_watch

        if self.refresh:
            # A wrong option fails now, and not after the wait.
            self.refresh_options()
            if self.external_table is None and self.external_dataset is None:
                raise InvalidArgument("refresh=True needs external_table or external_dataset.")
        hold = Hold()
        if self.dag.timetable.__class__.__name__ == "ContinuousTimetable":
            run = compat.previous_run(context["ti"], context["dag_run"])
            if run and run.start_date and run.end_date:
                times = run.start_date.timestamp(), run.end_date.timestamp()
                many = self.external_dataset is not None
                # A hold that outlasted the timeout would fail every run.
                hold = Hold.after_run(*times, run.state == "failed", self.poke_interval, self.timeout / 2, many)
        watch = open_watch(self.build_hook().cloud, **self.arguments(*_WATCHED))
        return watch, current_attempt(context, resumed=self._event is not None), hold

    def _timed_out(self) -> BaseException:
        message = f"Sensor has timed out: {self.source} had nothing new within {self.timeout:g} seconds."
        return AirflowSkipException(message) if self.soft_fail else AirflowSensorTimeout(message)
