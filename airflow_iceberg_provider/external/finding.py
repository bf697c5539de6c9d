"""What a source holds beyond a pointer, and the rules on whether the pointer may follow it."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_iceberg_provider.external.choice import Candidate
from airflow_iceberg_provider.external.pointer import MetadataFile, Pointer
from airflow_iceberg_provider.model.errors import Refused
from airflow_iceberg_provider.model.filenames import Version, basename, dirname, is_export
from airflow_iceberg_provider.model.tables import Table


@dataclass(frozen=True)
class Finding:
    # The file to move to. None if the pointer is current, or the source has no file yet.
    ahead: MetadataFile | None = None
    # When the first file that is not published was written, where the source can tell.
    since: float | None = None
    # A newer file that is too young to trust, and the seconds until it is not.
    pending: Candidate | None = None
    wait: float = 0
    # The source has no metadata file at all. A watcher waits for one, and a refresh fails.
    empty: bool = False
    # The managed table that was given as the source.
    managed: Table | None = None


def is_other_table(file: MetadataFile, uuid: str | None) -> bool:
    """The uuid of BigQuery's exports may be absent or unstable."""
    found = file.metadata.uuid if file.metadata else None
    return bool(uuid and found and uuid != found and not is_export(file.uri))


def replaced(file: MetadataFile, pointer: Pointer, uuid: str | None) -> Refused:
    return Refused(
        f"{file.uri} belongs to another table ({file.metadata and file.metadata.uuid}) than {pointer.uri} ({uuid}): "
        "the table was dropped and made again, or source names the wrong one. "
        "If the new table is the one to read, set on_replaced='follow'."
    )


def is_rival(file: MetadataFile, pointer: Pointer) -> bool:
    """Whether the two were written by writers that raced for one version."""
    version = Version.of(file.uri)
    beside = file.uri != pointer.uri and dirname(file.uri) == dirname(pointer.uri)
    return beside and version is not None and version == pointer.version and not is_other_table(file, pointer.uuid)


def is_step_back(file: MetadataFile, pointer: Pointer, published: MetadataFile | None) -> bool:
    """Whether ``file`` is older than the pointer's. ``published`` is the pointer's file, if it can still be read."""
    if file.uri == pointer.uri:
        return False
    before = published.metadata if published else None
    uuid = pointer.uuid or (before.uuid if before else None)
    same_uuid = bool(uuid and file.metadata and uuid == file.metadata.uuid)
    if dirname(file.uri) != dirname(pointer.uri) and not same_uuid:
        return False
    if not is_other_table(file, uuid):
        version, current = Version.of(file.uri), pointer.version
        if version and current and version.scheme is current.scheme:
            return version.precedes(current) or (is_rival(file, pointer) and bool(pointer.confirmed))
        if file.metadata and basename(pointer.uri) in file.metadata.log:
            return False
        if before and basename(file.uri) in before.log:
            return True
    return bool(published and published.created and file.created and file.created < published.created)
