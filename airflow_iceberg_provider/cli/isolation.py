"""Keeps a local run apart from the user's own Airflow and Google Cloud."""

from __future__ import annotations

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from airflow_iceberg_provider.model.errors import IcebergError

if TYPE_CHECKING:
    from airflow_iceberg_provider.sandbox import Sandbox

_EXTRA_MODULES = ("duckdb", "sqlglot", "starlette", "uvicorn")
_USERS_OWN = ("AIRFLOW_", "_AIRFLOW_", "GOOGLE_", "GCLOUD_", "GCP_", "CLOUDSDK_", "COMPOSER_", "PYICEBERG_", "OTEL_")
LOOPBACK = "127.0.0.1"


def scratch_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="airflow-iceberg-", ignore_cleanup_errors=True)


@contextmanager
def local_lake(scratch: str, folder: Path | None = None, port: int = 0) -> Iterator[tuple[Sandbox, Path]]:
    """A running sandbox and an Airflow home in ``scratch``, which this process's environment then points at.

    Enter it before importing Airflow, which reads its settings once.
    """
    if missing := [name for name in _EXTRA_MODULES if not find_spec(name)]:
        raise IcebergError(
            f"This command needs the sandbox, and {missing[0]} is not installed. "
            "Install the extra: pip install 'airflow-iceberg-provider[sandbox]'"
        )
    home = Path(scratch, "airflow")
    home.mkdir()
    _replace_environment(home)
    with _open(folder or Path(scratch, "sandbox"), port) as sandbox:
        os.environ.update(sandbox.environment)
        yield sandbox, home


def _replace_environment(home: Path) -> None:
    for name in [name for name in os.environ if name.startswith(_USERS_OWN)]:
        del os.environ[name]
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1,localhost"]))
    os.environ.update(
        AIRFLOW_HOME=str(home),
        AIRFLOW__CORE__LOAD_EXAMPLES="false",
        # With a key, Airflow 2.11 cannot store a trigger under the newest `cryptography`.
        AIRFLOW__CORE__FERNET_KEY="",
        # It would find the user's lineage server in a variable or a file of its own.
        AIRFLOW__OPENLINEAGE__DISABLED="true",
        CLOUDSDK_CONFIG=str(home / "gcloud"),
        NO_PROXY=direct,
        no_proxy=direct,
    )


@contextmanager
def _open(folder: Path, port: int) -> Iterator[Sandbox]:
    from airflow_iceberg_provider.sandbox import Sandbox
    from airflow_iceberg_provider.sandbox.api import ApiError

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "sandbox.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sandbox = Sandbox(folder, port=port and free_port(port))
        except BlockingIOError:
            raise IcebergError(f"Another sandbox is running in {folder}. Stop it, or use another folder.") from None
        except ValueError as error:
            raise IcebergError(str(error)) from None
        with sandbox:
            sandbox.recording = False
            for create in (sandbox.create_dataset, sandbox.create_bucket):
                # A folder that was kept has them already.
                with suppress(ApiError):
                    create("lake")
            sandbox.create_connection("us.lake")
            yield sandbox


def free_port(wanted: int = 0) -> int:
    """``wanted``, or any loopback port for 0."""
    try:
        with socket.create_server((LOOPBACK, wanted)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise IcebergError(f"Cannot listen on port {wanted}: {reason}. Choose another, or 0 for any.") from None
