"""Where an external table stands against its source."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from airflow_iceberg_provider.external.audits import Audit
from airflow_iceberg_provider.external.columns import columns_digest
from airflow_iceberg_provider.external.files import published_file
from airflow_iceberg_provider.external.finding import Finding
from airflow_iceberg_provider.external.plan import Plan, needs_history, plan_columns
from airflow_iceberg_provider.external.pointer import MetadataFile, Pointer
from airflow_iceberg_provider.external.policy_tags import exporting_table, inherit_tags
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.results import Result
from airflow_iceberg_provider.model.schema import Schema
from airflow_iceberg_provider.model.tables import Table

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud
    from airflow_iceberg_provider.external.sources import Source


@dataclass(frozen=True)
class Standing:
    # None where a URI stands in for the table.
    id: TableId | None
    table: Table | None
    pointer: Pointer | None
    finding: Finding
    # The columns with the managed table's policy tags, if the file is current but lacks some of those.
    retagged: Schema | None = None

    @property
    def behind(self) -> bool:
        """Whether a refresh would change the table."""
        return self.finding.ahead is not None or self.retagged is not None

    def plan(self, cloud: Cloud, file: MetadataFile, managed: Table | None = None) -> Plan:
        pointer = self.pointer
        published = published_file(cloud, pointer) if pointer and needs_history(file, pointer) else None
        return plan_columns(self.table, file, published, managed)

    def result(self) -> Result:
        """The file that the table should be on."""
        file, pointer = self.finding.ahead, self.pointer
        current = file or pointer
        return Result(
            table=str(self.id) if self.id else None,
            metadata_uri=current.uri if current else None,
            previous_metadata_uri=pointer.uri if pointer else None,
            snapshot_id=current.snapshot_id if current else None,
            changed=self.behind,
            confirmed=current.confirmed if current else None,
        )


def read_standing(source: Source, table_id: TableId, now: float | None = None, audit: Audit = Audit.NONE) -> Standing:
    # The table first: its etag then vouches that no other refresh has seen a later source.
    table = source.cloud.bigquery.find_table(table_id)
    pointer = Pointer.of(table) if table else None
    finding = source.look(pointer, now, audit is Audit.ALL)
    if table and pointer and not finding.ahead and pointer.columns not in (None, columns_digest(table.schema)):
        # A refresh was interrupted after BigQuery had failed to detect the columns.
        again = source.look(None, now).ahead
        if again and again.uri == pointer.uri:
            finding = replace(finding, ahead=again)
    retagged = None
    if table and pointer and not (finding.ahead or finding.empty):
        managed = finding.managed or (None if audit is Audit.NONE else exporting_table(source.cloud, pointer.uri))
        if managed and (columns := inherit_tags(table.schema, managed, pointer.uri)) != table.schema:
            retagged = columns
    return Standing(table_id, table, pointer, finding, retagged)
