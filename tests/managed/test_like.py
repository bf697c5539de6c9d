"""Creating a table like another, with parameters, and with partitions that expire."""

from datetime import date

import pytest

from airflow_iceberg_provider.managed.table_spec import TableSpec
from airflow_iceberg_provider.model.errors import InvalidArgument, NotFound, Refused
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.schema import tags_by_path
from airflow_iceberg_provider.model.tables import Partitioning, Table
from airflow_iceberg_provider.operators import BigQueryIcebergCreateTableOperator as Create
from tests.support.loads import run_load

TAG = "projects/local/locations/us/taxonomies/1/policyTags/2"
ID, DAY = {"name": "id", "type": "INTEGER", "mode": "REQUIRED", "description": "Key"}, {"name": "day", "type": "DATE"}
NAME, EMAIL = {"name": "name", "type": "STRING"}, {"name": "email", "type": "STRING", "policyTags": {"names": [TAG]}}
SOURCE = {
    "schema": {"fields": [ID, DAY, NAME, EMAIL]},
    "timePartitioning": {"field": "day", "type": "MONTH", "expirationMs": str(36_500 * 86_400_000)},
    "clustering": {"fields": ["id"]},
    "description": "People",
    "labels": {"team": "crm", "tier": "gold"},
}
PLACE = {"table": "lake.orders", "storage_uri": "gs://lake/orders", "biglake_connection_id": "us.lake"}


@pytest.fixture
def source(cloud):
    return cloud.bigquery.insert_table(TableId("local", "lake", "source"), SOURCE)


@pytest.fixture
def like(create):
    return lambda **given: create(**{"like": "lake.source", "schema_fields": None} | given)


def test_like_copies_the_columns_and_settings_and_then_verifies(source, like, table):
    assert [like().changed, like().changed] == [True, False]
    assert table().schema == source.schema
    for setting in SOURCE.keys() - {"schema"}:
        assert table().resource[setting] == SOURCE[setting]


def test_other_arguments_override_like_but_a_column_keeps_its_tag(source, like, table):
    fields = [{"name": "ID", "type": "STRING"}, DAY, {"name": "email", "type": "STRING"}]
    like(schema_fields=fields, partition_by="day", cluster_fields=[], description="New", labels={"tier": "tin"})
    made = table()
    assert [column.definition for column in made.schema][:1] == ["`ID` STRING OPTIONS(description='Key')"]
    assert (len(made.schema), tags_by_path(made.schema), made.cluster_fields) == (3, {"email": (TAG,)}, ())
    assert made.resource["timePartitioning"] == {"field": "day", "type": "DAY"}
    assert (made.resource["description"], made.labels) == ("New", {"team": "crm", "tier": "tin"})


def test_a_query_fills_the_columns_of_like_by_name(sandbox, source, like):
    like(sql="SELECT 'e' AS email, 'n' AS Name, @day AS day, 1 AS id; -- end", query_params={"day": date(2026, 3, 1)})
    assert sandbox.query("SELECT * FROM lake.orders") == [{"id": 1, "day": date(2026, 3, 1), "name": "n", "email": "e"}]


def test_a_recursive_query_fills_the_columns_of_like_only_in_their_order(sandbox, source, like, table):
    sql = "WITH RECURSIVE n AS (SELECT 1 AS id UNION ALL SELECT id + 1 FROM n WHERE id < 3) SELECT {} FROM n"
    rest = "DATE '2026-03-01' AS day, 'n' AS name, 'e' AS email"
    with pytest.raises(Refused, match="in the order of like: `id`, `day`, `name`, `email`"):
        like(sql=sql.format(f"{rest}, id"))
    assert table() is None
    assert like(sql=sql.format(f"id, {rest}")).rows_inserted == 3


def test_a_query_with_other_columns_than_like_makes_no_table(source, like, table):
    with pytest.raises(Refused, match="lacks 'name', and has the extra column 'nick'"):
        like(sql="SELECT id, day, name AS nick, email FROM lake.source")
    assert table() is None


@pytest.mark.parametrize(
    ("resource", "words"),
    [
        ({"schema": {"fields": [{"name": "body", "type": "JSON"}]}}, "like local.lake.source.*'body' is JSON"),
        ({"schema": {"fields": [{**NAME, "collation": "und:ci"}]}}, "'name'.*collation"),
        ({"schema": {"fields": [{**NAME, "defaultValueExpression": "'x'"}]}}, "'name'.*default"),
        ({"schema": {"fields": [{**NAME, "dataPolicies": [{"name": "mask"}]}]}}, "'name'.*data policy"),
        ({"rangePartitioning": {"field": "id"}}, "integer ranges of 'id'"),
        ({"timePartitioning": {"type": "DAY"}}, "ingestion time"),
    ],
)
def test_what_an_iceberg_table_cannot_have_is_refused_by_name(resource, words):
    spec = TableSpec.parse("local", like="lake.source", connection="us.lake", **PLACE)
    with pytest.raises((InvalidArgument, Refused), match=words):
        spec.completed_by(Table({"tableReference": spec.like.reference, "schema": SOURCE["schema"], **resource}))


def test_a_missing_like_is_named(like):
    with pytest.raises(NotFound, match=r"lake\.source does not exist"):
        like()


def test_a_load_makes_its_table_like_another(source, jobs, table):
    settings = {key: PLACE[key] for key in ("storage_uri", "biglake_connection_id")}
    settings |= {"like": "lake.source", "partition_expiration_days": 40_000}
    result = run_load(jobs(), TableId("local", "lake", "orders"), sql="SELECT 1 AS id", create_table=settings)
    assert (result.rows_inserted, table().schema, str(Partitioning.of(table()))) == (1, source.schema, "month(day)")
    assert table().resource["timePartitioning"]["expirationMs"] == str(40_000 * 86_400_000)


def test_partition_expiration_is_set_verified_and_evolved(create, table):
    def make(days, if_exists=None):
        return create("orders", if_exists, schema_fields=[DAY], partition_by="day", partition_expiration_days=days)

    assert [make(0.7).changed, make("0.7").changed, make(None).changed] == [True, False, False]
    with pytest.raises(Refused, match=r"expire after 0\.7 days, not after 30"):
        make(30)
    assert [make(30, "evolve").changed, make(30, "evolve").changed] == [True, False]
    assert table().resource["timePartitioning"] == {"field": "day", "type": "DAY", "expirationMs": "2592000000"}


@pytest.mark.parametrize(("days", "words"), [(0, "above 0"), ("inf", "finite"), (7, "needs partition_by")])
def test_an_expiration_that_cannot_apply_is_refused(create, days, words):
    with pytest.raises(InvalidArgument, match=words):
        create(partition_expiration_days=days)


def test_the_operator_renders_parameters_and_like(sandbox, source, run_task, deferrable):
    sql = "SELECT 1 AS id, DATE '2026-03-01' AS day, @name AS name, 'e' AS email"
    arguments = {"like": "lake.{{ 'source' }}", "query_params": {"name": "{{ 'It' }}'s"}, "deferrable": deferrable}
    run_task(Create, sql=sql, partition_expiration_days="{{ 40000 }}", **PLACE, **arguments)
    assert sandbox.query("SELECT name FROM lake.orders") == [{"name": "It's"}]


def test_parameters_without_a_query_fail_when_the_dag_is_parsed():
    with pytest.raises(InvalidArgument, match="query_params would be ignored"):
        Create(task_id="task", like="lake.source", query_params={"a": 1}, **PLACE)
