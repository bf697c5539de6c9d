from functools import partial

import pyarrow as pa
import pytest

from airflow_iceberg_provider.hooks import BigQueryIcebergHook
from tests.support.identities import add_connection
from tests.support.rest_catalog import RestCatalog


@pytest.fixture
def hook(sandbox):
    return BigQueryIcebergHook()


@pytest.fixture
def connect(monkeypatch):
    """Defines the connection `catalog`, and gives its id."""
    return partial(add_connection, monkeypatch, "catalog")


@pytest.fixture
def events(sandbox):
    """The table `db.events` in the sandbox's catalog, with the ids 1 and 2."""
    rows = pa.table({"id": [1, 2]})
    table = sandbox.catalog().create_table("db.events", rows.schema)
    table.append(rows)
    return table


@pytest.fixture
def rest(sandbox):
    with RestCatalog(sandbox) as server:
        yield server


@pytest.fixture
def published(sandbox):
    return lambda: [row["id"] for row in sandbox.query("SELECT id FROM lake.events ORDER BY id")]
