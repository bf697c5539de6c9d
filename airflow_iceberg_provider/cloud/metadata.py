"""Metadata files in Cloud Storage."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_iceberg_provider.model.metadata import Metadata, check_size, parse_metadata

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.storage import Storage, StoredObject


def read_metadata(storage: Storage, file: StoredObject) -> Metadata | None:
    """``None`` if the file was deleted or written again after it was listed."""
    check_size(str(file.uri), file.size)
    content = storage.read(file.uri, file.generation)
    return None if content is None else parse_metadata(str(file.uri), content)
