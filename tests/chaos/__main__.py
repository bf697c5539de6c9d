"""Break a running Airflow of this interpreter's version. Exits with 0 only if every guarantee held."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from airflow_iceberg_provider.sandbox import Sandbox
from tests.chaos import checks, plan
from tests.chaos.credentials import Credentials
from tests.chaos.mutations import MUTATIONS
from tests.chaos.reads import Reads
from tests.chaos.stage import Stage
from tests.chaos.upsets import upset_writes
from tests.chaos.writes import Writes
from tests.support.cluster import AIRFLOW_3, AIRFLOW_VERSION, TASK_IMPORTS, Cluster
from tests.support.loopback import refuse_other_hosts

HERE = Path(__file__).parent
STOCK_IMPORTS = [
    f"airflow.providers.google.cloud.{name}" for name in ("operators.bigquery", "transfers.gcs_to_bigquery")
]
# Airflow notices a dead component or task in seconds instead of minutes.
SETTINGS = {
    "core.parallelism": 16,
    "openlineage.disabled": True,
    "scheduler.scheduler_idle_sleep_time": 0.5,
    "scheduler.scheduler_heartbeat_sec": 1,
    # A scheduler looks for orphans only as it starts. On a busy machine it would later take itself for dead.
    "scheduler.scheduler_health_check_threshold": 2,
    "scheduler.orphaned_tasks_check_interval": 3600,
    "scheduler.task_queued_timeout": 90,
    "scheduler.task_queued_timeout_check_interval": 10,
    "triggerer.job_heartbeat_sec": 1,
    "triggerer.triggerer_health_check_threshold": 5,
}
if AIRFLOW_3:
    SETTINGS |= {"scheduler.task_instance_heartbeat_timeout": 90, "workers.execution_api_timeout": 30}
else:
    # A continuous DAG whose run ended while it was paused gets its next one only at a parse.
    SETTINGS |= {"scheduler.min_file_process_interval": 15, "scheduler.zombie_detection_interval": 1}
    SETTINGS |= {"scheduler.scheduler_zombie_task_threshold": 90, "scheduler.schedule_after_task_execution": False}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="a small run, for CI")
    variant = parser.add_mutually_exclusive_group()
    variant.add_argument("--stock", action="store_true", help="put the stock operators through the write faults")
    variant.add_argument("--without", choices=MUTATIONS, help="take a safeguard out, to see the checks fail")
    return parser.parse_args()


def run(arguments, folder):
    """Gives what was delivered, the faults by kind, and each check's findings."""
    size = plan.SHORT if arguments.short else plan.FULL
    deadline = time.monotonic() + size.seconds
    with Sandbox(folder / "sandbox") as sandbox:
        sandbox.create_bucket("lake")
        sandbox.create_dataset("lake")
        sandbox.create_connection("us.lake")
        credentials = Credentials(sandbox)
        environment = sandbox.environment | credentials.environment
        environment |= {"CHAOS_STOCK": "1" * arguments.stock, "CHAOS_WITHOUT": arguments.without or ""}
        preload = [*TASK_IMPORTS, *STOCK_IMPORTS * arguments.stock]
        shutil.copytree(HERE / "config", folder / "airflow" / "config")
        with Cluster(HERE / "dags", environment, SETTINGS, preload, folder / "airflow") as cluster:
            stage = Stage(sandbox, cluster, arguments.seed, size, deadline)
            writes, reads = Writes(stage), None if arguments.stock else Reads(stage)
            parts = [writes.run, lambda: upset_writes(stage, writes), *([reads.run] if reads else [])]
            play(stage, parts, lambda: credentials.note_triggers(cluster))

            records = writes.records()
            findings = checks.judge_writes(records)
            delivered = {"writes": sum(not record.doomed for record in records), "faults": stage.faults.total()}
            wanted = {"writes": size.writes, "faults": size.faults}
            if reads:
                followed = reads.record()
                findings |= checks.judge_reads(followed)
                delivered |= {"commits": len(followed.files) - 1, "refreshes": len(followed.pointers)}
                wanted |= {"commits": size.commits} | dict.fromkeys(() if arguments.short else plan.FAULT_KINDS, 1)
            findings["credentials found"] = credentials.find(cluster)
            findings["sandbox errors"] = [repr(error) for error in sandbox.crashes]
            findings["shortfalls of the run"] = checks.shortfalls(delivered | stage.faults, wanted)
            return delivered | {"jobs": len(sandbox.jobs())}, stage.faults, findings


def play(stage, parts, meanwhile):
    with ThreadPoolExecutor(len(parts)) as threads:
        running = [threads.submit(part) for part in parts]
        try:
            while running:
                meanwhile()
                for part in [part for part in running if part.done()]:
                    running.remove(part)
                    part.result()
                time.sleep(0.5)
        finally:
            stage.deadline = 0


def report(delivered, faults, findings):
    print("\n" + ", ".join(f"{count} {name}" for name, count in delivered.items()))
    print(f"\n{'Fault':40} Count")
    for kind in plan.FAULT_KINDS:
        print(f"{kind:40} {faults[kind]:5}")
    print(f"\n{'Check':40} Count")
    for name, problems in findings.items():
        print(f"{name:40} {len(problems):5}  {'FAILED' if problems else 'ok'}")
    for name, problems in findings.items():
        for problem in problems[:5]:
            print(f"{name}: {problem}")


def main():
    arguments = parse_arguments()
    os.environ["NO_GCE_CHECK"] = "true"
    sys.addaudithook(refuse_other_hosts)
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="airflow-iceberg-chaos-"))
    print(f"Airflow {AIRFLOW_VERSION}, {' '.join(sys.argv[1:])}. Logs are in {folder}, and stay if a check fails.")
    delivered, faults, findings = run(arguments, folder)
    report(delivered, faults, findings)
    failed = any(findings.values())
    print(f"\nThe goal is {'NOT met' if failed else 'met'}, in {time.monotonic() - began:.0f} s.")
    if not failed:
        shutil.rmtree(folder)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
