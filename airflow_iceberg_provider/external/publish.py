"""The writes of a refresh. Each raises ``AlreadyExists`` or ``PreconditionFailed`` if another writer came first."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING

from airflow_iceberg_provider.external.columns import columns_digest
from airflow_iceberg_provider.external.plan import Plan
from airflow_iceberg_provider.model.errors import AlreadyExists, IcebergError, InvalidArgument, JobFailed, Refused
from airflow_iceberg_provider.model.ids import ConnectionId, TableId
from airflow_iceberg_provider.model.jobs import JobRef
from airflow_iceberg_provider.model.labels import MAX_LABELS
from airflow_iceberg_provider.model.schema import Schema, by_key, tags_by_path, walk
from airflow_iceberg_provider.model.sql import quote_string
from airflow_iceberg_provider.model.tables import Resource, Table

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud

Labels = Mapping[str, str | None]


def create(
    cloud: Cloud, table_id: TableId, uri: str, plan: Plan, labels: Labels, settings: Resource, connection_id: str | None
) -> Table:
    configuration: Resource = {"sourceFormat": "ICEBERG", "sourceUris": [uri]}
    if connection_id:
        if (connection := ConnectionId.parse(connection_id, table_id.project)) is None:
            table = _create_with_default_connection(cloud, table_id, uri, plan)
            return patch(cloud, table, uri, plan, labels, settings)
        configuration["connectionId"] = str(connection)
    elif not uri.startswith("gs://"):
        raise InvalidArgument(f"{table_id} would read {uri} through BigQuery Omni. Set biglake_connection_id.")
    _require_connection_for_tags(table_id, configuration, plan)
    resource = {
        "externalDataConfiguration": configuration,
        "labels": {key: value for key, value in labels.items() if value},
    }
    return cloud.bigquery.insert_table(table_id, resource | settings | _schema(plan))


def patch(cloud: Cloud, table: Table, uri: str, plan: Plan, labels: Labels, settings: Resource) -> Table:
    # Whether a patch merges this object or replaces it, the connection stays. A schema is refused in it.
    configuration = {k: v for k, v in table.resource["externalDataConfiguration"].items() if k != "schema"}
    _require_connection_for_tags(table.id, configuration, plan)
    masked = [path for path, column in walk(table.schema) if any("polic" in name for name in column.other_settings)]
    if masked and (plan.send or plan.detect):
        raise Refused(
            f"Column {masked[0]} of {table.id} has a data policy of its own, which a new schema would take away. "
            f"Give the table the schema of {uri} by hand, or attach the policy through a policy tag."
        )
    count = len(table.labels.keys() | {key for key, value in labels.items() if value})
    if count > MAX_LABELS:
        raise Refused(f"A refresh would give {table.id} {count} labels, and BigQuery allows {MAX_LABELS}. Remove some.")
    changes = {
        "externalDataConfiguration": configuration | {"sourceUris": [uri]},
        "labels": {key: value for key, value in labels.items() if value or key in table.labels},
    }
    changes |= settings | _schema(plan, table.schema)
    return cloud.bigquery.patch_table(table, changes, autodetect_schema=plan.detect)


def verify(cloud: Cloud, written: Table, plan: Plan) -> Table:
    """Read the table back, and send the columns if BigQuery did not detect them."""
    if plan.columns is None or not (plan.send or plan.detect):
        return written
    table = cloud.bigquery.get_table(written.id)
    if table.labels != written.labels or _has_columns(table, plan.columns):
        # Other labels mean a later refresh, which checks its own work.
        return table
    table = cloud.bigquery.patch_table(table, _schema(Plan(plan.columns, send=True), table.schema))
    if not _has_columns(table, plan.columns):
        found = ", ".join(f"{column.name} {column.type_sql}" for column in table.schema)
        raise IcebergError(f"BigQuery did not take the new schema of {table.id}, which still has {found}. Check it.")
    return table


def _has_columns(table: Table, columns: Schema) -> bool:
    wanted = dict(walk(columns))
    return (
        columns_digest(table.schema) == columns_digest(columns)
        and tags_by_path(columns).items() <= tags_by_path(table.schema).items()
    ) and all(
        not (found.parameters and wanted[path].parameters) or found.parameters == wanted[path].parameters
        for path, found in walk(table.schema)
    )


def _schema(plan: Plan, before: Schema = ()) -> Resource:
    def fields(columns: Schema, existing: Schema) -> list[Resource]:
        known = by_key(existing)
        resources = []
        for column in columns:
            resource, old = column.to_resource(), known.get(column.key, column)
            # BigQuery keeps a tag or a description that a patch leaves out, even once the name is another column's.
            if old.policy_tags:
                resource.setdefault("policyTags", {"names": []})
            if old.description:
                resource.setdefault("description", "")
            resources.append(resource | ({"fields": fields(column.fields, old.fields)} if column.fields else {}))
        return resources

    return {"schema": {"fields": fields(plan.columns or (), before)}} if plan.send else {}


def _require_connection_for_tags(table_id: TableId, configuration: Resource, plan: Plan) -> None:
    if not configuration.get("connectionId") and (tags := tags_by_path(plan.columns or ())):
        raise Refused(
            f"Column {min(tags)} has a policy tag, which {table_id} can enforce only as a BigLake table. "
            "Have the table created with a named biglake_connection_id."
        )


def _create_with_default_connection(cloud: Cloud, table_id: TableId, uri: str, plan: Plan) -> Table:
    """Only DDL can ask for the default connection, and DDL can set no policy tag."""
    _require_connection_for_tags(table_id, {}, plan)
    ref = JobRef(cloud.project, cloud.bigquery.dataset_location(table_id.dataset_id), f"iceberg_{uuid.uuid4().hex}")
    options = f"format='ICEBERG', uris=[{quote_string(uri)}]"
    sql = f"CREATE EXTERNAL TABLE IF NOT EXISTS {table_id.sql} WITH CONNECTION DEFAULT OPTIONS({options})"
    job = cloud.bigquery.insert_job(ref, {"query": {"query": sql, "useLegacySql": False}})
    while not job.done:
        time.sleep(0.25)
        job = cloud.bigquery.find_job(ref) or job
    if job.failed:
        raise JobFailed(f"Could not create {table_id}: {job.error_message} (job {ref})")
    table = cloud.bigquery.get_table(table_id)
    if job.ddl_operation == "SKIP" or table.resource["externalDataConfiguration"]["sourceUris"] != [uri]:
        raise AlreadyExists(f"Another refresh has created {table_id}.")
    return table
