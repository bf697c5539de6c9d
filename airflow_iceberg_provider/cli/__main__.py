from airflow_iceberg_provider.cli import main

main(prog_name="airflow-iceberg")
