"""An ``sql`` argument that may name a file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_iceberg_provider.operators.jobs import BigQueryIcebergWriteOperator


class BigQueryIcebergSQLOperator(BigQueryIcebergWriteOperator):
    """Airflow takes any templated text that ends in ``.sql`` for a file name. Here only ``sql`` can be one."""

    template_ext: Sequence[str] = (".sql", ".SQL")
    template_fields_renderers = {"sql": "sql"}  # noqa: RUF012

    sql: str | None

    def resolve_template_files(self) -> None:
        """Files are read when the task renders its templates."""

    def render_template(self, content: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(content, str) and content is not self.sql and content.endswith(tuple(self.template_ext)):
            content += "{# text #}"
        return super().render_template(content, *args, **kwargs)
