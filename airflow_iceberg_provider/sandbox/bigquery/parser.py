"""Parses queries and DML with sqlglot, after our own lexer has checked the quoting and filled in the parameters."""

from __future__ import annotations

import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError

from airflow_iceberg_provider.sandbox.api import not_implemented
from airflow_iceberg_provider.sandbox.bigquery.errors import invalid_query
from airflow_iceberg_provider.sandbox.bigquery.lexer import Token, Tokens, is_reserved, quoted


def parse(tokens: Tokens, parameters: dict[str, str], before: str = "") -> exp.Expr:
    pieces, end = [before], None
    for token in tokens.all:
        pieces.append(("" if token.start == end else " ") + _spell(token, parameters))
        end = token.end
    try:
        statement = sqlglot.parse_one("".join(pieces), read="bigquery")
    except ParseError as error:
        first = error.errors[0] if error.errors else {"description": str(error), "highlight": ""}
        raise invalid_query(f'Syntax error: {first["description"]} near "{first["highlight"]}"') from None
    except SqlglotError as error:
        raise invalid_query(f"Syntax error: {error}") from None
    for alias in statement.find_all(exp.Alias):
        if not alias.args["alias"].quoted and is_reserved(alias.alias):
            raise invalid_query(f"Syntax error: Unexpected keyword {alias.alias.upper()}")
    return statement


def _spell(token: Token, parameters: dict[str, str]) -> str:
    match token.kind:
        case "string":
            return quoted(token.value)
        case "name":
            return quoted(token.value, "`")
        case "bytes":
            return f"FROM_HEX('{token.value}')"
        case "parameter":
            name = token.value[1:].strip("`")
            if name.lower() in parameters:
                return parameters[name.lower()]
            if token.value.startswith(("?", "@@")):
                raise not_implemented(f"positional parameters and system variables, such as {token.value}")
            raise invalid_query(f"Query parameter '{name}' not found")
    return token.value
