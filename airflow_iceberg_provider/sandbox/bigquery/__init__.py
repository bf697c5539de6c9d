"""A local BigQuery: its REST API, with SQL that runs on DuckDB and tables that are real Parquet and Iceberg files."""

from airflow_iceberg_provider.sandbox.bigquery.service import BigQuery

__all__ = ["BigQuery"]
