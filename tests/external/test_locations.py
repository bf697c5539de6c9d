import pytest

from airflow_iceberg_provider.model.errors import Refused


@pytest.mark.parametrize("connection", ["eu.lake", "DEFAULT", None])
def test_a_bucket_that_is_not_colocated_is_refused_before_the_table_is_made(sandbox, writer, refresh, connection):
    sandbox.create_dataset("abroad", "EU")
    writer().commit()
    with pytest.raises(Refused, match=r"lake is in US, but the dataset local\.abroad is in EU"):
        refresh(external_table="abroad.events", biglake_connection_id=connection)


def test_an_account_that_may_not_read_the_buckets_settings_creates_the_table(sandbox, writer, refresh):
    sandbox.inject("buckets.get", 403)
    writer().commit()
    assert refresh()["changed"]


@pytest.mark.parametrize("mark", [",", "*"])
def test_a_metadata_file_whose_name_bigquery_would_misread_is_refused(writer, refresh, mark):
    writer(folder=f"gs://lake/a{mark}b").commit()
    with pytest.raises(Refused, match=f"because of the '[{mark}]'"):
        refresh(f"gs://lake/a{mark}b")
