"""What a DAG file pays for its imports, once the task SDK is loaded."""

import json
import os
import subprocess
import sys
import tempfile
from statistics import median

from benchmarks.report import compare, limit

_SDK = "from airflow.sdk import DAG, Asset, AssetWatcher, BaseOperator, BaseSensorOperator, task"
_SIDES = (
    """
from airflow_iceberg_provider.operators import (
    BigQueryIcebergCreateTableOperator, BigQueryIcebergLoadParquetOperator, BigQueryIcebergRefreshTableOperator
)
from airflow_iceberg_provider.sensors import BigQueryIcebergMetadataSensor
from airflow_iceberg_provider.triggers import BigQueryIcebergMetadataTrigger
""",
    """
from airflow.providers.google.cloud.operators.bigquery import BigQueryDeleteTableOperator, BigQueryInsertJobOperator
from airflow.providers.google.cloud.sensors.gcs import GCSObjectsWithPrefixExistenceSensor
from airflow.providers.google.cloud.transfers.gcs_to_bigquery import GCSToBigQueryOperator
""",
)
# The collection first keeps either side from paying for a pass over the SDK's own objects.
_PROGRAM = """
import gc, time, psutil
{sdk}
gc.collect()
process = psutil.Process()
memory, began = process.memory_info().rss, time.process_time()
{imports}
print([1000 * (time.process_time() - began), (process.memory_info().rss - memory) / 2**20])
"""


def measure(quick):
    (our_time, our_memory), (stock_time, stock_memory) = (_cost(side, 1 if quick else 5) for side in _SIDES)
    return [
        compare("Import in a DAG file: CPU", our_time, stock_time, "ms", 50),
        limit("Import in a DAG file: memory", our_memory, stock_memory, "MB", 5),
    ]


def _cost(imports, repeats):
    program = _PROGRAM.format(sdk=_SDK, imports=imports)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "PYTHONDONT"))}
    with tempfile.TemporaryDirectory(prefix="airflow-iceberg-") as home:
        variables = inherited | {"AIRFLOW_HOME": home, "NO_GCE_CHECK": "true"}
        # The first run writes Airflow's settings and any missing bytecode.
        runs = [subprocess.check_output([sys.executable, "-c", program], env=variables) for _ in range(1 + repeats)]
    return map(median, zip(*(json.loads(run.splitlines()[-1]) for run in runs[1:]), strict=True))
