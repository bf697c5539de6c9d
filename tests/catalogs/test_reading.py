import gzip
import random

import pyarrow as pa
import pytest
from google.cloud import bigquery

from airflow_iceberg_provider.catalogs import fileio
from airflow_iceberg_provider.hooks import BigQueryIcebergHook
from airflow_iceberg_provider.model.errors import AccessDenied, DamagedMetadata, NotFound, Refused
from tests.support.identities import KEY_HOLDER, add_key_connection


def ids(table):
    return sorted(table.scan().to_arrow()["id"].to_pylist())


def test_a_folder_a_file_and_a_catalog_name_give_the_same_rows(sandbox, hook, connect, events):
    assert ids(hook.load_table(events.location(), settle_time=0)) == [1, 2]
    assert ids(hook.load_table(events.metadata_location)) == [1, 2]
    assert ids(hook.load_table("db.events", catalog_conn_id=connect(extra=sandbox.catalog_properties()))) == [1, 2]


def test_a_managed_table_is_read_as_of_its_last_export(sandbox, hook):
    options = "OPTIONS(table_format='ICEBERG', storage_uri='gs://lake/orders')"
    sandbox.query(f"CREATE TABLE lake.orders WITH CONNECTION `us.lake` {options} AS SELECT 1 AS id")
    with pytest.raises(NotFound, match="before its first export"):
        hook.load_table("bigquery://local/lake/orders")
    hook.export_metadata("lake.orders")
    sandbox.query("INSERT INTO lake.orders VALUES (2)")
    assert ids(hook.load_table("bigquery://local/lake/orders")) == ids(hook.load_table("gs://lake/orders")) == [1]


def test_a_metastore_table_is_read_by_uri_and_through_its_catalog(cloud, hook, connect, events):
    parameters = {"table_type": "iceberg", "metadata_location": events.metadata_location}
    entry = {
        "tableReference": {"projectId": "local", "datasetId": "lake", "tableId": "spark"},
        "externalCatalogTableOptions": {"parameters": parameters},
    }
    bigquery.Client("local", cloud.credentials).create_table(bigquery.Table.from_api_repr(entry))
    catalog = connect(extra={"type": "bigquery", "gcp.bigquery.project-id": "local"})
    assert ids(hook.load_table("bigquery://local/lake/spark")) == [1, 2]
    assert ids(hook.load_table("lake.spark", catalog_conn_id=catalog)) == [1, 2]
    assert hook.latest_metadata("lake.spark", catalog_conn_id=catalog).uri == events.metadata_location


@pytest.mark.parametrize("name", ["v1.gz.metadata.json", "v1.metadata.json.gz", "v1.metadata.json"])
def test_compressed_metadata_is_read_under_any_name(sandbox, hook, events, name):
    sandbox.put(f"gs://lake/copy/metadata/{name}", gzip.compress(sandbox.read(events.metadata_location)))
    assert ids(hook.load_table("gs://lake/copy")) == [1, 2]


def test_a_scan_outlives_its_token(monkeypatch, sandbox, tmp_path, events):
    add_key_connection(monkeypatch, sandbox, tmp_path)
    hook = BigQueryIcebergHook("keyed")
    table = hook.load_table(events.metadata_location)
    hook.cloud.credentials.expiry = hook.cloud.credentials.expiry.replace(year=2000)
    sandbox.requests.clear()
    assert ids(table) == [1, 2]
    assert sandbox.requests[0].operation == "token"
    assert {request.identity for request in sandbox.requests[1:]} == {KEY_HOLDER}


def test_a_scan_of_a_large_file_fetches_only_its_columns(monkeypatch, sandbox, hook):
    monkeypatch.setattr(fileio, "WHOLE_FILE_BYTES", 0)
    noise = random.Random(0)
    rows = pa.table({"id": range(100), "blob": [noise.randbytes(10_000) for _ in range(100)]})
    written = sandbox.catalog().create_table("db.wide", rows.schema)
    written.append(rows)
    table = hook.load_table(written.metadata_location)
    assert table.scan(selected_fields=("id",)).to_arrow() == rows.select(["id"])
    assert sum(request.response_bytes for request in sandbox.requests) < 200_000
    assert table.scan().to_arrow()["blob"].to_pylist() == rows["blob"].to_pylist()


def test_a_scan_retries_a_transient_failure_and_reports_a_denial(sandbox, hook, events):
    table = hook.load_table(events.metadata_location)
    sandbox.inject("objects.get", 503, match=".parquet", times=2)
    assert ids(table) == [1, 2]
    sandbox.inject("objects.get", 403, match=".parquet")
    with pytest.raises(AccessDenied, match=r"\.parquet"):
        ids(table)


def test_metadata_that_pyiceberg_refuses_is_named(sandbox, hook, events):
    content = sandbox.read(events.metadata_location).replace(b'"long"', b'"quaternion"')
    uri = sandbox.put("gs://lake/odd/metadata/v1.metadata.json", content)
    with pytest.raises(DamagedMetadata, match=f"pyiceberg cannot read {uri}"):
        hook.load_table(uri)


def test_a_loaded_table_writes_nothing(sandbox, hook, connect, rest, events):
    before = sandbox.list("gs://lake/")
    table = hook.load_table("db.events", catalog_conn_id=connect(host=rest.url))
    with pytest.raises(Refused, match="for reading"):
        table.append(pa.table({"id": [3]}))
    assert sandbox.list("gs://lake/") == before
