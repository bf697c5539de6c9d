"""A file's URI in the spelling that BigQuery takes, from the spellings that engines and catalogs use."""

from __future__ import annotations

import re

from airflow_iceberg_provider.model.errors import Refused
from airflow_iceberg_provider.model.uris import GcsUri

_ACCOUNT = r"(?P<account>[a-z0-9]+)\.(?:blob|dfs)\.core\.windows\.net"
_AZURE = (
    rf"(?:abfs|wasb)s?://(?P<container>[^@/]+)@{_ACCOUNT}/(?P<path>.+)",
    rf"(?:azure|https)://{_ACCOUNT}/(?P<container>[^/]+)/(?P<path>[^?]+)",
)


def bigquery_uri(location: str) -> str:
    if re.match(r"(?i)gc?s://", location):
        return str(GcsUri.parse(location, "A metadata file's URI"))
    if s3 := re.fullmatch(r"(?i)s3[an]?://([^@/]+/.+)", location):
        return f"s3://{s3[1]}"
    for spelling in _AZURE:
        if azure := re.fullmatch(spelling, location, re.IGNORECASE):
            return f"azure://{azure['account'].lower()}.blob.core.windows.net/{azure['container']}/{azure['path']}"
    raise Refused(
        f"BigQuery cannot read {without_secrets(location)}. "
        "It takes Iceberg tables on Cloud Storage, Amazon S3 and Azure Blob Storage."
    )


def without_secrets(uri: str) -> str:
    """A URI for a message: its user part and its query can hold keys."""
    return re.sub(r"(?<=://).*@", "", uri.partition("?")[0])[:300]
