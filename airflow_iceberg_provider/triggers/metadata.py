"""Triggers that watch a source. They keep no cursor, and the task that they start looks for itself."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import TriggerEvent

from airflow_iceberg_provider.compat import BaseEventTrigger
from airflow_iceberg_provider.model.errors import InvalidArgument, Unavailable
from airflow_iceberg_provider.triggers.base import BigQueryIcebergBaseTrigger

if TYPE_CHECKING:
    from airflow_iceberg_provider.external.alarms import Alarm, Need

_NAMED_TABLES = 20


class BigQueryIcebergMetadataTrigger(BigQueryIcebergBaseTrigger, BaseEventTrigger):
    """For an ``AssetWatcher``: fires while a refresh would change the table, and again after growing intervals.

    Give it the ``source``, the source options and the table or dataset of the refresh that it starts. A state that
    needs a person fires in the same way, so that the refresh fails with the reason. A transport error never fires.

    :param external_table: ``[project.]dataset.table``.
    :param external_dataset: ``[project.]dataset``, with a warehouse's prefix as ``source``.
    :param poke_interval: Seconds between polls.
    :param subscription: A Pub/Sub subscription to the bucket's notifications, which wake the trigger at once.
    """

    def __init__(
        self,
        *,
        source: str,
        external_table: str | None = None,
        external_dataset: str | None = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        max_concurrency: int = 32,
        catalog_conn_id: str | None = None,
        settle_time: float = 10,
        on_replaced: str = "fail",
        poke_interval: float | timedelta = 30,
        subscription: str | None = None,
        **connection: Any,
    ) -> None:
        from airflow_iceberg_provider.model.arguments import number

        if (external_table is None) == (external_dataset is None):
            raise InvalidArgument("The trigger needs either external_table or external_dataset, to compare with.")
        seconds = poke_interval.total_seconds() if isinstance(poke_interval, timedelta) else poke_interval
        self.poke_interval = number(seconds, "poke_interval")
        self.subscription = subscription
        self._watch = _storable(
            {
                "source": source,
                "external_table": external_table,
                "external_dataset": external_dataset,
                "include": include,
                "exclude": exclude,
                "max_concurrency": max_concurrency,
                "catalog_conn_id": catalog_conn_id,
                "settle_time": settle_time,
                "on_replaced": on_replaced,
            }
        )
        super().__init__(
            self._watch | {"poke_interval": self.poke_interval, "subscription": subscription}, **connection
        )
        for name, value in self._arguments.items():
            if "{{" in str(value) or "{%" in str(value):
                raise InvalidArgument(
                    f"The trigger's {name} holds a template, which Airflow renders for tasks only. Give the value."
                )

    async def run(self) -> AsyncIterator[TriggerEvent]:
        """Never returns, because Airflow would start it again at once, with its intervals forgotten."""
        from airflow_iceberg_provider.triggers.polling import Poller

        alarms: dict[str, Alarm] = {}
        with Poller(self.hook, self._watch, self.poke_interval, self.subscription) as poller:
            while look := await poller.next_look():
                from airflow_iceberg_provider.external.alarms import need_of, ring

                answered = {name: found for name, found in look.outcomes.items() if not isinstance(found, Unavailable)}
                seen: dict[str, Need | None] = {name: need_of(found) for name, found in answered.items()}
                if look.whole and any(not isinstance(found, Exception) for found in answered.values()):
                    seen |= dict.fromkeys(alarms.keys() - look.outcomes.keys())
                alarms, due = ring(alarms, seen, time.time())
                for name in seen.keys() & alarms.keys():
                    poller.visit(name, alarms[name].due)
                if due:
                    self.log.info("%d tables need a refresh, first %s.", len(due), due[0])
                    yield TriggerEvent({"tables": due[:_NAMED_TABLES]})


class BigQueryIcebergSensorTrigger(BigQueryIcebergBaseTrigger):
    """Fires once, when a deferred sensor has something to see or its time is up.

    :param watch: The sensor's source, source options and target.
    :param deadline: When the sensor times out, in seconds since the epoch.
    :param hold: The three times of a continuous DAG's hold.
    """

    def __init__(
        self,
        *,
        watch: Mapping[str, Any],
        poke_interval: float,
        subscription: str | None,
        deadline: float,
        hold: Sequence[float],
        **connection: Any,
    ) -> None:
        self._watch = _storable(watch)
        self.poke_interval = poke_interval
        self.subscription = subscription
        self.deadline = deadline
        self.hold = list(hold)
        own = {"poke_interval": poke_interval, "subscription": subscription, "deadline": deadline, "hold": self.hold}
        super().__init__({"watch": self._watch, **own}, **connection)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        from airflow_iceberg_provider.triggers.polling import Poller

        due: list[str] = []
        with Poller(self.hook, self._watch, self.poke_interval, self.subscription) as poller:
            while look := await poller.next_look(self.deadline):
                from airflow_iceberg_provider.external.alarms import Hold
                from airflow_iceberg_provider.external.sensing import release_times

                releases = release_times(look.outcomes, Hold(*self.hold))
                if due := [name for name, when in releases.items() if when <= time.time()]:
                    break
                for name, when in releases.items():
                    poller.visit(name, when)
        yield TriggerEvent({"deadline": self.deadline, "tables": due[:_NAMED_TABLES]})


def _storable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: sorted(value) if isinstance(value, list | tuple | set | frozenset) else value
        for name, value in arguments.items()
    }
