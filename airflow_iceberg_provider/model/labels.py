"""BigQuery's rules for labels."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping

from airflow_iceberg_provider.model.errors import InvalidArgument

MAX_LABELS = 64


def parse_labels(labels: object, argument: str, room: int = MAX_LABELS) -> dict[str, str]:
    """Users' labels in lower case, with a dash for each character that BigQuery refuses."""
    if not isinstance(labels, Mapping | None):
        raise InvalidArgument(f"{argument} must be a dictionary, not {labels!r}.")
    parsed: dict[str, str] = {}
    for given_key, given_value in (labels or {}).items():
        key, value = _label_text(given_key), _label_text("" if given_value is None else given_value)
        if not key[:1].isalpha():
            raise InvalidArgument(f"The key {given_key!r} in {argument} must start with a letter.")
        if max(len(key), len(value)) > 63:
            raise InvalidArgument(f"The label {given_key!r} in {argument} is past BigQuery's limit of 63 characters.")
        if key in parsed:
            raise InvalidArgument(f"Two keys in {argument} both become {key!r}. Rename one.")
        parsed[key] = value
    if len(parsed) > room:
        raise InvalidArgument(f"{argument} has {len(parsed)} labels, and BigQuery's limit leaves room for {room}.")
    return parsed


def _label_text(value: object) -> str:
    return re.sub(r"[^\w-]", "-", unicodedata.normalize("NFC", str(value).strip().lower()))
