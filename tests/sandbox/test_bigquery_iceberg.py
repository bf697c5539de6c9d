import gzip
import json
import re
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
import requests
from pyiceberg.table import StaticTable
from pyiceberg.types import StringType

from airflow_iceberg_provider.sandbox.api import ApiError

MANAGED = "WITH CONNECTION us.lake OPTIONS(storage_uri='gs://lake/t/')"


def export(sandbox):
    sandbox.query("EXPORT TABLE METADATA FROM `local.lake.t`")
    return f"gs://lake/t/metadata/v{sandbox.read('gs://lake/t/metadata/version-hint.text').decode()}.metadata.json"


def opened(sandbox, uri):
    return StaticTable.from_metadata(uri, sandbox.catalog_properties())


def point(sandbox, uri, options=""):
    options = f"OPTIONS(format='ICEBERG', uris=['{uri}']{options})"
    sandbox.query(f"CREATE OR REPLACE EXTERNAL TABLE lake.e WITH CONNECTION us.lake {options}")


def call(sandbox, method, path, body=None):
    return requests.request(method, f"{sandbox.url}/bigquery/v2/projects/local/datasets/{path}", json=body).json()


def pointer(uri, **more):
    return {"externalDataConfiguration": {"sourceFormat": "ICEBERG", "sourceUris": [uri], **more}}


def written(sandbox, rows):
    catalog = sandbox.catalog()
    catalog.create_namespace("db")
    table = catalog.create_table("db.events", rows.schema)
    table.append(rows)
    return table


