"""Turns GoogleSQL into DuckDB's SQL, mending what sqlglot gets wrong and refusing what only DuckDB would take."""

from __future__ import annotations

import re

import sqlglot
from sqlglot import exp
from sqlglot.errors import ErrorLevel, ParseError, SqlglotError

from airflow_iceberg_provider.sandbox.api import not_implemented
from airflow_iceberg_provider.sandbox.bigquery.errors import invalid_query
from airflow_iceberg_provider.sandbox.bigquery.fields import BIGNUMERIC_SCALE
from airflow_iceberg_provider.sandbox.bigquery.lexer import Token, Tokens, quoted

_NUMBER = "INT64|NUMERIC|FLOAT64"
_MOMENT = "DATE|DATETIME|TIMESTAMP"
# By sqlglot's name for a type: BigQuery's name, DuckDB's, and what BigQuery can cast to it.
_TYPES = {
    **dict.fromkeys(("BIGINT", "INT", "SMALLINT", "TINYINT"), ("INT64", "BIGINT", f"{_NUMBER}|BOOL|STRING")),
    "DOUBLE": ("FLOAT64", "DOUBLE", f"{_NUMBER}|STRING"),
    "DECIMAL": ("NUMERIC", "DECIMAL(38, 9)", f"{_NUMBER}|STRING"),
    "BIGDECIMAL": ("BIGNUMERIC", f"DECIMAL(38, {BIGNUMERIC_SCALE})", f"{_NUMBER}|STRING"),
    "BOOLEAN": ("BOOL", "BOOLEAN", "BOOL|INT64|STRING"),
    "TEXT": ("STRING", "TEXT", f"{_NUMBER}|{_MOMENT}|TIME|BOOL|STRING|BYTES"),
    "BINARY": ("BYTES", "BLOB", "BYTES|STRING"),
    "DATE": ("DATE", "DATE", f"{_MOMENT}|STRING"),
    "TIME": ("TIME", "TIME", "TIME|DATETIME|TIMESTAMP|STRING"),
    "TIMESTAMP": ("DATETIME", "TIMESTAMP", f"{_MOMENT}|STRING"),
    "TIMESTAMPTZ": ("TIMESTAMP", "TIMESTAMPTZ", f"{_MOMENT}|STRING"),
}
_COMPARABLE = "|".join(
    f"({family}), ({family})"
    for family in (_NUMBER, "DATE|DATETIME", "TIMESTAMP", "TIME", "STRING", "BYTES", "BOOL", "STRUCT", "INTERVAL")
)
_COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ)
# The types that a function's first argument may have, where DuckDB takes more.
_ARGUMENTS: dict[type[exp.Expr], tuple[str, str]] = {
    exp.TsOrDsToDatetime: ("DATETIME", f"{_MOMENT}|STRING"),
    exp.Timestamp: ("TIMESTAMP", f"{_MOMENT}|STRING"),
    exp.UnixToTime: ("TIMESTAMP_MICROS", "INT64"),
    exp.UnixMicros: ("UNIX_MICROS", "TIMESTAMP"),
    exp.IntDiv: ("DIV", "INT64|NUMERIC"),
    exp.Mod: ("MOD", "INT64|NUMERIC"),
}
# The result types of functions for which DuckDB gives a zone-less timestamp.
_RESULTS: dict[type[exp.Expr], str] = {exp.UnixToTime: "TIMESTAMPTZ", exp.StrToTime: "TIMESTAMPTZ"}
_UNKNOWN_TO_SQLGLOT = ("ERROR", "IEEE_DIVIDE")


def parse(tokens: Tokens, parameters: dict[str, str], before: str = "") -> exp.Expr:
    pieces, end = [before], None
    for token in tokens.all:
        pieces.append(("" if token.start == end else " ") + _spell(token, parameters))
        end = token.end
    try:
        return sqlglot.parse_one("".join(pieces), read="bigquery")
    except ParseError as error:
        first = error.errors[0] if error.errors else {"description": str(error), "highlight": ""}
        raise invalid_query(f'Syntax error: {first["description"]} near "{first["highlight"]}"') from None
    except SqlglotError as error:
        raise invalid_query(f"Syntax error: {error}") from None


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


def to_duckdb(node: exp.Expr) -> str:
    root = exp.Paren(this=node.copy())
    for inner in reversed(list(root.this.dfs())):
        parent, key, index = inner.parent, inner.arg_key, inner.index
        mended = _mend(inner)
        if mended is not inner:
            parent.set(key, mended, index)
    return _generate(root.this)


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _generate(node: exp.Expr) -> str:
    try:
        return node.sql("duckdb", unsupported_level=ErrorLevel.RAISE, comments=False)
    except SqlglotError as error:
        raise not_implemented(f"this SQL: {error}") from None


def _raw(sql: str) -> exp.Expr:
    return exp.Var(this=sql)


