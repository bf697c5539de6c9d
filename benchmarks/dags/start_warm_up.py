"""Airflow's first task waits for its API server to load, which should count against neither side."""

from airflow.sdk import DAG, task

with DAG("warm_up"):
    task(task_id="warm_up")(lambda: "done")()