def test_an_export_holds_only_the_current_snapshot_and_pyiceberg_reads_it(sandbox):
    columns = "id INT64 NOT NULL, old NUMERIC(5, 2), d DATETIME, r ARRAY<STRUCT<`a b` BYTES>>"
    sandbox.query(f"CREATE TABLE lake.t ({columns}) {MANAGED}")
    sandbox.query("INSERT lake.t VALUES (1, 1.5, '2020-01-01', [STRUCT(b'x')])")
    export(sandbox)
    sandbox.query("ALTER TABLE lake.t RENAME COLUMN old TO n; ALTER TABLE lake.t ADD COLUMN s STRING")
    sandbox.query(
        "ALTER TABLE lake.t ALTER COLUMN n SET DATA TYPE NUMERIC(12, 2); INSERT lake.t (id, s) VALUES (2, 's')"
    )
    uri = export(sandbox)
    metadata = json.loads(sandbox.read(uri))

    assert re.search(r"/v(\d{10})\.", uri)[1] == str(metadata["last-updated-ms"] // 1000)
    assert [snapshot["summary"] for snapshot in metadata["snapshots"]] == [{"operation": "replace"}]
    assert not metadata.keys() & {"metadata-log", "refs"}
    assert opened(sandbox, uri).scan().to_arrow().sort_by("id").to_pylist() == [
        {"id": 1, "n": Decimal("1.5"), "d": datetime(2020, 1, 1), "r": [{"a b": b"x"}], "s": None},
        {"id": 2, "n": None, "d": None, "r": [], "s": "s"},
    ]


@pytest.mark.parametrize("unit", ["HOUR", "DAY", "MONTH", "YEAR"])
def test_partitions_export_as_transforms_that_readers_can_prune_by(sandbox, unit):
    sandbox.query(f"CREATE TABLE lake.t (ts TIMESTAMP) PARTITION BY TIMESTAMP_TRUNC(ts, {unit}) {MANAGED}")
    sandbox.query("INSERT lake.t VALUES ('1969-12-31 23:30:00'), ('2020-02-03 04:05:06'), (NULL)")
    table = opened(sandbox, export(sandbox))

    assert str(table.spec().fields[0].transform) == unit.lower()
    for moment in (datetime(1969, 12, 31, 23, 30, tzinfo=UTC), datetime(2020, 2, 3, 4, 5, 6, tzinfo=UTC)):
        scan = table.scan(f"ts = '{moment.isoformat()}'")
        assert (len(list(scan.plan_files())), scan.to_arrow().to_pylist()) == (1, [{"ts": moment}])


@pytest.mark.parametrize("writes", [True, False])
def test_exporting_an_empty_or_unchanged_table_may_write_nothing(sandbox, writes):
    def wrote():
        for uri in sandbox.list("gs://lake/t/metadata/ver"):
            sandbox.delete(uri)
        sandbox.query("EXPORT TABLE METADATA FROM lake.t")
        return bool(sandbox.list("gs://lake/t/metadata/ver"))

    sandbox.bigquery.export_unchanged = writes
    sandbox.query(f"CREATE TABLE lake.t (a INT64) {MANAGED}")
    assert wrote() == writes
    sandbox.query("INSERT lake.t VALUES (1)")
    assert (wrote(), wrote()) == (True, writes)
    sandbox.query("DELETE lake.t WHERE TRUE")
    assert wrote()


def test_an_external_table_stays_on_its_file_and_takes_no_dml(sandbox):
    sandbox.query(f"CREATE TABLE lake.t {MANAGED} AS SELECT 1 a")
    point(sandbox, export(sandbox))
    sandbox.query("UPDATE lake.t SET a = 2 WHERE TRUE")

    assert sandbox.query("SELECT * FROM lake.e") == [{"a": 1}]
    with pytest.raises(ApiError, match="only supported over tables that have data stored in BigQuery"):
        sandbox.query("DELETE lake.e WHERE TRUE")
    with pytest.raises(ApiError, match="not a valid Iceberg metadata file"):
        point(sandbox, "gs://lake/t/metadata/v0.metadata.json")
    with pytest.raises(ApiError, match="Not found"):
        point(sandbox, "gs://lake/t/metadata/v1.metadata.json")


def test_a_partition_column_may_have_a_flexible_name(sandbox):
    sandbox.query(f"CREATE TABLE lake.t PARTITION BY `my day` {MANAGED} AS SELECT DATE '2020-01-01' AS `my day`")
    point(sandbox, export(sandbox))

    assert sandbox.query("SELECT CAST(`my day` AS STRING) d FROM lake.e") == [{"d": "2020-01-01"}]


def test_a_data_file_deleted_from_outside_breaks_the_table(sandbox):
    sandbox.query(f"CREATE TABLE lake.t {MANAGED} AS SELECT 1 a")
    sandbox.delete(*sandbox.list("gs://lake/t/data/"))

    with pytest.raises(ApiError, match="deleted from outside"):
        sandbox.query("SELECT * FROM lake.t")


def test_another_writers_types_map_as_documented_also_from_a_gzip_file(sandbox):
    moment = datetime(2020, 1, 1)
    columns = {
        "i": pa.array([1], pa.int32()),
        "naive": pa.array([moment]),
        "zoned": pa.array([moment.replace(tzinfo=UTC)]),
        "wide": pa.array([Decimal(10**37)], pa.decimal128(38, 0)),
        "fixed": pa.array([b"ab"], pa.binary(2)),
        "m": pa.array([[("k", 1.5)]], pa.map_(pa.string(), pa.float32())),
    }
    table = written(sandbox, pa.table(columns))
    point(sandbox, sandbox.put("gs://lake/1.gz.metadata.json", gzip.compress(sandbox.read(table.metadata_location))))
    types = [field["type"] for field in call(sandbox, "GET", "lake/tables/e")["schema"]["fields"]]

    assert types == ["INTEGER", "DATETIME", "TIMESTAMP", "BIGNUMERIC", "BYTES", "RECORD"]
    [row] = sandbox.query("SELECT * FROM lake.e")
    assert list(row.values()) == [1, moment, moment.replace(tzinfo=UTC), 10**37, b"ab", [{"key": "k", "value": 1.5}]]


def test_the_stored_schema_stays_until_detection_which_loses_annotations(sandbox):
    table = written(sandbox, pa.table({"id": [1]}))
    schema = {"fields": [{"name": "id", "type": "INT64", "description": "kept"}]}
    reference = {"projectId": "local", "datasetId": "lake", "tableId": "e"}
    body = {"tableReference": reference, "schema": schema, **pointer(table.metadata_location, connectionId="us.lake")}
    call(sandbox, "POST", "lake/tables", body)
    table.update_schema().add_column("s", StringType()).commit()
    table.append(pa.table({"id": [2], "s": ["x"]}))

    def patch(query, **more):
        reply = call(sandbox, "PATCH", f"lake/tables/e{query}", pointer(table.metadata_location) | more)
        assert reply["externalDataConfiguration"]["connectionId"] == "local.us;lake"
        return [field.get("description") for field in reply["schema"]["fields"]]

    assert patch("", schema=None) == ["kept"]
    assert sandbox.query("SELECT * FROM lake.e ORDER BY id") == [{"id": 1}, {"id": 2}]
    sandbox.bigquery.autodetect_without_null_schema = False
    assert patch("?autodetect_schema=True", schema={"fields": None}) == ["kept"]
    assert patch("?autodetect_schema=true", schema=None) == [None, None]
    assert sandbox.query("SELECT s FROM lake.e WHERE id = 2") == [{"s": "x"}]


def test_a_required_partition_filter_stops_even_a_count(sandbox):
    sandbox.query(f"CREATE TABLE lake.t PARTITION BY d {MANAGED} AS SELECT DATE '2020-01-01' d")
    point(sandbox, export(sandbox), ", require_partition_filter=true")

    assert sandbox.query("SELECT COUNT(*) n FROM lake.e WHERE d > '2019-01-01'") == [{"n": 1}]
    with pytest.raises(ApiError, match="that can be used for partition elimination"):
        sandbox.query("SELECT COUNT(*) FROM lake.e")


def test_a_metastore_table_follows_its_metadata_location(sandbox):
    table = written(sandbox, pa.table({"id": [1]}))

    def entry():
        return {"externalCatalogTableOptions": {"parameters": {"metadata_location": table.metadata_location}}}

    reference = {"projectId": "local", "datasetId": "lake", "tableId": "m"}
    call(sandbox, "POST", "lake/tables", {"tableReference": reference, **entry()})
    table.append(pa.table({"id": [2]}))
    call(sandbox, "PATCH", "lake/tables/m", {"schema": None, **entry()})

    assert sandbox.query("SELECT SUM(id) n FROM lake.m") == [{"n": 3}]


def test_another_clouds_pointer_is_kept_in_an_omni_location_but_not_read(sandbox):
    sandbox.create_dataset("omni", "aws-us-east-1")
    sandbox.create_connection("aws-us-east-1.s3")
    uri = "s3://bucket/1.metadata.json"
    options = f"OPTIONS(format='ICEBERG', uris=['{uri}'])"
    sandbox.query(f"CREATE EXTERNAL TABLE omni.e WITH CONNECTION `aws-us-east-1.s3` {options}")

    assert call(sandbox, "GET", "omni/tables/e")["externalDataConfiguration"]["sourceUris"] == [uri]
    with pytest.raises(ApiError, match=r"does not implement .* Omni"):
        sandbox.query("SELECT * FROM omni.e")
    with pytest.raises(ApiError, match="reads only gs://"):
        point(sandbox, uri)
