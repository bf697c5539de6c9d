from airflow_iceberg_provider.external.refresh import RefreshOptions
from airflow_iceberg_provider.external.sources import SourceOptions
from airflow_iceberg_provider.sensors import BigQueryIcebergMetadataSensor


def test_false_as_text_switches_an_option_off():
    off = dict.fromkeys(("deferrable", "refresh", "skip_if_unchanged"), "False")
    sensor = BigQueryIcebergMetadataSensor(task_id="sense", source="gs://lake/t", **off)
    assert [getattr(sensor, name) for name in off] == [False] * 3
    assert SourceOptions.parse(10, "fail", "false", None).allow_rollback is False
    assert RefreshOptions.parse(None, "FALSE", "follow").require_partition_filter is False
