"""How long checking 2,000 Parquet files takes at 50 ms a request, and how much memory it needs above the imports.

Run `python benchmarks/footers.py`. The sandbox has a process of its own, so its work and memory are not counted.
"""

import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

FILES, COLUMNS, ROWS, LATENCY = 2_000, 30, 1_000, 0.05


def serve(pipe):
    import pyarrow as pa

    from airflow_iceberg_provider.sandbox import Sandbox

    numbers = random.Random(0)
    kinds = (pa.int64(), pa.string(), pa.timestamp("us", "UTC"))
    values = pa.array([numbers.getrandbits(48) for _ in range(ROWS)])
    rows = pa.table({f"column_{n}": values.cast(kinds[n % len(kinds)]) for n in range(COLUMNS)})
    with tempfile.TemporaryDirectory() as folder, Sandbox(folder) as sandbox:
        sandbox.create_bucket("raw")
        first = sandbox.path(sandbox.put_parquet("gs://raw/files/0.parquet", rows))
        for number in range(1, FILES):
            os.link(first, first.with_name(f"{number}.parquet"))
        sandbox.latency = LATENCY
        pipe.send(sandbox.environment)
        pipe.recv()
        downloaded = sum(request.response_bytes for request in sandbox.requests if not request.reply)
        share = downloaded / (FILES * first.stat().st_size)
        pipe.send({"requests": len(sandbox.requests), "share_of_bytes_read": round(share, 2)})


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def check(environment):
    """All that a load does before it submits its job."""
    os.environ.update(environment)
    from google.auth.credentials import AnonymousCredentials

    from airflow_iceberg_provider.cloud.session import Cloud
    from airflow_iceberg_provider.managed.load import LoadRequest, footers, inference, plans, sources
    from airflow_iceberg_provider.model.ids import TableId

    cloud = Cloud(AnonymousCredentials(), "local")
    cloud.storage  # noqa: B018 (imports the client)
    imported, began, cpu = peak_megabytes(), time.monotonic(), time.process_time()
    request = LoadRequest.parse("gs://raw/files/")
    read = footers.read_footers(cloud, sources.list_files(cloud, request.sources)[0])
    schema = inference.infer_schema(inference.file_columns(read).values())
    work = plans.remote_work(TableId("local", "lake", "t"), schema, read, request)
    return {
        "files": len(work.configuration["load"]["sourceUris"]),
        "seconds": round(time.monotonic() - began, 1),
        "cpu_seconds": round(time.process_time() - cpu, 1),
        "megabytes_above_imports": round(peak_megabytes() - imported),
    }


def measure() -> dict:
    # New processes, because a process's peak memory never falls.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(theirs,))
    server.start()
    theirs.close()
    environment = ours.recv()
    try:
        with ProcessPoolExecutor(1, context) as pool:
            figures = pool.submit(check, environment).result()
    finally:
        ours.send("stop")
        served = ours.recv()
        server.join()
    return figures | served


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
