"""BigQuery's Connection API. Its client library is no dependency of the Google provider, and one GET is enough."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from google.api_core.exceptions import from_http_response
from google.auth.transport.requests import AuthorizedSession

from airflow_iceberg_provider.cloud.calls import TIMEOUT, call

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud
    from airflow_iceberg_provider.model.ids import ConnectionId


def service_account(cloud: Cloud, connection: ConnectionId) -> str | None:
    """The account that a Cloud resource connection acts as, or ``None`` for a connection of another type."""
    root = os.environ.get("BIGQUERY_EMULATOR_HOST") or "https://bigqueryconnection.googleapis.com"
    path = f"projects/{connection.project}/locations/{connection.location}/connections/{connection.name}"

    def get() -> Any:
        with AuthorizedSession(cloud.credentials) as session:
            reply = session.get(f"{root.rstrip('/')}/v1/{path}", timeout=TIMEOUT)
        if not reply.ok:
            raise from_http_response(reply)
        return reply.json()

    account: str | None = call(f"read connection {connection}", get).get("cloudResource", {}).get("serviceAccountId")
    return account
