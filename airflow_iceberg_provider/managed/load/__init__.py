"""Loading Parquet files into a managed table."""

from airflow_iceberg_provider.managed.load.request import LoadRequest
from airflow_iceberg_provider.managed.load.steps import load_parquet, schema_from_parquet

__all__ = ["LoadRequest", "load_parquet", "schema_from_parquet"]
