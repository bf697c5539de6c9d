"""What the refresh operators and the sensor share: the source options and the refresh options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_iceberg_provider.model.arguments import flag
from airflow_iceberg_provider.model.errors import NothingToDo
from airflow_iceberg_provider.operators.base import BigQueryIcebergBaseOperator

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context

    from airflow_iceberg_provider.external.refresh import RefreshOptions
    from airflow_iceberg_provider.external.watch import Watch
    from airflow_iceberg_provider.model.jobs import Attempt


class BigQueryIcebergSourceOperator(BigQueryIcebergBaseOperator):
    """An external table ends up on its source's current file, and no race or late event moves it back.

    :param source: A table's folder, one metadata file, ``bigquery://project/dataset/table``, or a name in a catalog.
    :param catalog_conn_id: The connection of the pyiceberg catalog in which ``source`` is a name.
    :param settle_time: Seconds before a folder's newest file is trusted, if its writer commits through a catalog.
    :param on_replaced: ``"fail"`` or ``"follow"``, when the source was dropped and made again.
    :param biglake_connection_id: ``[project.]location.name`` or ``DEFAULT``, for a table that has to be created.
    :param require_partition_filter: Whether queries must filter on a partition. By default the table's setting stays.
    :param on_breaking_change: ``"follow"``, or ``"fail"`` to stop before a dropped, renamed or retyped column.
    :param allow_rollback: Follow a ``source`` that is one file even if it is older than the table's.
    :param skip_if_unchanged: Skip the task, and so those downstream, if it changed nothing in any try.
    """

    template_fields: Sequence[str] = (
        *("source", "catalog_conn_id", "biglake_connection_id"),
        *BigQueryIcebergBaseOperator.template_fields,
    )

    def __init__(
        self,
        *,
        source: str,
        catalog_conn_id: str | None = None,
        settle_time: float = 10,
        on_replaced: str = "fail",
        biglake_connection_id: str | None = None,
        require_partition_filter: bool | None = None,
        on_breaking_change: str = "follow",
        allow_rollback: bool = False,
        skip_if_unchanged: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.catalog_conn_id = catalog_conn_id
        self.settle_time = settle_time
        self.on_replaced = on_replaced
        self.biglake_connection_id = biglake_connection_id
        self.require_partition_filter = require_partition_filter
        self.on_breaking_change = on_breaking_change
        self.allow_rollback = allow_rollback
        self.skip_if_unchanged = flag(skip_if_unchanged, "skip_if_unchanged")

    def arguments(self, *own: str) -> dict[str, Any]:
        """The source, its options and the arguments called ``own``, for ``open_watch``."""
        names = ("source", "catalog_conn_id", "settle_time", "on_replaced", "allow_rollback", *own)
        return {name: getattr(self, name) for name in names}

    def refresh_options(self) -> RefreshOptions:
        from airflow_iceberg_provider.external.refresh import RefreshOptions

        return RefreshOptions.parse(self.biglake_connection_id, self.require_partition_filter, self.on_breaking_change)

    def refresh_and_report(self, context: Context, watch: Watch, attempt: Attempt) -> dict[str, Any]:
        from airflow_iceberg_provider.model.datasets import DatasetResult

        result = watch.refresh(self.refresh_options(), attempt)
        value = self.report(context, result)
        if isinstance(result, DatasetResult):
            result.raise_failures()
        if self.skip_if_unchanged and not result.changed:
            raise NothingToDo("The source has nothing new.")
        return value
