"""Breaks a running Airflow, and checks the guarantees: `python -m tests.chaos --help`."""
