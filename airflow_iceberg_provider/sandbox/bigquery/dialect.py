"""Turns GoogleSQL into DuckDB's SQL, mending what sqlglot gets wrong and refusing what only DuckDB would take."""

from __future__ import annotations

import re
from collections.abc import Sequence

from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError

from airflow_iceberg_provider.sandbox.api import not_implemented
from airflow_iceberg_provider.sandbox.bigquery.errors import invalid_query
from airflow_iceberg_provider.sandbox.bigquery.fields import BIGNUMERIC_SCALE
from airflow_iceberg_provider.sandbox.bigquery.signatures import MOMENT, NUMBER, checked, numeric_if_any

# By sqlglot's name for a type: BigQuery's name, DuckDB's, and what BigQuery can cast to it.
_TYPES = {
    **dict.fromkeys(("BIGINT", "INT", "SMALLINT", "TINYINT"), ("INT64", "BIGINT", f"{NUMBER}|BOOL|STRING")),
    "DOUBLE": ("FLOAT64", "DOUBLE", f"{NUMBER}|STRING"),
    "DECIMAL": ("NUMERIC", "DECIMAL(38, 9)", f"{NUMBER}|STRING"),
    "BIGDECIMAL": ("BIGNUMERIC", f"DECIMAL(38, {BIGNUMERIC_SCALE})", f"{NUMBER}|STRING"),
    "BOOLEAN": ("BOOL", "BOOLEAN", "BOOL|INT64|STRING"),
    "TEXT": ("STRING", "TEXT", f"{NUMBER}|{MOMENT}|TIME|BOOL|STRING|BYTES"),
    "BINARY": ("BYTES", "BLOB", "BYTES|STRING"),
    "DATE": ("DATE", "DATE", f"{MOMENT}|STRING"),
    "TIME": ("TIME", "TIME", "TIME|DATETIME|TIMESTAMP|STRING"),
    "TIMESTAMP": ("DATETIME", "TIMESTAMP", f"{MOMENT}|STRING"),
    "TIMESTAMPTZ": ("TIMESTAMP", "TIMESTAMPTZ", f"{MOMENT}|STRING"),
}
_COMPARABLE = [NUMBER, "DATE|DATETIME", "TIMESTAMP", "TIME", "STRING", "BYTES", "BOOL", "STRUCT", "INTERVAL"]
_COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ)
_MOST_CHECKED = 3
_SPECIFIER = re.compile(r"%[^a-zA-Z%]*[a-zA-Z%]")
# Functions whose first argument DuckDB takes in more types: the name, BigQuery's types, and the result's type.
_FUNCTIONS: dict[type[exp.Expr], tuple[str, str, str | None]] = {
    exp.TsOrDsToDatetime: ("DATETIME", f"{MOMENT}|STRING", "TIMESTAMP"),
    exp.Timestamp: ("TIMESTAMP", f"{MOMENT}|STRING", "TIMESTAMPTZ"),
    exp.StrToTime: ("PARSE_TIMESTAMP", "STRING", "TIMESTAMPTZ"),
    exp.UnixToTime: ("TIMESTAMP_MICROS", "INT64", "TIMESTAMPTZ"),
    exp.UnixMicros: ("UNIX_MICROS", "TIMESTAMP", "BIGINT"),
    exp.IntDiv: ("DIV", "INT64|NUMERIC", None),
    exp.Mod: ("MOD", "INT64|NUMERIC", None),
}


def to_duckdb(node: exp.Expr) -> str:
    root = exp.Paren(this=node.copy())
    for inner in reversed(list(root.this.dfs())):
        parent, key, index = inner.parent, inner.arg_key, inner.index
        mended = _mend(inner)
        if mended is not inner:
            parent.set(key, mended, index)
    return _generate(root.this)


def _generate(node: exp.Expr) -> str:
    try:
        return node.sql("duckdb", unsupported_level=ErrorLevel.RAISE, comments=False)
    except SqlglotError as error:
        raise not_implemented(f"this SQL: {error}") from None


def _raw(sql: str, like: str | None = None) -> exp.Expr:
    """Finished SQL. `like` is a short expression of the same type, which keeps nested checks from multiplying."""
    node = exp.Var(this=sql)
    node.meta["like"] = like
    return node


def _like(node: exp.Expr) -> str:
    return node.meta.get("like") or _generate(node)


