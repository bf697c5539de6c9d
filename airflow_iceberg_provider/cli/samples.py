"""The data that the example DAGs read."""

from __future__ import annotations

from datetime import date
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow as pa

if TYPE_CHECKING:
    from pyiceberg.table import Table

    from airflow_iceberg_provider.sandbox import Sandbox

_VISITS = pa.schema([("id", pa.int64()), ("page", pa.string())])


def put_sales(sandbox: Sandbox) -> str:
    """A file as pandas writes it."""
    sold_at = pd.to_datetime(["2026-03-01 09:30", "2026-03-01 14:05", "2026-03-01 23:59"], utc=True)
    frame = pd.DataFrame({"id": [1, 2, 3], "city": ["Lima", "Oslo", "Test"], "amount": [10, 20, 0], "sold_at": sold_at})
    return sandbox.put("gs://lake/raw/sales.parquet", frame.to_parquet())


def put_orders(sandbox: Sandbox, day: date) -> None:
    """Each day brings one order, and ships that of the day before."""
    uri, number = f"gs://lake/raw/orders/{day}/part-0.parquet", day.toordinal()
    if not sandbox.list(uri):
        sandbox.put_parquet(uri, [{"id": number - 1, "status": "shipped"}, {"id": number, "status": "new"}])


def commit_visits(sandbox: Sandbox, *pages: str, folder: str = "tables/visits") -> Table:
    """Append a row for each page, as another engine would."""
    table = sandbox.catalog().create_table_if_not_exists(folder.replace("/", "."), _VISITS, f"gs://lake/{folder}")
    snapshot = table.current_snapshot()
    first = int(snapshot.summary["total-records"] or 0) + 1 if snapshot and snapshot.summary else 1
    table.append(pa.table([range(first, first + len(pages)), pages], schema=_VISITS))
    return table
