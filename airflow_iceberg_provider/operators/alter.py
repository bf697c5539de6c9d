"""Change a managed table's columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_iceberg_provider.operators.jobs import BigQueryIcebergWriteOperator

if TYPE_CHECKING:
    from airflow_iceberg_provider.managed.runner import JobRunner
    from airflow_iceberg_provider.model.results import Result


class BigQueryIcebergAlterTableOperator(BigQueryIcebergWriteOperator):
    """Add, rename, drop, widen and relax the columns of a managed table. A second run changes nothing.

    :param table: ``[project.]dataset.table``.
    :param add_columns: Columns in BigQuery's JSON form.
    :param rename_columns: New names by old name.
    :param drop_columns: Names.
    :param widen_columns: New types by name, such as ``{"price": "NUMERIC(12, 2)"}``.
    :param relax_columns: Names of REQUIRED columns that become NULLABLE.
    """

    template_fields: Sequence[str] = (
        *("table", "add_columns", "rename_columns", "drop_columns", "widen_columns", "relax_columns"),
        *BigQueryIcebergWriteOperator.template_fields,
    )

    def __init__(
        self,
        *,
        table: str,
        add_columns: Sequence[Any] | str | None = None,
        rename_columns: Mapping[str, str] | None = None,
        drop_columns: str | Sequence[str] | None = None,
        widen_columns: Mapping[str, str] | Sequence[Any] | None = None,
        relax_columns: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.add_columns = add_columns
        self.rename_columns = rename_columns
        self.drop_columns = drop_columns
        self.widen_columns = widen_columns
        self.relax_columns = relax_columns

    def write(self, jobs: JobRunner) -> Result:
        from airflow_iceberg_provider.managed.alter import Changes, alter_table
        from airflow_iceberg_provider.model.ids import TableId

        changes = Changes.parse(
            add=self.add_columns,
            rename=self.rename_columns,
            drop=self.drop_columns,
            widen=self.widen_columns,
            relax=self.relax_columns,
        )
        return alter_table(jobs, jobs.cloud.bigquery.get_table(TableId.parse(self.table, jobs.cloud.project)), changes)
