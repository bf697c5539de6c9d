"""An external table over a managed table's exports must not be a way around that table's policy tags."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from airflow_iceberg_provider.model.errors import AccessDenied, IcebergError
from airflow_iceberg_provider.model.filenames import STUB, is_export
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.metadata import DamagedMetadata, parse_document
from airflow_iceberg_provider.model.schema import Schema, tags_by_path, walk
from airflow_iceberg_provider.model.tables import MANAGED, Table
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud


def exporting_table(cloud: Cloud, uri: str) -> Table | None:
    """The managed table that exported the file, which the stub beside it names."""
    if not (uri.startswith("gs://") and is_export(uri)):
        return None
    stub = GcsUri.parse(uri, "A metadata file's URI").parent / STUB
    if (content := cloud.storage.read(stub)) is None:
        return None
    try:
        owner = TableId.parse(parse_document(str(stub), content)["properties"]["bigquery-table-id"], None)
    except (KeyError, TypeError, IcebergError):
        raise DamagedMetadata(
            f"{stub} does not name the table that exported {uri}, so its policy tags are unknown. Restore the file."
        ) from None
    try:
        table = cloud.bigquery.find_table(owner)
    except AccessDenied as error:
        raise AccessDenied(
            f"{error} {uri} is an export of that table, whose policy tags the external table must take. "
            "Grant bigquery.tables.get on it.",
            error.reason,
        ) from None
    return table if table and table.kind == MANAGED else None


def inherit_tags(columns: Schema, managed: Table, uri: str) -> Schema:
    tags = tags_by_path(managed.schema)
    exported, current = ({path.lower() for path, _ in walk(schema)} for schema in (columns, managed.schema))
    certain = (exported & current) - _reused_paths(columns, managed.schema)
    if (missing := tags.keys() - certain) and (unknown := exported - certain - tags_by_path(columns).keys()):
        raise IcebergError(
            f"{managed.id} has a policy tag on {min(missing)}, which may be the column that its export {uri} still "
            f"calls {min(unknown)}. Export the table again."
        )

    def tagged(level: Schema, prefix: str) -> Schema:
        return tuple(
            replace(
                column,
                policy_tags=tags.get(prefix + column.key, column.policy_tags),
                fields=tagged(column.fields, f"{prefix}{column.key}."),
            )
            for column in level
        )

    return tagged(columns, "")


def _reused_paths(exported: Schema, current: Schema) -> set[str]:
    """Paths that may have been given to another column since the export.

    A rename keeps a column's place and a new column goes last, so only a name that is used again can move right.
    """
    places = {column.key: place for place, column in enumerate(current)}
    shifts = [(column, places.get(column.key, place) - place) for place, column in enumerate(exported)]
    if all(shift <= 0 for _, shift in shifts):
        return set()
    return {path.lower() for path, _ in walk(column for column, shift in shifts if shift)}
