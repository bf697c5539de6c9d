"""A task's or a trigger's arguments, with the connections that they name, as a source or a watch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_iceberg_provider.catalog_connections import catalog_properties
from airflow_iceberg_provider.external.sources import Source, SourceOptions, parse_source
from airflow_iceberg_provider.external.watch import Watch, parse_watch

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud


def open_source(cloud: Cloud, source: str, **source_options: Any) -> Source:
    return parse_source(cloud, source, _options(**source_options))


def open_watch(
    cloud: Cloud,
    source: str,
    external_table: str | None = None,
    external_dataset: str | None = None,
    after: str | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    max_concurrency: int = 32,
    **source_options: Any,
) -> Watch:
    target = (external_table, external_dataset, after)
    return parse_watch(cloud, source, _options(**source_options), *target, include, exclude, max_concurrency)


def _options(
    catalog_conn_id: str | None = None, settle_time: float = 10, on_replaced: str = "fail", allow_rollback: bool = False
) -> SourceOptions:
    catalog = catalog_properties(catalog_conn_id) if catalog_conn_id else None
    return SourceOptions.parse(settle_time, on_replaced, allow_rollback, catalog)
