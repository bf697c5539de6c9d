"""Named query parameters, as the SQL literals that they stand for."""

from __future__ import annotations

import re

from airflow_iceberg_provider.sandbox.api import Resource, not_implemented
from airflow_iceberg_provider.sandbox.bigquery.errors import invalid
from airflow_iceberg_provider.sandbox.bigquery.fields import Field
from airflow_iceberg_provider.sandbox.bigquery.lexer import quoted


def parameter_literals(configuration: Resource) -> dict[str, str]:
    parameters = configuration.get("queryParameters") or []
    if not all(parameter.get("name") for parameter in parameters):
        raise not_implemented("positional query parameters")
    if len(parameters) > 10_000:
        raise invalid("A query has at most 10000 parameters.")
    return {
        parameter["name"].lower(): _literal(parameter.get("parameterType") or {}, parameter.get("parameterValue") or {})
        for parameter in parameters
    }


def _type(kind: Resource) -> str:
    if kind.get("type") == "ARRAY":
        return f"ARRAY<{_type(kind['arrayType'])}>"
    if kind.get("type") == "STRUCT":
        members = (f"{quoted(member['name'], '`')} {_type(member['type'])}" for member in kind["structTypes"])
        return f"STRUCT<{', '.join(members)}>"
    return Field.from_resource({"name": "a query parameter", "type": kind.get("type")}).type


def _literal(kind: Resource, value: Resource) -> str:
    name = _type(kind)
    if kind["type"] == "ARRAY":
        return f"{name}[{', '.join(_literal(kind['arrayType'], item) for item in value.get('arrayValues') or ())}]"
    if kind["type"] == "STRUCT" and (values := value.get("structValues")):
        members = (
            f"{_literal(member['type'], values.get(member['name']) or {})} AS {quoted(member['name'], '`')}"
            for member in kind["structTypes"]
        )
        return f"STRUCT({', '.join(members)})"
    if value.get("value") is None:
        return f"CAST(NULL AS {name})"
    text = str(value["value"])
    # A string parameter stays a bare literal, because BigQuery lets either stand for a date or a time.
    if name == "STRING":
        return quoted(text)
    if name == "INT64" and re.fullmatch("[0-9]{1,18}", text):
        return text
    return f"FROM_BASE64({quoted(text)})" if name == "BYTES" else f"CAST({quoted(text)} AS {name})"
