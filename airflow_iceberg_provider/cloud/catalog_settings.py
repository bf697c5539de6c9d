"""What pyiceberg is given to open a catalog, and which catalogs get a Google token."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from google.auth.transport.requests import Request
from pyiceberg.catalog.rest.auth import AuthManager

from airflow_iceberg_provider.cloud.calls import TIMEOUT, call

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

    from airflow_iceberg_provider.cloud.session import Cloud

DELEGATION = "header.x-iceberg-access-delegation"

_BIGLAKE = r"(?i)https://biglake(\.[a-z0-9-]+\.rep|\.mtls)?\.googleapis\.com(:443)?(/.*)?"
# pyiceberg takes these two groups as nested values, and a few of their members as other than text.
_NESTED = ("auth.", "ssl.")
_NOT_TEXT = r"(auth\.\w+\.(scopes|refresh_margin|expires_in)|ssl\.cabundle|glue\.max-retries)=(\[.*\]|\d+|true|false)"


class GoogleAuth(AuthManager):
    """pyiceberg's own manager for Google knows only default credentials and key files."""

    def __init__(self, credentials: Credentials, uri: str) -> None:
        self._authorize = partial(credentials.before_request, partial(Request(), timeout=TIMEOUT), "GET", uri)

    def auth_header(self) -> str | None:
        headers: dict[str, str] = {}
        call("get a token for the catalog", lambda: self._authorize(headers))
        return headers.get("authorization")


def takes_google_token(properties: Mapping[str, str]) -> bool:
    """True for BigLake's own hosts and for a connection that asks, unless it brings credentials of its own."""
    if auth := properties.get("auth.type"):
        return auth.strip().lower() == "google" and not properties.get("auth.google.credentials_path")
    own = properties.get("token") or properties.get("credential")
    return not own and bool(re.fullmatch(_BIGLAKE, properties.get("uri", "")))


def delegations(properties: Mapping[str, str]) -> list[dict[str, str]]:
    """The headers to try. A BigLake catalog that vends credentials demands the first, and the other kind refuses it."""
    if takes_google_token(properties) and DELEGATION not in map(str.lower, properties):
        return [{DELEGATION: "vended-credentials"}, {DELEGATION: ""}]
    return [{}]


def settings(cloud: Cloud, properties: Mapping[str, str]) -> dict[str, Any]:
    # A reader creates no tables in a SQL catalog, and retries are ours.
    result: dict[str, Any] = {"init_catalog_tables": "false", "glue.max-retries": 0}
    for key, value in properties.items():
        *groups, last = key.split(".", 2) if key.startswith(_NESTED) else [key]
        place = result
        for group in groups:
            place = place.setdefault(group, {})
        last = last.lower() if last.startswith("header.") else last
        place[last] = json.loads(value) if re.fullmatch(_NOT_TEXT, f"{key}={value}") else value
    if takes_google_token(properties):
        arguments = {"credentials": cloud.credentials, "uri": properties.get("uri", "")}
        result["auth"] = {"type": "custom", "impl": f"{__name__}.{GoogleAuth.__name__}", "custom": arguments}
        result.setdefault("header.x-goog-user-project", cloud.credentials.quota_project_id or cloud.project)
    return result
