"""BigQuery's rules for operand types, which DuckDB enforces for us while it binds a query.

A struct's key is looked up at that time and `typeof` is a constant by then, so a key that depends on an operand's type
fails the query even when no row reaches it. The missing key is the message.
"""

from __future__ import annotations

import re

NUMBER = "INT64|NUMERIC|FLOAT64"
MOMENT = "DATE|DATETIME|TIMESTAMP"

# Every NUMERIC has 38 digits here, so a narrower decimal comes from a literal such as 1.5, which is a FLOAT64.
_DUCKDB_TYPES = {
    "INT64": r"\w*INT|U?INTEGER",
    "NUMERIC": r"DECIMAL\(38,\d+\)",
    "FLOAT64": r"DOUBLE|FLOAT|DECIMAL\(([12]?\d|3[0-7]),\d+\)",
    "BOOL": "BOOLEAN",
    "STRING": "VARCHAR",
    "BYTES": "BLOB",
    "DATE": "DATE",
    "TIME": "TIME",
    "DATETIME": "TIMESTAMP",
    "TIMESTAMP": "TIMESTAMP WITH TIME ZONE",
    "INTERVAL": "INTERVAL",
    "STRUCT": r"(STRUCT|TUPLE)\(.*\)",
    "JSON": "JSON",
    "ARRAY": r".*\]",
}
_REFUSAL = re.compile(r'Could not find key "<<(.*?)<(.*)>(.*)>>"')


def checked(sql: str, operands: list[str], families: list[str], before: str, after: str = "") -> str:
    """`sql`, refused unless all the operands' types are in one of the families, such as `DATE|DATETIME`."""
    types = " || ';' || ".join(f"typeof({operand})" for operand in operands)
    allowed = "|".join(";".join([f'({_pattern(family)}|"NULL")'] * len(operands)) for family in families)
    message = f"'<<{before}<' || {types} || '>{after}>>'"
    key = f"CASE WHEN regexp_full_match({types}, '{allowed}') THEN 'v' ELSE {message} END"
    return f"struct_extract({{v: {sql}}}, {key})"


def numeric_if_any(sql: str, operands: list[str]) -> str:
    """DuckDB divides decimals into a double, where BigQuery keeps NUMERIC."""
    numeric = " OR ".join(f"prefix(typeof({operand}), 'DECIMAL(38')" for operand in operands)
    key = f"CASE WHEN {numeric} THEN 'n' ELSE 'f' END"
    return f"struct_extract({{n: TRY_CAST({sql} AS DECIMAL(38, 9)), f: {sql}}}, {key})"


def refusal(duckdb_message: str) -> str | None:
    """The message of a failed check, in BigQuery's type names."""
    match = _REFUSAL.match(duckdb_message)
    return match and match[1] + ", ".join(map(_type_name, match[2].split(";"))) + match[3]


def _pattern(family: str) -> str:
    if family.startswith("ARRAY<"):
        return rf"({_pattern(family[6:-1])})\[\]"
    return "|".join(_DUCKDB_TYPES[name] for name in family.split("|"))


def _type_name(duckdb_type: str) -> str:
    names = (name for name, pattern in _DUCKDB_TYPES.items() if re.fullmatch(pattern, duckdb_type))
    return next(names, duckdb_type)
