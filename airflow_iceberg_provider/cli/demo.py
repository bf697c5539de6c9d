"""``airflow-iceberg demo``."""

from __future__ import annotations

import atexit
import gc
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import IO

from airflow_iceberg_provider.cli.isolation import local_lake, scratch_folder
from airflow_iceberg_provider.cli.narrator import Narrator
from airflow_iceberg_provider.cli.output import Output
from airflow_iceberg_provider.cli.signals import exit_on_signals


def run_demo(log: Path | None, as_json: bool) -> list[str]:
    """Gives what went wrong."""
    began = time.monotonic()
    scratch = scratch_folder()
    exit_on_signals(scratch.cleanup)
    # The process is short-lived, and walking Airflow's many objects would take a large share of its time.
    gc.disable()
    atexit.register(gc.freeze)
    with scratch, local_lake(scratch.name) as (sandbox, _), _open_log(log) as log_file, _diverted(log_file) as terminal:
        from airflow_iceberg_provider.cli import stories

        output = Output(as_json, terminal)
        output.line(f"Airflow {version('apache-airflow')} on a local stand-in for BigQuery and Cloud Storage.")
        output.line(f"Airflow's log: {log_file.name}", style="dim")
        narrator = Narrator(sandbox, output)
        from airflow_iceberg_provider.testing.dags import DagRunFailed

        try:
            stories.bigquery_writes(narrator)
            stories.engine_writes(narrator)
        except DagRunFailed as failure:
            narrator.problems.append(str(failure))
        if not narrator.problems:
            output.line()
            seconds = time.monotonic() - began
            output.line(f"All {len(narrator.stages)} stages held the right rows ({seconds:.0f} s).", style="bold green")
        output.document({"stages": narrator.stages, "problems": narrator.problems, "log": log_file.name})
        return narrator.problems and [*narrator.problems, f"Airflow's log is {log_file.name}"]


def _open_log(path: Path | None) -> IO[str]:
    if path:
        return path.open("w")
    return tempfile.NamedTemporaryFile("w", prefix="airflow-iceberg-demo-", suffix=".log", delete=False)


@contextmanager
def _diverted(log: IO[str]) -> Iterator[IO[str]]:
    """Send all that this process prints to ``log``, and give the real standard output.

    By descriptor, because Airflow's loggers open streams of their own.
    """
    out, err = os.dup(1), os.dup(2)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    with open(out, "w", encoding=sys.stdout.encoding, errors="replace") as terminal:
        try:
            yield terminal
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os.dup2(out, 1)
            os.dup2(err, 2)
            os.close(err)
