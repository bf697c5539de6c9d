"""``airflow-iceberg sandbox``."""

from __future__ import annotations

import shlex
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_iceberg_provider.cli import local_airflow
from airflow_iceberg_provider.cli.isolation import free_port, local_lake, scratch_folder
from airflow_iceberg_provider.cli.processes import AirflowProcesses
from airflow_iceberg_provider.cli.signals import interrupt_on_signals

if TYPE_CHECKING:
    from airflow_iceberg_provider.cli.output import Output


def serve(output: Output, folder: Path | None, port: int, ui_port: int | None, dags: Path | None) -> None:
    """Run until a signal comes. With a ``ui_port``, also run Airflow on ``dags`` or else on the examples."""
    interrupt_on_signals()
    ui_port = ui_port if ui_port is None else free_port(ui_port)
    with (
        suppress(KeyboardInterrupt),
        scratch_folder() as scratch,
        local_lake(scratch, folder, port) as (sandbox, home),
        closing(AirflowProcesses(home)) as processes,
    ):
        environment = sandbox.environment | {"GOOGLE_CLOUD_PROJECT": sandbox.project}
        # Comments and exports only, so that a shell can source the whole output.
        output.line(f"# Project {sandbox.project} has dataset lake, bucket lake and connection us.lake.", style="bold")
        output.line(
            f"# {'Kept' if folder else 'Until it stops, its state is'} in {str(sandbox.folder)!r}.", style="dim"
        )
        for name, value in environment.items():
            output.line(f"export {name}={shlex.quote(value)}")
        url = examples = None
        if ui_port:
            output.line(f"# Starting Airflow, with its home and logs in {str(home)!r} ...", style="dim")
            if not dags:
                from airflow_iceberg_provider.cli.examples import Examples

                examples = Examples(sandbox)
                dags = examples.install(home / "dags")
            url = local_airflow.start(processes, home, dags.resolve(), ui_port)
            output.line(f"# Airflow is at {url}, with no login.", style="bold green")
        output.line("# Press Ctrl-C to stop.")
        output.document({"environment": environment, "folder": sandbox.folder, "airflow_url": url})
        while True:
            processes.require_running()
            try:
                if examples:
                    examples.feed()
            except Exception as error:
                # The user may well have dropped what it writes to.
                output.line(f"# The examples' writer has stopped: {error!r}", style="yellow")
                examples = None
            time.sleep(0.5)
