"""The sandbox in a process of its own, and fresh interpreters for what is measured."""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.settings import CONNECTION, JOB_SECONDS, LATENCY, PROJECT
from tests.support.loopback import refuse_other_hosts

ROOT = Path(__file__).resolve().parents[1]

# In the sandbox's process.
_sandbox = None


class Traffic(NamedTuple):
    requests: int
    bytes: int


class RemoteSandbox:
    """Has the methods of `Sandbox`, for arguments and results that can be pickled."""

    def __init__(self, process):
        self._process = process
        self.environment = self.run(getattr, "environment")

    def __getattr__(self, method):
        return partial(self.run, _call, method)

    def run(self, function, *arguments, **options):
        """`function(sandbox, ...)`, in the sandbox's process."""
        return self._process.submit(_with_sandbox, function, *arguments, **options).result()

    def traffic(self):
        """The requests, and the bytes of their replies, since the last call."""
        return self.run(_take_traffic)


@contextmanager
def remote_sandbox(latency=LATENCY, job_seconds=JOB_SECONDS):
    """With the buckets `lake` and `raw`, the dataset `lake` and a BigLake connection. BigQuery's quotas are on."""
    with tempfile.TemporaryDirectory(prefix="airflow-iceberg-") as folder, interpreter() as process:
        process.submit(_start, folder, latency, job_seconds).result()
        sandbox = RemoteSandbox(process)
        try:
            yield sandbox
            if crashes := sandbox.run(getattr, "crashes"):
                raise RuntimeError(f"The sandbox failed: {crashes}")
        finally:
            sandbox.close()


@contextmanager
def interpreter(environment=None):
    """An executor with one new process, which has an Airflow home of its own and can reach loopback only."""
    with tempfile.TemporaryDirectory(prefix="airflow-iceberg-") as home:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, _isolate, (home, environment or {})) as process:
            yield process


@contextmanager
def unpaced(sandbox):
    """An interpreter that neither keeps to BigQuery's quotas nor is held to them, for work whose time is not shown."""
    sandbox.run(setattr, "quotas", False)
    with interpreter(sandbox.environment) as process:
        process.submit(_lift_quotas).result()
        yield process
    sandbox.run(setattr, "quotas", True)


def _lift_quotas():
    from airflow_iceberg_provider.cloud.quotas import Quota

    Quota.wait = lambda *_: None


def _isolate(home, environment):
    for name in [name for name in os.environ if name.startswith(("AIRFLOW", "GOOGLE_", "GCLOUD_", "PYICEBERG_"))]:
        del os.environ[name]
    os.environ.update(AIRFLOW_HOME=home, CLOUDSDK_CONFIG=home, NO_GCE_CHECK="true", NO_PROXY="*", no_proxy="*")
    os.environ.update(environment, AIRFLOW__LOGGING__LOGGING_LEVEL="ERROR", AIRFLOW__CORE__LOAD_EXAMPLES="False")
    sys.dont_write_bytecode = False
    sys.addaudithook(refuse_other_hosts)
    # Standard output is for the table.
    os.dup2(2, 1)


def _start(folder, latency, job_seconds):
    from airflow_iceberg_provider.sandbox import Sandbox

    global _sandbox
    _sandbox = Sandbox(folder, PROJECT)
    _sandbox.create_bucket("lake")
    _sandbox.create_bucket("raw")
    _sandbox.create_dataset("lake")
    _sandbox.create_connection(CONNECTION)
    _sandbox.latency, _sandbox.job_seconds = latency, job_seconds
    _sandbox.bigquery.statement_seconds = job_seconds
    _sandbox.quotas = True


def _with_sandbox(function, *arguments, **options):
    return function(_sandbox, *arguments, **options)


def _call(sandbox, method, *arguments, **options):
    return getattr(sandbox, method)(*arguments, **options)


def _take_traffic(sandbox):
    traffic = Traffic(len(sandbox.requests), sum(exchange.response_bytes for exchange in sandbox.requests))
    sandbox.requests.clear()
    return traffic
