"""Single metadata files, by URI."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_iceberg_provider.cloud.metadata import read_metadata
from airflow_iceberg_provider.external.pointer import MetadataFile, Pointer
from airflow_iceberg_provider.model.errors import AccessDenied
from airflow_iceberg_provider.model.filenames import Version
from airflow_iceberg_provider.model.metadata import DamagedMetadata
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud


def read_file(cloud: Cloud, uri: str, unless_at: Pointer | None = None) -> MetadataFile | None:
    """``None`` if it is absent. A file on another cloud is taken on trust, and the pointer's is not downloaded."""
    version = Version.of(uri)
    confirmed = bool(version and version.proves_commit)
    if not uri.startswith("gs://"):
        return MetadataFile(uri, confirmed)
    while stored := cloud.storage.find(GcsUri.parse(uri, "A metadata file's URI")):
        if unless_at and unless_at.is_at(uri, stored.generation, stored.created):
            return MetadataFile(uri, confirmed, None, stored.generation, stored.created)
        if metadata := read_metadata(cloud.storage, stored):
            return MetadataFile(uri, confirmed, metadata, stored.generation, stored.created)
    return None


def published_file(cloud: Cloud, pointer: Pointer) -> MetadataFile | None:
    """The pointer's file, unless it has been deleted or written again, or cannot be read."""
    try:
        file = read_file(cloud, pointer.uri)
    except (DamagedMetadata, AccessDenied):
        # Those who may read a catalog, or the table's new bucket, cannot always read this one.
        return None
    return file if file and pointer.is_at(file.uri, file.generation, file.created) else None
