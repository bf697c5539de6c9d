"""Tables to measure on, and reading them back. What takes a `sandbox` runs in its process."""

from benchmarks.settings import CONNECTION


def create_managed(sandbox, table, rows=1):
    """`table` is `dataset.name`, and is stored at `gs://lake/dataset/name`."""
    sandbox.query(
        f"CREATE TABLE {table} WITH CONNECTION `{CONNECTION}` OPTIONS (file_format = 'PARQUET', "
        f"table_format = 'ICEBERG', storage_uri = '{folder(table)}') "
        f"AS SELECT id FROM UNNEST(GENERATE_ARRAY(1, {rows})) AS id"
    )


def folder(table):
    return f"gs://lake/{table.replace('.', '/')}"


def exports(sandbox, storage_uri):
    """The exported files, oldest first. BigQuery's own `v0` is no export."""
    return [uri for uri in sandbox.list(f"{storage_uri}/metadata/v1") if uri.endswith(".metadata.json")]


def exported_rows(sandbox, storage_uri):
    """What another engine reads through the newest export."""
    from pyiceberg.table import StaticTable

    table = StaticTable.from_metadata(exports(sandbox, storage_uri)[-1], sandbox.catalog_properties())
    return sorted(table.scan().to_arrow().to_pylist(), key=lambda row: row["id"])


def external_table_ddl(table, uri):
    options = f"format = 'ICEBERG', uris = ['{uri}']"
    return f"CREATE OR REPLACE EXTERNAL TABLE {table} WITH CONNECTION `{CONNECTION}` OPTIONS ({options})"
