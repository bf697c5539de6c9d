import re
import subprocess
import sys

import pyarrow as pa
import pytest
from pyiceberg.exceptions import CommitFailedException, NoSuchTableError, TableAlreadyExistsError
from pyiceberg.table.update import SetPropertiesUpdate
from pyiceberg.types import StringType

ROWS = pa.table({"id": [1, 2]})


def test_commits_write_numbered_metadata_files_into_the_bucket(sandbox):
    catalog = sandbox.catalog()
    table = catalog.create_table("shop.orders", ROWS.schema)
    table.append(ROWS)
    with table.update_schema() as update:
        update.add_column("note", StringType())

    files = [uri for uri in sandbox.list("gs://lake/") if uri.endswith(".metadata.json")]
    name = r"gs://lake/warehouse/shop/orders/metadata/(\d{5})-[0-9a-f-]{36}\.metadata\.json"
    assert [re.fullmatch(name, uri)[1] for uri in files] == ["00000", "00001", "00002"]
    assert catalog.load_table("shop.orders").metadata_location == files[-1]
    assert table.scan().to_arrow().to_pydict() == {"id": [1, 2], "note": [None, None]}
    assert (catalog.list_namespaces(), catalog.list_tables("shop")) == ([("shop",)], [("shop", "orders")])


def test_nested_arrow_types_round_trip(sandbox):
    schema = pa.schema({"items": pa.list_(pa.struct({"n": pa.int64()})), "tags": pa.map_(pa.string(), pa.int64())})
    rows = [{"items": [{"n": 1}], "tags": [("a", 2)]}]
    table = sandbox.catalog().create_table("shop.orders", schema)

    table.append(pa.Table.from_pylist(rows, schema))

    assert table.scan().to_arrow().to_pylist() == rows


def test_the_loser_of_a_race_for_the_pointer_fails(sandbox):
    catalog = sandbox.catalog()
    table = catalog.create_table("shop.orders", ROWS.schema)

    class Rival:
        def validate(self, _):
            catalog.load_table("shop.orders").append(ROWS)

    with pytest.raises(CommitFailedException):
        catalog.commit_table(table, (Rival(),), (SetPropertiesUpdate(updates={"a": "b"}),))
    assert table.refresh().scan().to_arrow() == ROWS


def test_a_table_can_be_created_again_only_after_a_drop(sandbox):
    catalog = sandbox.catalog()
    first = catalog.create_table("shop.orders", ROWS.schema)
    with pytest.raises(TableAlreadyExistsError):
        catalog.create_table("shop.orders", ROWS.schema)

    catalog.drop_table("shop.orders")

    with pytest.raises(NoSuchTableError):
        catalog.load_table("shop.orders")
    assert catalog.create_table("shop.orders", ROWS.schema).metadata.table_uuid != first.metadata.table_uuid


def test_another_process_commits_through_the_properties(sandbox):
    table = sandbox.catalog().create_table("shop.orders", ROWS.schema)
    script = f"""
from pyiceberg.catalog import load_catalog
catalog = load_catalog(**{sandbox.catalog_properties()!r})
catalog.load_table("shop.orders").transaction().set_properties(by="other").commit_transaction()
"""

    subprocess.run([sys.executable, "-c", script], check=True)

    assert table.refresh().properties["by"] == "other"
