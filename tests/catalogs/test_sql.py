import gzip
import math
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import sqlalchemy
from pyiceberg.catalog import load_catalog
from pyiceberg.io.pyarrow import PyArrowFile

from airflow_iceberg_provider.catalogs import fileio
from airflow_iceberg_provider.catalogs.client import Catalog
from airflow_iceberg_provider.model.errors import DamagedMetadata, InvalidArgument, NotFound
from airflow_iceberg_provider.operators import BigQueryIcebergRefreshTableOperator as Refresh

ROWS = pa.table({"id": [1, 2]})


@pytest.fixture
def writer(sandbox, tmp_path):
    if sqlalchemy.__version__.startswith("1."):
        pytest.skip("pyiceberg's SQL catalog needs SQLAlchemy 2")
    files = {key: value for key, value in sandbox.catalog_properties().items() if key != "py-catalog-impl"}
    catalog = load_catalog("prod", uri=f"sqlite:///{tmp_path}/catalog.db", **files)
    catalog.create_namespace("db")
    return catalog


@pytest.fixture
def reader(cloud, writer):
    return Catalog(cloud, {"name": "prod", "uri": writer.properties["uri"]})


def test_a_refresh_follows_commits_and_a_scan_reads_them(run_task, hook, connect, writer, published, tmp_path):
    source = {
        "source": "db.events",
        "catalog_conn_id": connect("sqlite", host=f"{tmp_path}/catalog.db", extra={"name": "prod"}),
    }
    table = writer.create_table("db.events", ROWS.schema)
    table.append(ROWS)
    run_task(Refresh, external_table="lake.events", **source)
    assert published() == [1, 2]
    table.delete("id = 1")
    assert hook.refresh_table(external_table="lake.events", **source)["metadata_uri"] == table.metadata_location
    assert published() == hook.load_table(**source).scan().to_arrow()["id"].to_pylist() == [2]


def test_a_poll_reads_no_file_until_the_pointer_moves(sandbox, writer, reader):
    table = writer.create_table("db.events", ROWS.schema)
    first = reader.current("db.events")
    sandbox.requests.clear()
    assert reader.current("db.events") == first
    assert sandbox.requests == []
    table.append(ROWS)
    assert reader.current("db.events")[1].snapshot_id == str(table.current_snapshot().snapshot_id)


def test_a_damaged_file_is_downloaded_once_and_again_when_it_is_mended(sandbox, writer, reader):
    uri = writer.create_table("db.events", ROWS.schema).metadata_location
    whole = sandbox.read(uri)
    sandbox.put(uri, whole[::-1])
    for _ in range(3):
        with pytest.raises(DamagedMetadata):
            reader.current("db.events")
    assert [request.query.get("alt") for request in sandbox.requests].count("media") == 1
    sandbox.put(uri, whole)
    assert reader.current("db.events")[0] == uri


def test_a_file_that_the_next_commit_deletes_is_passed_over(sandbox, writer, reader):
    table = writer.create_table("db.events", ROWS.schema)
    first = table.metadata_location
    sandbox.inject("objects.get", call=lambda: (table.append(ROWS), sandbox.delete(first)))
    assert reader.current("db.events")[0] == table.metadata_location != first


def test_a_missing_file_or_table_is_named(sandbox, writer, reader):
    location = writer.create_table("db.events", ROWS.schema).metadata_location
    sandbox.delete(location)
    with pytest.raises(NotFound, match=location):
        reader.current("db.events")
    with pytest.raises(NotFound, match=r"db\.absent from catalog 'prod'"):
        reader.current("db.absent")


def test_the_legacy_gzip_spelling_is_read(sandbox, writer, reader, events):
    writer.register_table("db.events", events.metadata_location)
    legacy = sandbox.put(f"{events.metadata_location}.gz", gzip.compress(sandbox.read(events.metadata_location)))
    with writer.engine.begin() as database:
        database.execute(sqlalchemy.text("UPDATE iceberg_tables SET metadata_location = :uri"), {"uri": legacy})
    assert reader.current("db.events")[0] == legacy
    assert reader.load_table("db.events").scan().to_arrow() == events.scan().to_arrow()


@pytest.mark.parametrize("kind", ["sql", "hive"])
def test_a_missing_extra_says_what_to_install(monkeypatch, cloud, kind):
    monkeypatch.setitem(sys.modules, f"pyiceberg.catalog.{kind}", None)
    with pytest.raises(InvalidArgument, match=rf"pip install 'pyiceberg\[{kind}"):
        Catalog(cloud, {"type": kind, "uri": "unused"}).current("db.events")


def test_a_damaged_file_outside_cloud_storage_is_not_read_at_each_poll(monkeypatch, writer, reader, tmp_path):
    monkeypatch.setattr(fileio, "_DAMAGE_LIFETIME", math.inf)
    local = load_catalog("prod", uri=writer.properties["uri"], warehouse=f"file://{tmp_path}")
    uri = local.create_table("db.events", ROWS.schema).metadata_location
    file, reads = Path(uri.removeprefix("file://")), []
    whole = file.read_bytes()
    file.write_bytes(whole[:50])
    monkeypatch.setattr(PyArrowFile, "open", lambda own, real=PyArrowFile.open: reads.append(uri) or real(own))
    for _ in range(3):
        with pytest.raises(DamagedMetadata):
            reader.current("db.events")
    assert reads == [uri]
    file.write_bytes(whole)
    assert reader.current("db.events")[0] == uri