def _checked(node: exp.Expr, operands: list[exp.Expr], families: list[str], before: str, after: str = "") -> exp.Expr:
    return _raw(checked(_generate(node), list(map(_like, operands)), families, before, after), _like(node))


def _mend(node: exp.Expr) -> exp.Expr:
    """Called for each node after its children."""
    if isinstance(node, exp.DataType):
        _mend_type(node)
    elif isinstance(node, exp.Cast):
        return _mend_cast(node)
    elif isinstance(node, exp.Literal) and "\0" in node.name:
        parts = (_generate(exp.Literal.string(part)) for part in node.name.split("\0"))
        return _raw(f"({' || chr(0) || '.join(parts)})")
    elif isinstance(node, exp.Anonymous):
        return _mend_unknown_function(node)
    elif isinstance(node, exp.Div):
        left, right = _generate(node.this), _generate(node.expression)
        quotient = f"CASE WHEN ({right}) = 0 THEN error('division by zero') ELSE ({left}) / ({right}) END"
        return _raw(numeric_if_any(quotient, [_like(node.this), _like(node.expression)]))
    elif isinstance(node, (exp.Add, exp.Mul)) and node.this.is_int and node.expression.is_int:
        node.set("this", _raw(f"CAST({_generate(node.this)} AS BIGINT)"))
    elif isinstance(node, (exp.SafeDivide, exp.Avg)) and not isinstance(node.parent, exp.Window):
        operands = [operand for operand in node.iter_expressions() if not isinstance(operand, exp.Distinct)]
        return _raw(numeric_if_any(_generate(node), list(map(_like, operands)))) if operands else node
    elif isinstance(node, exp.SafeFunc):
        return _raw(f"TRY({_generate(node.this)})")
    elif isinstance(node, exp.Format) and node.this.is_string:
        _mend_format(node)
    elif isinstance(node, exp.TsOrDsToTime):
        return _raw(_time_of(node.this, "CAST"), "CAST(NULL AS TIME)")
    elif isinstance(node, (exp.DateAdd, exp.DateSub, exp.DateTrunc)):
        like = "CAST(NULL AS DATE)" if node.this.is_string else _like(node.this)
        return _raw(f"cast_to_type({_generate(node)}, {like})", like)
    elif type(node) in _FUNCTIONS:
        return _mend_function(node)
    else:
        _check_operands(node)
    return node


def _mend_unknown_function(node: exp.Anonymous) -> exp.Expr:
    name = node.name.upper()
    if name == "IEEE_DIVIDE":
        return _raw("(" + " / ".join(f"({_generate(operand)})" for operand in node.expressions) + ")")
    if name != "ERROR":
        raise not_implemented(f"the function {name}, if BigQuery has it")
    return node


def _mend_function(node: exp.Expr) -> exp.Expr:
    name, allowed, result = _FUNCTIONS[type(node)]
    operand = node.this
    typed = _raw(f"CAST({_generate(node)} AS {result})", f"CAST(NULL AS {result})") if result else exp.paren(node)
    return _checked(typed, [operand], [allowed], f"No matching signature for function {name} for argument type ")


def _mend_format(node: exp.Format) -> None:
    """DuckDB lacks %t, which prints any value, and %T, which prints it as a literal."""
    specifiers = [found for found in _SPECIFIER.findall(node.this.name) if found != "%%"]
    for specifier, argument in zip(specifiers, list(node.expressions), strict=False):
        if specifier[-1] in "tT":
            printed = f"{'to_json' if specifier[-1] == 'T' else ''}({_generate(argument)})"
            argument.replace(_raw(f"coalesce(CAST({printed} AS TEXT), 'NULL')"))
    node.set("this", exp.Literal.string(_SPECIFIER.sub(lambda found: re.sub("[tT]", "s", found[0]), node.this.name)))


