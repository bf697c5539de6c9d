"""Wait for a commit, pick its file and replace the table. The short DDL job does not defer, which is faster."""

from airflow.providers.google.cloud.hooks.gcs import GCSHook
from airflow.providers.google.cloud.operators.bigquery import BigQueryInsertJobOperator
from airflow.providers.google.cloud.sensors.gcs import GCSObjectsWithPrefixExistenceSensor, GCSObjectUpdateSensor
from airflow.sdk import DAG, BaseHook, task

from benchmarks.settings import LOCATION, POLL_INTERVAL
from benchmarks.stock import newest_file
from benchmarks.tables import external_table_ddl

WAIT = {"task_id": "wait", "bucket": "lake", "deferrable": True, "poke_interval": POLL_INTERVAL}
METADATA = "{{ dag_run.conf.folder.removeprefix('gs://lake/') }}/metadata/"


def wait_for_hint():
    return GCSObjectUpdateSensor(
        object=f"{METADATA}version-hint.text", ts_func=lambda c: c["dag_run"].start_date, **WAIT
    )


def wait_for_version():
    # The stock provider cannot watch a catalog. The run is told the next version's number, at no cost.
    return GCSObjectsWithPrefixExistenceSensor(prefix=METADATA + "{{ dag_run.conf.next_version }}-", **WAIT)


@task(task_id="pick")
def read_hint(dag_run):
    folder = dag_run.conf["folder"]
    version = GCSHook().download("lake", f"{folder.removeprefix('gs://lake/')}/metadata/version-hint.text")
    return f"{folder}/metadata/v{int(version)}.metadata.json"


@task(task_id="pick")
def ask_catalog(dag_run):
    from pyiceberg.catalog import load_catalog

    catalog = load_catalog("catalog", **BaseHook.get_connection("catalog").extra_dejson)
    return catalog.load_table(dag_run.conf["name"]).metadata_location


@task(task_id="pick")
def list_folder(dag_run):
    return newest_file(GCSHook(), dag_run.conf["folder"])


STEPS = {
    "export": (wait_for_hint, read_hint),
    "catalog": (wait_for_version, ask_catalog),
    "folder": (wait_for_version, list_folder),
}
DDL = external_table_ddl("{{ dag_run.conf.table }}", "{{ ti.xcom_pull('pick') }}")

for kind, (wait, pick) in STEPS.items():
    with DAG(f"follow_stock_{kind}"):
        replace = BigQueryInsertJobOperator(
            task_id="replace", configuration={"query": {"query": DDL, "useLegacySql": False}}, location=LOCATION
        )
        wait() >> pick() >> replace
