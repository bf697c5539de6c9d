"""Triggers. Their paths under this package are stored in Airflow's database, so the names here never change."""

from airflow_iceberg_provider.triggers.jobs import BigQueryIcebergJobTrigger
from airflow_iceberg_provider.triggers.metadata import BigQueryIcebergMetadataTrigger, BigQueryIcebergSensorTrigger

__all__ = ["BigQueryIcebergJobTrigger", "BigQueryIcebergMetadataTrigger", "BigQueryIcebergSensorTrigger"]
