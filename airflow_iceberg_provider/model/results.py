"""What a task returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from airflow_iceberg_provider.model.jobs import Job
from airflow_iceberg_provider.model.schema import Schema


@dataclass(frozen=True)
class Result:
    """The outcome for one table. A key that does not apply is ``None``."""

    table: str | None = None
    job_id: str | None = None
    rows_inserted: int | None = None
    rows_updated: int | None = None
    rows_deleted: int | None = None
    metadata_uri: str | None = None
    previous_metadata_uri: str | None = None
    # A string, because JSON readers round 64-bit integers.
    snapshot_id: str | None = None
    changed: bool = False
    confirmed: bool | None = None
    schema_changes: tuple[str, ...] = ()

    # The rest serves links and lineage, and stays out of XCom.
    job: Job | None = field(default=None, compare=False)
    schema: Schema = field(default=(), compare=False)
    # Tables as project.dataset.table, and files or folders as URIs.
    inputs: tuple[str, ...] = field(default=(), compare=False)
    # Further tables that the same task changed.
    others: tuple[Result, ...] = field(default=(), compare=False)

    @property
    def results(self) -> tuple[Result, ...]:
        """One for each table."""
        return (self, *self.others)

    def to_json(self) -> dict[str, Any]:
        values = {key: value for key, value in vars(self).items() if key not in ("job", "schema", "inputs", "others")}
        return values | {"schema_changes": list(self.schema_changes)}
