"""DuckDB, as a calculator: it holds no table between statements."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from airflow_iceberg_provider.sandbox.api import not_implemented
from airflow_iceberg_provider.sandbox.bigquery.errors import invalid_query
from airflow_iceberg_provider.sandbox.bigquery.fields import Field, Fields, decimal_type
from airflow_iceberg_provider.sandbox.bigquery.signatures import refusal

_CONFIGURATION: dict[str, str | bool | int | float | list[str]] = {
    "threads": 1,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_access": False,
    "python_enable_replacements": False,
}
_TYPES = {
    **dict.fromkeys(("tinyint", "smallint", "integer", "bigint", "hugeint", "ubigint", "uinteger", "null"), "INT64"),
    **dict.fromkeys(("float", "double"), "FLOAT64"),
    "boolean": "BOOL",
    "varchar": "STRING",
    "blob": "BYTES",
    "date": "DATE",
    "time": "TIME",
    "timestamp": "DATETIME",
    "timestamp with time zone": "TIMESTAMP",
}


class Engine:
    """Not for two threads at once."""

    def __init__(self) -> None:
        self._names = (f"bq_rows_{number}" for number in count())

    @cached_property
    def _connection(self) -> duckdb.DuckDBPyConnection:
        return duckdb.connect(config=_CONFIGURATION).execute("SET TimeZone = 'UTC'")

    def close(self) -> None:
        if connection := vars(self).pop("_connection", None):
            connection.close()

    @contextmanager
    def holding(self, rows: pa.Table) -> Iterator[str]:
        """The name of a table of these rows."""
        name = next(self._names)
        # A copy, because filters that DuckDB pushes into an Arrow scan follow Arrow's rules and need pytz.
        self._connection.from_arrow(rows).create(name)
        try:
            yield name
        finally:
            self._connection.execute(f"DROP TABLE {name}")

    def run(self, sql: str, *, bignumeric: bool, bind_only: bool) -> tuple[Fields, pa.Table | None]:
        """Unless `bignumeric`, a wide decimal is the result of arithmetic on NUMERIC values."""
        with _translated_errors():
            relation = self._connection.sql(sql)
            columns = zip(relation.columns, relation.types, strict=True)
            fields = tuple(_field(name, kind, bignumeric) for name, kind in columns)
            return fields, None if bind_only else relation.to_arrow_table()


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        message = re.sub(r"^[\w ]+ Error: ", "", str(error).partition("\n\nLINE ")[0])
        if refused := refusal(message):
            message = refused
        elif column := re.match(r'(?:Referenced c|C)olumn "(.*?)" (?:(?:was )?not found|referenced that)', message):
            message = f"Unrecognized name: {column[1]}"
        elif function := re.match(r'\w+ Function with name "?(\w+)"? does not exist', message):
            raise not_implemented(f"the function {function[1].upper()}, if BigQuery has it") from None
        raise invalid_query(message) from None


def _field(name: str, kind: DuckDBPyType, bignumeric: bool) -> Field:
    if kind.id == "list":
        element = _field(name, dict(kind.children)["child"], bignumeric)  # type: ignore[arg-type]
        if element.repeated:
            raise invalid_query(f"Cannot construct array with element type {element.sql_type}")
        return replace(element, mode="REPEATED")
    if kind.id in ("struct", "tuple"):
        members = (
            _field(member or f"_field_{index}", child, bignumeric)  # type: ignore[arg-type]
            for index, (member, child) in enumerate(kind.children, 1)
        )
        return Field(name, "STRUCT", fields=tuple(members))
    if kind.id == "decimal":
        precision, scale = (int(str(number)) for _, number in kind.children)
        if precision < 38:
            return Field(name, "FLOAT64")
        return Field(name, decimal_type(precision, scale) if bignumeric else "NUMERIC", scale=scale).in_query
    if kind.id not in _TYPES:
        raise not_implemented(f"results of type {kind} (column: {name})")
    return Field(name, "JSON" if str(kind) == "JSON" else _TYPES[kind.id])
