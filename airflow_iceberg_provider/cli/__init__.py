"""The ``airflow-iceberg`` command."""

from airflow_iceberg_provider.cli.commands import main

__all__ = ["main"]
