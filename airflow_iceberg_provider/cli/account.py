"""Who ``status`` and ``doctor`` act as."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from airflow_iceberg_provider.cloud.identity import default_identity
from airflow_iceberg_provider.cloud.session import Cloud
from airflow_iceberg_provider.model.arguments import text, texts
from airflow_iceberg_provider.model.errors import InvalidArgument
from airflow_iceberg_provider.model.ids import DatasetId, TableId

Parser = Callable[[str, str | None], DatasetId | TableId]


def connect(project: str | None, impersonate: Sequence[str], name: str, *readings: Parser) -> Cloud:
    """The project is ``project``, else the one in the first reading of ``name`` that fits, else the credentials'."""
    chain = texts([account for value in impersonate for account in value.split(",")], "--impersonate")
    credentials, default = default_identity(chain)
    for parse in readings:
        with suppress(InvalidArgument):
            project = project or parse(name, default).project
    if not (project := project or default):
        raise InvalidArgument(f"{name!r} names no project, and nor do your credentials. Pass --project.")
    return Cloud(credentials, text(project, "--project").lower())
