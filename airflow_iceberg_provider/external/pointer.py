"""The external table as a cursor: the file that it points at, and the labels that describe that file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from airflow_iceberg_provider.model.filenames import Version
from airflow_iceberg_provider.model.jobs import digest
from airflow_iceberg_provider.model.metadata import Metadata
from airflow_iceberg_provider.model.tables import EXTERNAL, Table

# These are stored on users' tables, so their names and meanings never change.
FILE = "iceberg-file"
VERSION = "iceberg-version"
GENERATION = "iceberg-generation"
UUID = "iceberg-uuid"
SNAPSHOT = "iceberg-snapshot"
CONFIRMED = "iceberg-confirmed"
SCHEMA = "iceberg-schema"
COLUMNS = "iceberg-columns"
TASK = "iceberg-task"

_EMPTY_TABLE = "none"


@dataclass(frozen=True)
class MetadataFile:
    """A table's metadata file."""

    uri: str
    # Whether it is known to be committed.
    confirmed: bool
    # None for a file on another cloud that no catalog describes.
    metadata: Metadata | None = None
    generation: int | None = None
    # Seconds since the epoch, on Cloud Storage's clock.
    created: float | None = None

    @property
    def snapshot_id(self) -> str | None:
        return self.metadata.snapshot_id if self.metadata else None


@dataclass(frozen=True)
class Pointer:
    """The file that has been published. All but the URI is unknown for a table that was pointed by hand."""

    uri: str
    generation: int | None = None
    uuid: str | None = None
    snapshot_id: str | None = None
    confirmed: bool | None = None
    # Digests of the file's Iceberg schema, and of the columns that the table should have.
    schema: str | None = None
    columns: str | None = None
    # The digest of the task that last changed the table.
    task: str | None = None
    # When the table last changed, on BigQuery's clock.
    modified: float | None = None

    @classmethod
    def of(cls, table: Table) -> Pointer:
        uri = table.require(EXTERNAL).resource["externalDataConfiguration"]["sourceUris"][0]
        return cls.from_labels(uri, table.labels, table.modified)

    @classmethod
    def from_labels(cls, uri: str, labels: Mapping[str, str], modified: float | None = None) -> Pointer:
        # Labels outlive a change of the URI by hand, and then describe another file.
        if not describes(labels, uri):
            return cls(uri, modified=modified)
        generation, snapshot = labels.get(GENERATION, ""), labels.get(SNAPSHOT)
        return cls(
            uri,
            generation=int(generation) if generation.isdecimal() else None,
            uuid=labels.get(UUID),
            snapshot_id=None if snapshot == _EMPTY_TABLE else snapshot,
            confirmed=labels.get(CONFIRMED) == "true",
            schema=labels.get(SCHEMA),
            columns=labels.get(COLUMNS),
            task=labels.get(TASK),
            modified=modified,
        )

    @property
    def version(self) -> Version | None:
        return Version.of(self.uri)

    def is_at(self, uri: str, generation: int | None, created: float | None) -> bool:
        """Whether this is the very file that was published: a name can be written again."""
        if uri != self.uri:
            return False
        if self.generation and generation:
            return self.generation == generation
        return not (self.modified and created and created > self.modified)


def describes(labels: Mapping[str, str], uri: str) -> bool:
    return labels.get(FILE) == digest(uri)


def labels_for(file: MetadataFile, schema: str | None, columns: str | None, task: str) -> dict[str, str | None]:
    """``None`` takes a label away."""
    version, metadata = Version.of(file.uri), file.metadata
    return {
        FILE: digest(file.uri),
        VERSION: version.stem if version else None,
        GENERATION: str(file.generation) if file.generation else None,
        UUID: _fitting(metadata.uuid) if metadata else None,
        SNAPSHOT: _fitting(metadata.snapshot_id or _EMPTY_TABLE) if metadata else None,
        CONFIRMED: "true" if file.confirmed else "false",
        SCHEMA: schema,
        COLUMNS: columns,
        TASK: task,
    }


def _fitting(value: str | None) -> str | None:
    return value if value and re.fullmatch(r"[a-z0-9_-]{1,63}", value) else None
