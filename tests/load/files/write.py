"""Writes this folder's files with real Polars and Spark, so that the tests need neither. Run it with both installed."""

import shutil
import tempfile
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path

import polars as pl
from pyspark.sql import SparkSession

HERE = Path(__file__).parent

pl.DataFrame(
    {
        "id": pl.Series([1, 2], dtype=pl.UInt32),
        "kind": pl.Series(["a", None], dtype=pl.Categorical),
        "level": pl.Series(["low", "high"], dtype=pl.Enum(["low", "high"])),
        "price": pl.Series([Decimal("1.25"), None], dtype=pl.Decimal(38, 2)),
        "day": [date(2026, 1, 2), None],
        "clock": [time(1, 2, 3, 4), None],
        "local": pl.Series([datetime(2026, 1, 2, 3, 4, 5, 6), None], dtype=pl.Datetime("ns")),
        "instant": [datetime(2026, 1, 2, 3, tzinfo=UTC), None],
        "tags": [["x", "y"], []],
        "pair": pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Int8, 2)),
        "point": [{"x": 1.5, "id": uuid.UUID(int=1).bytes}, None],
        "nothing": [None, None],
    }
).write_parquet(HERE / "polars.parquet")

builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
spark = builder.config("spark.driver.host", "127.0.0.1").config("spark.sql.session.timeZone", "UTC").getOrCreate()
rows = spark.sql("""
    SELECT * FROM VALUES
      (1, TIMESTAMP '2026-01-02 03:04:05.000006', TIMESTAMP_NTZ '2026-01-02 03:04:05', CAST(1.5 AS DECIMAL(38, 18)),
       array('x', 'y'), map('k', 1), array(named_struct('a', 1, 'b', array(2L)))),
      (2, TIMESTAMP '9999-12-31 00:00:00', NULL, NULL, array(), map(), array())
    AS t(id, instant, local, price, tags, counts, items)
""")
with tempfile.TemporaryDirectory() as scratch:
    for name, legacy in (("spark", False), ("spark_legacy", True)):
        spark.conf.set("spark.sql.parquet.writeLegacyFormat", legacy)
        rows.coalesce(1).write.parquet(f"{scratch}/{name}")
        shutil.copy(next(Path(scratch, name).glob("part-*")), HERE / f"{name}.parquet")
