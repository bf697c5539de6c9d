"""An Iceberg schema as BigQuery shows it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_iceberg_provider.model.errors import Refused
from airflow_iceberg_provider.model.metadata import DamagedMetadata

_TYPES = {
    "boolean": "BOOL",
    **dict.fromkeys(("int", "long"), "INT64"),
    **dict.fromkeys(("float", "double"), "FLOAT64"),
    "date": "DATE",
    "time": "TIME",
    "timestamp": "DATETIME",
    "timestamptz": "TIMESTAMP",
    "string": "STRING",
    **dict.fromkeys(("uuid", "fixed", "binary"), "BYTES"),
}


@dataclass(frozen=True)
class Field:
    """A column or nested field, with its Iceberg id and BigQuery's type."""

    id: int
    name: str
    type: str
    required: bool = False
    repeated: bool = False
    fields: tuple[Field, ...] = ()
    # A decimal's precision and scale.
    parameters: tuple[int, ...] = ()


Fields = tuple[Field, ...]


def parse_fields(schema: Mapping[str, Any], uri: str) -> Fields:
    try:
        return _members(schema, uri)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedMetadata(f"{uri} has a malformed schema ({error!r}). Check what wrote it.") from None


def _members(struct: Mapping[str, Any], uri: str) -> Fields:
    fields = tuple(_field(f["id"], f["name"], f["type"], bool(f.get("required")), uri) for f in struct["fields"])
    seen: dict[str, Field] = {}
    for field in fields:
        if (twin := seen.setdefault(field.name.lower(), field)) is not field:
            raise Refused(
                f"{uri} has the columns {twin.name!r} and {field.name!r}, which BigQuery cannot tell apart. Rename one."
            )
    return fields


def _field(field_id: int, name: str, kind: Any, required: bool, uri: str) -> Field:
    if isinstance(kind, str):
        return _primitive(field_id, name, kind, required, uri)
    if kind["type"] == "struct":
        return Field(field_id, name, "STRUCT", required, fields=_members(kind, uri))
    if kind["type"] == "map":
        entry = tuple(_field(kind[f"{part}-id"], part, kind[part], part == "key", uri) for part in ("key", "value"))
        return Field(field_id, name, "STRUCT", repeated=True, fields=entry)
    element = _field(kind["element-id"], name, kind["element"], False, uri)
    if element.repeated:
        # BigQuery has no array of arrays.
        inner = _field(element.id, "element", kind["element"], False, uri)
        return Field(field_id, name, "STRUCT", repeated=True, fields=(inner,))
    return Field(field_id, name, element.type, False, True, element.fields, element.parameters)


def _primitive(field_id: int, name: str, kind: str, required: bool, uri: str) -> Field:
    if decimal := re.fullmatch(r"decimal\(\s*(\d+)\s*,\s*(\d+)\s*\)", kind):
        precision, scale = int(decimal[1]), int(decimal[2])
        numeric = "NUMERIC" if scale <= 9 and precision - scale <= 29 else "BIGNUMERIC"
        return Field(field_id, name, numeric, required, parameters=(precision, scale))
    if bigquery_type := _TYPES.get(kind.partition("[")[0]):
        return Field(field_id, name, bigquery_type, required)
    raise Refused(f"Column {name!r} of {uri} has the type {kind}, which BigQuery cannot read. Drop or replace it.")
