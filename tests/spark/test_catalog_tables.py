"""Real Spark and BigQuery's SQL, or the operators, on one table of a Lakehouse catalog."""

from decimal import Decimal

import pytest

from airflow_iceberg_provider.operators import (
    BigQueryIcebergCreateTableOperator,
    BigQueryIcebergDMLOperator,
    BigQueryIcebergLoadParquetOperator,
    BigQueryIcebergLoadQueryOperator,
)

pytestmark = pytest.mark.spark


def test_spark_and_bigquery_take_turns(spark, sandbox):
    def both_read(name, expected):
        columns = "SELECT id, kind, CAST(day AS STRING) AS day"
        assert [
            tuple(row) for row in spark.sql(f"{columns} FROM lakehouse.turns.{name} ORDER BY id").collect()
        ] == expected
        rows = sandbox.query(f"{columns} FROM local.lakehouse.turns.{name} ORDER BY id")
        assert [tuple(row.values()) for row in rows] == expected

    spark.sql("CREATE NAMESPACE lakehouse.turns")
    sandbox.query("CREATE TABLE local.lakehouse.turns.a (id INT64, day DATE) PARTITION BY day")
    sandbox.query("INSERT INTO local.lakehouse.turns.a VALUES (1, '2026-01-01'), (2, '2026-01-02')")
    spark.sql("ALTER TABLE lakehouse.turns.a ADD COLUMN kind STRING")
    spark.sql("INSERT INTO lakehouse.turns.a VALUES (3, DATE '2026-01-02', 'spark'), (4, DATE '2026-01-02', 'spark')")
    sandbox.query("UPDATE local.lakehouse.turns.a SET kind = 'bigquery' WHERE id IN (2, 3)")
    spark.sql("DELETE FROM lakehouse.turns.a WHERE id = 2")
    expected = [(1, None, "2026-01-01"), (3, "bigquery", "2026-01-02"), (4, "spark", "2026-01-02")]
    both_read("a", expected)

    spark.sql("""CREATE TABLE lakehouse.turns.b USING iceberg PARTITIONED BY (months(day))
        TBLPROPERTIES ('gcp.biglake.bigquery-dml.enabled' = true)
        AS SELECT CAST(id AS INT) AS id, kind, day FROM lakehouse.turns.a""")
    sandbox.query("DELETE FROM local.lakehouse.turns.b WHERE id = 1")
    both_read("b", expected[1:])

    spark.sql("""CREATE TABLE lakehouse.turns.c USING iceberg TBLPROPERTIES ('write.delete.mode' = 'merge-on-read')
        AS SELECT *, map(kind, id) AS tags FROM lakehouse.turns.b""")
    spark.sql("INSERT INTO lakehouse.turns.c SELECT id + 2, kind, day, tags FROM lakehouse.turns.c")
    spark.sql("DELETE FROM lakehouse.turns.c WHERE id IN (3, 5)")
    spark.sql("""ALTER TABLE lakehouse.turns.c SET TBLPROPERTIES
        ('write.delete.mode' = 'copy-on-write', 'gcp.biglake.bigquery-dml.enabled' = true)""")
    sandbox.query("UPDATE local.lakehouse.turns.c SET id = id + 10 WHERE TRUE")
    both_read("c", [(14, "spark", "2026-01-02"), (16, "spark", "2026-01-02")])
    assert spark.sql("SELECT tags FROM lakehouse.turns.c").first().tags == {"spark": 4}


def test_spark_and_the_operators_take_turns_and_race(spark, sandbox, run_task):
    name, in_spark = "local.lakehouse.race.orders", "lakehouse.race.orders"
    files = sandbox.put_parquet("gs://lake/race/a.parquet", [{"id": 1, "price": Decimal("1.50")}])
    columns = [{"name": "id", "type": "INT64"}, {"name": "price", "type": "NUMERIC"}]

    run_task(BigQueryIcebergCreateTableOperator, table=name, schema_fields=columns)
    run_task(BigQueryIcebergLoadParquetOperator, table=name, source_uris=files, export_metadata=True)
    spark.sql(f"ALTER TABLE {in_spark} ADD COLUMN engine STRING")
    spark.sql(f"INSERT INTO {in_spark} VALUES (2, 2, 'spark'), (3, 3, 'spark')")
    merge = {"sql": "SELECT 3 AS id, 'airflow' AS engine", "write_mode": "merge", "merge_keys": "id"}
    run_task(BigQueryIcebergLoadQueryOperator, table=name, **merge)
    spark.sql(f"DELETE FROM {in_spark} WHERE id = 2")

    def spark_commits_first():
        spark.sql(f"INSERT INTO {in_spark} VALUES (4, 4, 'spark')")
        sandbox.bigquery.finish_jobs()

    sandbox.bigquery.hold_jobs(1)
    sandbox.inject("jobs.getQueryResults", call=spark_commits_first)
    update = run_task(BigQueryIcebergDMLOperator, table=name, sql=f"UPDATE {name} SET price = price * 2 WHERE TRUE")

    assert (update.tries, update.value["job_id"][-8:], update.value["rows_updated"]) == (1, "_write_1", 3)
    expected = [(1, 3, None), (3, 6, "airflow"), (4, 8, "spark")]
    assert [tuple(row) for row in spark.sql(f"SELECT * FROM {in_spark} ORDER BY id").collect()] == expected
    assert [tuple(row.values()) for row in sandbox.query(f"SELECT * FROM {name} ORDER BY id")] == expected
