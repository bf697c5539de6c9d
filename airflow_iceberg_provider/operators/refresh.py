"""Point one external table, or a dataset of them, at the current metadata."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_iceberg_provider.operators.base import task_outcome
from airflow_iceberg_provider.operators.sources import BigQueryIcebergSourceOperator

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context


class BigQueryIcebergRefreshTableOperator(BigQueryIcebergSourceOperator):
    """Create an external Iceberg table, or move it to its source's current file. Its access rules are kept.

    :param external_table: ``[project.]dataset.table``.
    """

    template_fields: Sequence[str] = ("external_table", *BigQueryIcebergSourceOperator.template_fields)

    def __init__(self, *, external_table: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.external_table = external_table

    def execute(self, context: Context) -> dict[str, Any]:
        return _refresh(self, context, "external_table")


class BigQueryIcebergRefreshDatasetOperator(BigQueryIcebergSourceOperator):
    """Keep one external table for each Iceberg table under the prefix ``source``. None is ever dropped.

    :param external_dataset: ``[project.]dataset``.
    :param include: Patterns of names, such as ``sales_*``, or of paths under the prefix. By default every table.
    :param exclude: Patterns of tables to leave out.
    :param max_concurrency: How many tables are refreshed at once.
    """

    template_fields: Sequence[str] = (
        *("external_dataset", "include", "exclude"),
        *BigQueryIcebergSourceOperator.template_fields,
    )

    def __init__(
        self,
        *,
        external_dataset: str,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        max_concurrency: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.external_dataset = external_dataset
        self.include = include
        self.exclude = exclude
        self.max_concurrency = max_concurrency

    def execute(self, context: Context) -> dict[str, Any]:
        return _refresh(self, context, "external_dataset", "include", "exclude", "max_concurrency")


def _refresh(operator: BigQueryIcebergSourceOperator, context: Context, *own: str) -> dict[str, Any]:
    from airflow_iceberg_provider.attempts import current_attempt
    from airflow_iceberg_provider.sourcing import open_watch

    with task_outcome():
        watch = open_watch(operator.build_hook().cloud, **operator.arguments(*own))
        return operator.refresh_and_report(context, watch, current_attempt(context))
