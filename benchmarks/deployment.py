"""A real Airflow and its sandbox, for the rows that need a scheduler and a triggerer."""

import json
import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import ROOT, remote_sandbox
from benchmarks.settings import CONCURRENCY

_HERE = Path(__file__).parent
_SETTINGS = {
    "core.dags_are_paused_at_creation": False,
    "core.parallelism": CONCURRENCY,
    "core.max_active_tasks_per_dag": CONCURRENCY,
    # That many stock tasks at once on two cores take longer to import than the default allows.
    "core.dagbag_import_timeout": 600,
    # Each file is parsed once, so that parsing takes no time from a run.
    "dag_processor.min_file_process_interval": 3600,
    "scheduler.min_file_process_interval": 3600,
}


class LostResumption(RuntimeError):
    """Airflow fails a deferred task that it queues again just as the executor reports the task's first half."""


class Deployment:
    def __init__(self, sandbox, cluster):
        self.sandbox, self.cluster = sandbox, cluster

    def time(self, dag_id, **conf):
        """Seconds from the start of a run to its end, by Airflow's own record."""
        return self.finish(dag_id, self.cluster.trigger(dag_id, conf=conf))

    def finish(self, dag_id, run_id):
        def ended():
            return [run for run in self.cluster.runs(dag_id=dag_id, run_id=run_id) if run.end_date]

        (run,) = self.cluster.wait(ended, 1200, f"a run of {dag_id}", pause=0.25)
        if run.state != "success":
            errors = self._errors(dag_id, run_id)
            lost = "finished with state success, but the task instance's state attribute is queued" in errors
            raise (LostResumption if lost else RuntimeError)(f"A run of {dag_id} failed.\n{errors}")
        return (run.end_date - run.start_date).total_seconds()

    def _errors(self, dag_id, run_id):
        logs = self.cluster.home / "logs"
        files = [logs / "scheduler.out", *logs.glob(f"dag_id={dag_id}/run_id={run_id}/**/*.log")]
        lines = (line for file in files for line in file.read_text().splitlines())
        return "\n".join(
            line[:3000] for line in lines if run_id in line and re.search(r'\[error|"level":"error"', line)
        )


@contextmanager
def deploy(rows):
    """With the DAG files `dags/<row>_*.py`. Nothing is imported ahead for the tasks."""
    from tests.support.cluster import Cluster

    with remote_sandbox() as sandbox, tempfile.TemporaryDirectory(prefix="airflow-iceberg-") as dags:
        for row in ("start", *rows):
            for file in (_HERE / "dags").glob(f"{row}_*.py"):
                shutil.copy(file, dags)
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, (ROOT, _HERE / "guard"))),
            "AIRFLOW_CONN_CATALOG": json.dumps({"conn_type": "generic", "extra": sandbox.catalog_properties()}),
        }
        with Cluster(dags, sandbox.environment | variables, _SETTINGS) as cluster:
            deployment = Deployment(sandbox, cluster)
            deployment.time("warm_up")
            yield deployment
