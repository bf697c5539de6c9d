"""Create a table, upsert Parquet files and export, in deferrable tasks."""

import secrets
from statistics import median

from benchmarks import tables
from benchmarks.deployment import LostResumption
from benchmarks.report import compare, progress, require

FILES, ROWS = 4, 10_000


def measure(deployment, quick):
    sandbox = deployment.sandbox
    rows = [{"id": number, "status": f"status {number % 7}"} for number in range(ROWS)]
    for part in range(FILES):
        sandbox.put_parquet(f"gs://raw/orders/{part}.parquet", rows[part::FILES])
    seconds = {"ours": [], "usual": [], "tuned": []}
    for _ in range(1 if quick else 3):
        for side, times in seconds.items():
            times.append(_run(deployment, side, rows))
            progress(f"  {side}: {times[-1]:.2f} s")
    ours, usual, tuned = map(median, seconds.values())
    return [
        compare("* Create, upsert, export: against the usual five tasks", ours, usual, "s", 3),
        compare("* Create, upsert, export: against the tuned three", ours, tuned, "s", 2),
    ]


def _run(deployment, side, rows, tries=5):
    table = f"orders_{secrets.token_hex(4)}"
    try:
        seconds = deployment.time(f"pipeline_{side}", table=table)
    except LostResumption:
        if tries == 1:
            raise
        progress(f"  {side}: Airflow lost a resumed task, so the run does not count")
        return _run(deployment, side, rows, tries - 1)
    require(deployment.sandbox.run(tables.exported_rows, f"gs://lake/{table}"), rows, f"The export of {table}")
    return seconds
