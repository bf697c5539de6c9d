"""Runs the example DAGs through Airflow's REST API, as the UI's buttons do."""

import time
from datetime import UTC, datetime
from pathlib import Path

from tests.support.cluster_control import RestControl

EXAMPLES = len(list((Path(__file__).resolve().parents[2] / "example_dags").glob("[!_]*.py")))


class Api(RestControl):
    def get(self, path):
        return self.send("GET", path)

    def xcom(self, dag_id, run_id, task_id):
        return self.get(f"dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task_id}/xcomEntries/return_value")["value"]


def wait(condition, what, seconds=900):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}"
        time.sleep(2)
    return value


def run_examples(api):
    """Gives the id of each DAG's first finished run."""

    def parsed():
        assert not (errors := api.get("importErrors")["import_errors"]), errors
        dags = api.get("dags")["dags"]
        return len(dags) >= EXAMPLES and dags

    def finished(dag_id):
        runs = api.get(f"dags/{dag_id}/dagRuns?state=success&state=failed&order_by=id")["dag_runs"]
        return runs and runs[0]

    dags = wait(parsed, "the examples to be parsed")
    for dag in dags:
        api.set_paused(dag["dag_id"], False)
        if dag["timetable_summary"] is None:
            api.send("POST", f"dags/{dag['dag_id']}/dagRuns", {"logical_date": datetime.now(UTC).isoformat()})
    runs = {}
    for dag_id in (dag["dag_id"] for dag in dags):
        run = wait(lambda dag_id=dag_id: finished(dag_id), f"a run of {dag_id}")
        print(f"{dag_id}: {run['state']}", flush=True)
        api.set_paused(dag_id, True)
        runs[dag_id] = run["dag_run_id"]
    return runs
