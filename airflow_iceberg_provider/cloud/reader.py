"""A pyiceberg table over one metadata file."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import ValidationError
from pyiceberg.table import StaticTable, Table
from pyiceberg.table.metadata import TableMetadataUtil

from airflow_iceberg_provider.cloud.fileio import CloudFileIO
from airflow_iceberg_provider.model.errors import NotFound
from airflow_iceberg_provider.model.metadata import DamagedMetadata, check_size, parse_document

if TYPE_CHECKING:
    from pyiceberg.io import InputFile

    from airflow_iceberg_provider.cloud.session import Cloud

_OMNI_AZURE = r"^azure://(\w+)\.blob\.core\.windows\.net/([^/]+)"


def open_table(cloud: Cloud, metadata_uri: str) -> Table:
    """Scans read Cloud Storage as ``cloud``, for as long as they take."""
    uri = re.sub(_OMNI_AZURE, r"abfss://\2@\1.dfs.core.windows.net", metadata_uri)
    return static_table(CloudFileIO(CloudFileIO.chosen(cloud, {})), uri)


def static_table(files: CloudFileIO, uri: str) -> Table:
    document = parse_document(uri, metadata_bytes(files.new_input(uri)))
    try:
        metadata = TableMetadataUtil.parse_obj(document)
    except (ValidationError, ValueError, TypeError, KeyError) as error:
        problem = " ".join(str(error).split())[:300]
        raise DamagedMetadata(f"pyiceberg cannot read {uri}: {problem}. A newer pyiceberg may.") from None
    return StaticTable(("static-table", uri), metadata, uri, files, NoopCatalog("static-table"))


def metadata_bytes(file: InputFile) -> bytes:
    try:
        check_size(file.location, len(file))
        with file.open() as stream:
            return stream.read()
    except FileNotFoundError:
        raise NotFound(f"The metadata file {file.location} does not exist. Check the name, or restore it.") from None