def _mend(node: exp.Expr) -> exp.Expr:
    """Called for each node after its children."""
    if isinstance(node, exp.DataType):
        _mend_type(node)
    elif isinstance(node, exp.Cast):
        return _mend_cast(node)
    elif isinstance(node, exp.Literal) and "\0" in node.name:
        parts = (_generate(exp.Literal.string(part)) for part in node.name.split("\0"))
        return _raw(f"({' || chr(0) || '.join(parts)})")
    elif isinstance(node, exp.Anonymous) and node.name.upper() not in _UNKNOWN_TO_SQLGLOT:
        raise not_implemented(f"the function {node.name.upper()}, if BigQuery has it")
    elif isinstance(node, exp.Anonymous) and node.name.upper() == "IEEE_DIVIDE":
        return _raw("(" + " / ".join(f"({_generate(operand)})" for operand in node.expressions) + ")")
    elif isinstance(node, exp.Div):
        return _mend_division(node)
    elif isinstance(node, (exp.Add, exp.Mul)) and node.this.is_int and node.expression.is_int:
        node.set("this", _raw(f"CAST({_generate(node.this)} AS BIGINT)"))
    elif isinstance(node, _COMPARISONS):
        _check_comparison(node)
    elif isinstance(node, (exp.DateAdd, exp.DateSub, exp.DateTrunc)) and not node.this.is_string:
        return _raw(f"cast_to_type({_generate(node)}, {_generate(node.this)})")
    if type(node) in _ARGUMENTS and not _adapts(node.this):
        name, allowed = _ARGUMENTS[type(node)]
        before = f"No matching signature for function {name} for argument type "
        node.set("this", _raw(_checked(_generate(node.this), [node.this], allowed, before)))
    if type(node) in _RESULTS:
        return _raw(f"CAST({_generate(node)} AS {_RESULTS[type(node)]})")
    return node


def _mend_type(node: exp.DataType) -> None:
    name = node.this.name
    if name in ("ARRAY", "STRUCT"):
        return
    if name in ("JSON", "INTERVAL", "GEOGRAPHY", "RANGE"):
        raise not_implemented(f"casts to {name}")
    if name not in _TYPES:
        raise invalid_query(f"Type not found: {node.sql()}")
    if node.expressions:
        raise invalid_query("Parameterized types are not allowed in CAST expressions.")
    node.meta["bigquery"] = _TYPES[name]
    if name.endswith("DECIMAL"):
        decimal = exp.DataType.build(_TYPES[name][1])
        node.set("this", decimal.this)
        node.set("expressions", decimal.expressions)


def _mend_cast(node: exp.Cast) -> exp.Expr:
    if "bigquery" not in node.to.meta or node.args.get("format"):
        return node
    name, target, sources = node.to.meta["bigquery"]
    safe = isinstance(node, exp.TryCast)
    cast, value = "TRY_CAST" if safe else "CAST", _generate(node.this)
    if isinstance(node.this, exp.Null):
        return _raw(f"CAST(NULL AS {target})")
    text, kind = f"CAST({value} AS TEXT)", f"typeof({value})"
    special = {
        "STRING": f"WHEN {kind} = 'BLOB' THEN {'TRY' if safe else ''}(decode(TRY_CAST({value} AS BLOB)))",
        "BYTES": f"WHEN {kind} = 'VARCHAR' THEN encode({text})",
        # DuckDB rounds a double half to even, and reads '1.5' as 2.
        "INT64": f"WHEN {kind} = 'DOUBLE' THEN {cast}(round(TRY_CAST({value} AS DOUBLE)) AS BIGINT) "
        f"WHEN {kind} = 'VARCHAR' AND NOT regexp_full_match({text}, '\\s*[+-]?(\\d+|0[xX][0-9a-fA-F]+)\\s*') "
        + ("THEN NULL" if safe else f"THEN error('Bad int64 value: ' || {text})"),
    }
    sql = f"{cast}({value} AS {target})"
    if name in special:
        sql = f"CASE {special[name]} ELSE {sql} END"
    return _raw(
        sql if node.this.is_string else _checked(sql, [node.this], sources, "Invalid cast from ", f" to {name}")
    )


def _mend_division(node: exp.Div) -> exp.Expr:
    left, right = _generate(node.this), _generate(node.expression)
    quotient = f"CASE WHEN ({right}) = 0 THEN error('division by zero') ELSE ({left}) / ({right}) END"
    return _raw(f"bq_quotient({quotient}, {_kinds([node.this, node.expression])})")


def _check_comparison(node: exp.Expr) -> None:
    left, right = node.this, node.expression
    if isinstance(left, exp.Null) or isinstance(right, exp.Null) or (left.is_string and right.is_string):
        return
    before = "No matching signature for a comparison for argument types: "
    if left.is_string or right.is_string:
        key, other = ("expression", right) if left.is_string else ("this", left)
        node.set(key, _raw(_checked(_generate(other), [other], f"STRING|TIME|{_MOMENT}", before, ", STRING")))
    elif not isinstance(right, (exp.Any, exp.All)):
        node.set("this", _raw(_checked(_generate(left), [left, right], _COMPARABLE, before)))


def _adapts(node: exp.Expr) -> bool:
    return isinstance(node, exp.Null) or node.is_string


def _kinds(operands: list[exp.Expr]) -> str:
    return " || ', ' || ".join(f"bq_kind(typeof({_generate(operand)}))" for operand in operands)


def _checked(sql: str, operands: list[exp.Expr], allowed: str, before: str, after: str = "") -> str:
    return f"bq_checked({sql}, {_kinds(operands)}, '{allowed}|.*NULL.*', '{before}', '{after}')"


def coerce_literal(node: exp.Expr, sql_type: str) -> exp.Expr:
    """A literal takes the type that its place wants, where BigQuery allows that."""
    bare = node.unnest() if isinstance(node, exp.Paren) else node
    adapts = (bare.is_string and re.fullmatch(f"TIME|{_MOMENT}", sql_type)) or (
        bare.is_number and "NUMERIC" in sql_type
    )
    return exp.Cast(this=bare, to=exp.DataType.build(sql_type, dialect="bigquery")) if adapts else node
