"""The demo's two stories: which example DAG runs, and which rows each stage must show."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyiceberg.table import StaticTable

from airflow_iceberg_provider.cli import samples

if TYPE_CHECKING:
    from airflow_iceberg_provider.cli.narrator import Narrator


def _rows(columns: str, *values: tuple[object, ...]) -> list[dict[str, object]]:
    return [dict(zip(columns.split(), row, strict=True)) for row in values]


_LOADED = _rows(
    "id city amount sold_at",
    (1, "Lima", 10, "2026-03-01 09:30"),
    (2, "Oslo", 20, "2026-03-01 14:05"),
    (3, "Test", 0, "2026-03-01 23:59"),
)
_CORRECTED = _rows(
    "id city amount sold_at",
    (1, "Lima", 10, "2026-03-01 09:30"),
    (2, "Oslo", 25, "2026-03-01 14:05"),
    (4, "Lima", 40, "2026-03-02 08:15"),
)
_TOTALS = _rows("city total", ("Lima", 50), ("Oslo", 25))
_EVOLVED = [
    *(row | {"coupon": None} for row in _CORRECTED),
    *_rows("id city amount sold_at coupon", (5, "Pune", 50, "2026-03-02 17:40", "SPRING")),
]
_VISITS = _rows("id page", (1, "/home"), (2, "/shop"), (3, "/cart"))


def bigquery_writes(narrator: Narrator) -> None:
    narrator.story("1. BigQuery writes, other engines read (DAG bigquery_writes)")
    narrator.step("pandas", f"wrote {samples.put_sales(narrator.sandbox)}")
    stages = {
        "load": ("lake.sales", "after the load", _LOADED),
        "correct": ("lake.sales", "after INSERT, UPDATE and DELETE", _CORRECTED),
        "summarize": ("lake.sales_by_city", "from CREATE TABLE AS SELECT", _TOTALS),
        "publish": ("lake.sales_external", "reads the export", _CORRECTED),
        "add_row": ("lake.sales", "has a new column and a new row", _EVOLVED),
        "export_again": ("lake.sales_external", "is stale: it still reads the first export", _CORRECTED),
        "refresh": ("lake.sales_external", "now has both", _EVOLVED),
    }
    after = {task_id: partial(narrator.show_table, *stage) for task_id, stage in stages.items()}
    uri = narrator.run(_example("bigquery_writes"), after)["export_again"]["metadata_uri"]
    exported = StaticTable.from_metadata(uri, narrator.sandbox.catalog_properties())
    narrator.step("pyiceberg", f"read {uri}")
    narrator.show("The same rows, without BigQuery", exported.scan().to_arrow().to_pylist(), _EVOLVED)


def engine_writes(narrator: Narrator) -> None:
    def commit(*pages: str) -> None:
        location = samples.commit_visits(narrator.sandbox, *pages).metadata_location
        narrator.step("pyiceberg", f"committed {' and '.join(pages)}: {location.rpartition('/')[2]}")

    narrator.story("2. Another engine writes, BigQuery reads (DAG engine_writes)")
    dag, show = _example("engine_writes"), partial(narrator.show_table, "lake.visits")
    commit("/home", "/shop")
    narrator.run(dag, {"refresh": partial(show, "reads the commit", _VISITS[:2])})
    commit("/cart")
    show("is stale: it still reads the first commit", _VISITS[:2])
    narrator.run(dag, {"refresh": partial(show, "now has the new row", _VISITS)})


def _example(name: str) -> Any:
    return import_module(f"airflow_iceberg_provider.example_dags.{name}").dag
