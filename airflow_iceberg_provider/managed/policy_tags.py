"""Policy tags on a managed table's columns, which DDL cannot set."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from airflow_iceberg_provider.model.errors import PreconditionFailed
from airflow_iceberg_provider.model.schema import Schema, tags_by_path
from airflow_iceberg_provider.model.tables import Resource, Table

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.bigquery import BigQuery


def set_policy_tags(bigquery: BigQuery, table: Table, wanted: Schema, tries: int = 5) -> Table:
    """Give the table the tags of ``wanted``. No tag is taken away."""
    tags = tags_by_path(wanted)
    if tags.items() <= tags_by_path(table.schema).items():
        return table

    def tag(fields: list[Resource], prefix: str) -> None:
        for field in fields:
            path = prefix + field["name"].lower()
            if path in tags:
                field["policyTags"] = {"names": list(tags[path])}
            tag(field.get("fields", []), f"{path}.")

    schema = copy.deepcopy(table.resource["schema"])
    tag(schema["fields"], "")
    try:
        return bigquery.patch_table(table, {"schema": schema})
    except PreconditionFailed:
        if tries == 1:
            raise
    return set_policy_tags(bigquery, bigquery.get_table(table.id), wanted, tries - 1)
