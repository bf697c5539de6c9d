"""Runs DAGs for the demo, shows what happens, and checks the rows that it shows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from airflow_iceberg_provider.cli.output import Output, styled

if TYPE_CHECKING:
    from airflow_iceberg_provider.sandbox import Sandbox

Rows = Sequence[Mapping[str, Any]]


class Narrator:
    def __init__(self, sandbox: Sandbox, output: Output) -> None:
        self.sandbox = sandbox
        self.stages: list[dict[str, Any]] = []
        self.problems: list[str] = []
        self._output = output

    def story(self, title: str) -> None:
        self._output.line()
        self._output.line(title, style="bold underline")

    def step(self, name: str, detail: str) -> None:
        self._output.line(styled("ok ", "green"), styled(f"{name:14}", "bold"), detail)

    def show(self, title: str, rows: Rows, expected: Rows) -> None:
        rows = sorted(({name: _plain(value) for name, value in row.items()} for row in rows), key=repr)
        right = rows == sorted(expected, key=repr)
        self.stages.append({"title": title, "rows": rows, "right": right})
        self._output.line("   ", title, style="cyan")
        if rows:
            cells = ([styled("null", "dim") if value is None else value for value in row.values()] for row in rows)
            self._output.table(list(rows[0]), cells, indent=3)
        if not right:
            self.problems.append(f"{title}: expected {list(expected)}, found {rows}.")
            self._output.line("   These rows are wrong.", style="bold red")

    def show_table(self, table: str, remark: str, expected: Rows) -> None:
        self.show(f"{table} {remark}", self.sandbox.query(f"SELECT * FROM {table}"), expected)

    def run(self, dag: Any, after: Mapping[str, Callable[[], None]]) -> dict[str, Any]:
        """Run a DAG, call ``after[task_id]`` before the next task starts, and give each task's return value."""
        from airflow_iceberg_provider.testing.dags import run_dag

        pending = dict(after)

        def succeeded(context: Any) -> None:
            task_id = context["ti"].task_id
            self.step(task_id, _describe(context["ti"].xcom_pull(task_ids=task_id) or {}))
            if task_id in pending:
                pending[task_id]()
                del pending[task_id]

        for task in dag.tasks:
            task.on_success_callback = [succeeded]
        tasks = run_dag(dag)
        # Airflow only logs what a callback raises.
        self.problems += [f"The rows after task {task_id} could not be read." for task_id in pending]
        return {task_id: task.value for task_id, task in tasks.items()}


def _plain(value: object) -> object:
    return f"{value.astimezone(UTC):%Y-%m-%d %H:%M}" if isinstance(value, datetime) else value


def _describe(result: Mapping[str, Any]) -> str:
    counts = [f"{count} {verb}" for verb in ("inserted", "updated", "deleted") if (count := result.get(f"rows_{verb}"))]
    file = (result.get("metadata_uri") or "").rpartition("/")[2]
    details = ", ".join(filter(None, [*counts, file, *result.get("schema_changes", ())]))
    return ": ".join(filter(None, [(result.get("table") or "").partition(".")[2], details]))