def _time_of(operand: exp.Expr, cast: str) -> str:
    value = _generate(operand)
    zoned = f"typeof({_like(operand)}) = 'TIMESTAMP WITH TIME ZONE'"
    return f"CASE WHEN {zoned} THEN CAST(TRY_CAST({value} AS TIMESTAMP) AS TIME) ELSE {cast}({value} AS TIME) END"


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
    if node.args.get("format"):
        raise not_implemented("the FORMAT clause of CAST")
    if "bigquery" not in node.to.meta:
        return _mend_nested_cast(node)
    name, target, sources = node.to.meta["bigquery"]
    operand, null, safe = node.this, f"CAST(NULL AS {target})", isinstance(node, exp.TryCast)
    if isinstance(operand, exp.Null):
        return _raw(null, null)
    cast, value, kind = "TRY_CAST" if safe else "CAST", _generate(operand), f"typeof({_like(operand)})"
    text = f"CAST({value} AS TEXT)"
    special = {
        "STRING": f"WHEN {kind} = 'BLOB' THEN {'TRY' if safe else ''}(decode(TRY_CAST({value} AS BLOB)))",
        "BYTES": f"WHEN {kind} = 'VARCHAR' THEN encode({text})",
        # DuckDB rounds a double half to even, and reads '1.5' as 2.
        "INT64": f"WHEN {kind} = 'DOUBLE' THEN {cast}(round(TRY_CAST({value} AS DOUBLE)) AS BIGINT) "
        f"WHEN {kind} = 'VARCHAR' AND NOT regexp_full_match({text}, '\\s*[+-]?(\\d+|0[xX][0-9a-fA-F]+)\\s*') "
        + ("THEN NULL" if safe else f"THEN error('Bad int64 value: ' || {text})"),
    }
    sql = _time_of(operand, cast) if name == "TIME" else f"{cast}({value} AS {target})"
    result = _raw(f"CASE {special[name]} ELSE {sql} END" if name in special else sql, null)
    return result if operand.is_string else _checked(result, [operand], [sources], "Invalid cast from ", f" to {name}")


def _mend_nested_cast(node: exp.Cast) -> exp.Expr:
    """BigQuery casts a struct by position, not by name, and never changes an array's element type."""
    if isinstance(node.this, exp.Struct):
        values = (item.expression if isinstance(item, exp.PropertyEQ) else item for item in node.this.expressions)
        return _raw(f"CAST(row({', '.join(map(_generate, values))}) AS {_generate(node.to)})")
    if isinstance(node.this, (exp.Null, exp.Array, exp.Tuple)):
        return node
    if node.to.is_type("struct"):
        return _raw(f"CAST(struct_values({_generate(node.this)}) AS {_generate(node.to)})")
    element = node.to.expressions[0].meta.get("bigquery", ["STRUCT"])[0].removeprefix("BIG")
    return _checked(node, [node.this], [f"ARRAY<{element}>"], "Invalid cast from ", f" to an array of {element}")


def _check_operands(node: exp.Expr) -> None:
    if isinstance(node, (*_COMPARISONS, exp.Between)) or (isinstance(node, exp.In) and node.expressions):
        operands = [operand for operand in node.iter_expressions() if not isinstance(operand, (exp.Any, exp.All))]
        _check_alike(operands[:_MOST_CHECKED], _COMPARABLE, "a comparison")
    elif isinstance(node, exp.Coalesce):
        _check_alike(list(node.iter_expressions()), [*_COMPARABLE, "ARRAY", "JSON"], "COALESCE")
    elif isinstance(node, exp.Case) or (isinstance(node, exp.If) and not isinstance(node.parent, exp.Case)):
        results = [branch.args.get("true") for branch in node.args.get("ifs", [node])]
        results.append(node.args.get("default") or node.args.get("false"))
        _check_alike(list(filter(None, results)), [*_COMPARABLE, "ARRAY", "JSON"], node.key.upper())
    elif isinstance(node, (exp.Where, exp.Qualify)) and not isinstance(node.this, (exp.Predicate, exp.Connector)):
        node.set("this", _checked(node.this, [node.this], ["BOOL"], "A condition must be BOOL, not "))
    elif isinstance(node, exp.Window):
        for key in list(node.args.get("partition_by") or ()):
            allowed = [f"INT64|NUMERIC|BOOL|STRING|BYTES|TIME|{MOMENT}"]
            key.replace(_checked(key, [key], allowed, "Partitioning by expressions of type ", " is not allowed"))


def _check_alike(operands: Sequence[exp.Expr], families: list[str], what: str) -> None:
    """NULL and ERROR() fit any type, and a string literal also fits a date or a time."""
    typed = [node for node in operands if not (node.is_string or isinstance(node, (exp.Null, exp.Anonymous)))]
    text = any(node.is_string for node in operands)
    if len(typed) + text > 1:
        families = ["STRING", "TIME", "DATE|DATETIME", "TIMESTAMP"] if text else families
        before = f"No matching signature for {what} for argument types: "
        typed[0].replace(_checked(typed[0], typed, families, before, ", STRING" * text))
