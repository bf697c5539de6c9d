"""Airflow with its UI, on loopback and SQLite. ``airflow standalone`` would listen on every interface."""

from __future__ import annotations

import os
import secrets
import sysconfig
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import requests

from airflow_iceberg_provider.cli.isolation import LOOPBACK, free_port
from airflow_iceberg_provider.cli.processes import AirflowProcesses
from airflow_iceberg_provider.model.errors import IcebergError

# Not from compat, because this process has no need to import Airflow.
AIRFLOW_3 = not version("apache-airflow").startswith("2.")

_START_SECONDS = 300


def hostname() -> str:
    return LOOPBACK


def start(processes: AirflowProcesses, home: Path, dags: Path, port: int) -> str:
    """Gives the UI's address once it answers and the scheduler and triggerer are up."""
    url = f"http://{LOOPBACK}:{port}"
    for name, value in _settings(dags, url).items():
        os.environ[f"AIRFLOW__{name.upper().replace('.', '__')}"] = str(value)
    if not AIRFLOW_3:
        # Its executor runs `airflow` from the PATH, which may lack this environment or lead to another.
        os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        (home / "webserver_config.py").write_text('AUTH_ROLE_PUBLIC = "Admin"\n')
    processes.run("db", "migrate")
    if AIRFLOW_3:
        processes.start("api-server", "--host", LOOPBACK, "--port", str(port), "--workers", "1")
        processes.start("dag-processor")
    else:
        processes.start("webserver", "--hostname", LOOPBACK, "--port", str(port), "--workers", "1")
    # A log server cannot be told to listen on loopback alone. The UI reads the log files instead.
    processes.start("scheduler", "--skip-serve-logs")
    processes.start("triggerer", "--skip-serve-logs")
    deadline = time.monotonic() + _START_SECONDS
    while not _healthy(url):
        processes.require_running()
        if time.monotonic() > deadline:
            raise IcebergError(f"Airflow was not up at {url} after {_START_SECONDS} s. Is the machine overloaded?")
        time.sleep(0.5)
    return url


def _settings(dags: Path, url: str) -> dict[str, object]:
    common = {
        "core.dags_folder": dags,
        "core.hostname_callable": f"{__name__}.hostname",
        "core.parallelism": 4,
        # The UI asks these ports for a running task's log, and the usual ones may be another Airflow's.
        "logging.trigger_log_server_port": free_port(),
        "logging.worker_log_server_port": free_port(),
        # A waiting sensor would take one of a few workers, and on Airflow 2 with SQLite the only one.
        "operators.default_deferrable": True,
    }
    if AIRFLOW_3:
        return common | {
            "api.base_url": url,
            "api_auth.jwt_secret": secrets.token_hex(32),
            "core.simple_auth_manager_all_admins": True,
            "dag_processor.refresh_interval": 10,
        }
    return common | {"scheduler.dag_dir_list_interval": 10, "webserver.base_url": url}


def _healthy(url: str) -> bool:
    with suppress(requests.RequestException):
        health = requests.get(url + ("/api/v2/monitor/health" if AIRFLOW_3 else "/health"), timeout=10).json()
        return all(health.get(part, {}).get("status") == "healthy" for part in ("scheduler", "triggerer"))
    return False
