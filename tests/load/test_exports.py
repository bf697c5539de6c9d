"""A feed's exports, when other tasks load the same table."""

import time

import pytest

from airflow_iceberg_provider.managed.export import export_written


@pytest.mark.usefixtures("each_reading")
def test_a_load_that_commits_during_another_tasks_export_is_exported(lake, sandbox, jobs):
    def load_and_export():
        runner = jobs()
        return export_written(runner, lake.load(runner=runner, only_new_files=True))

    def other_task():
        # The sandbox exports in an instant. BigQuery takes a while, and so writes its file after the other commit.
        export = max(uri for uri in sandbox.list("gs://lake/t/metadata/") if uri.endswith(".metadata.json"))
        lake.put([{"id": 2}], "b.parquet")
        lake.load(only_new_files=True)
        time.sleep(0.02)
        sandbox.put(export, sandbox.read(export))

    lake.create("id INT64")
    lake.put([{"id": 1}])
    sandbox.inject("jobs.insert", match="EXPORT TABLE", after=True, call=other_task)
    load_and_export()
    load_and_export()
    assert lake.rows() == [(1,), (2,)]
    assert sum("EXPORT TABLE" in str(job["configuration"]) for job in sandbox.jobs()) == 2
