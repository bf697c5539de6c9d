"""Binds a statement's table names to rows, and evaluates its queries."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Self

import pyarrow as pa
from sqlglot import exp

from airflow_iceberg_provider.sandbox.api import ApiError, Resource, not_implemented
from airflow_iceberg_provider.sandbox.bigquery.arrays import by_position, no_rows, reshape
from airflow_iceberg_provider.sandbox.bigquery.assignment import adapt, assignable
from airflow_iceberg_provider.sandbox.bigquery.catalog import Table
from airflow_iceberg_provider.sandbox.bigquery.datafiles import read_rows
from airflow_iceberg_provider.sandbox.bigquery.dialect import to_duckdb
from airflow_iceberg_provider.sandbox.bigquery.errors import invalid_query
from airflow_iceberg_provider.sandbox.bigquery.external import metadata_file, read_external
from airflow_iceberg_provider.sandbox.bigquery.fields import Fields, walk
from airflow_iceberg_provider.sandbox.bigquery.names import TableId, split_path
from airflow_iceberg_provider.sandbox.bigquery.session import Session
from airflow_iceberg_provider.sandbox.bigquery.sources import check_colocated, read_source

_FILE_NAME = "_FILE_NAME"


class Scope:
    """The tables of one statement, which the engine holds until the scope is left."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._held = ExitStack()
        self._names: dict[TableId | str, str] = {}
        self._columns: set[str] = set()
        self._referenced: dict[TableId, None] = {}
        self._bignumeric = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @property
    def statistics(self) -> Resource:
        return {"referencedTables": [table.reference for table in self._referenced]} if self._referenced else {}

    def refer(self, table: Table) -> None:
        self._referenced[table.id] = None

    def read(self, table: Table) -> tuple[Fields, pa.Table]:
        self.refer(table)
        if self.session.dry_run and table.fields:
            return table.fields, no_rows(table.fields)
        if table.holds_rows:
            return table.fields, read_rows(self.session.catalog, table)
        return read_external(self.session.catalog, table)

    def hold(self, fields: Fields, rows: pa.Table) -> str:
        if not fields:
            raise invalid_query("A table without a schema cannot be queried.")
        self._columns.update(field.name.lower() for field in fields)
        self._bignumeric |= any(field.type == "BIGNUMERIC" for field in walk(fields))
        return self._held.enter_context(self.session.engine.holding(rows))

    def bind(self, statement: exp.Expr, target: exp.Expr | None = None) -> None:
        """Point every table but `target`, and every variable, at the engine's copy."""
        named = {cte.alias.lower() for cte in statement.find_all(exp.CTE)}
        columns = list(statement.find_all(exp.Column))
        file_names = any(column.name.upper() == _FILE_NAME for column in columns)
        self._bignumeric |= any(kind.this.name == "BIGDECIMAL" for kind in statement.find_all(exp.DataType))
        for node in list(statement.find_all(exp.Table)):
            if node is not target and path_of(node).lower() not in named:
                self._bind_table(node, file_names)
        for column in columns:
            name = column.name.lower()
            if not column.table and name in self.session.variables and name not in self._columns:
                field, value = self.session.variables[name]
                column.replace(exp.select("*").from_(self.hold((field,), value)).subquery())
                self._columns.discard(name)
        self._check_aliases(statement, columns)
        for operation in statement.find_all(exp.SetOperation):
            self._check_set_operation(operation)

    def evaluate(self, query: exp.Expr) -> tuple[Fields, pa.Table]:
        """The result's columns have distinct names."""
        fields, rows = self._run(query, bind_only=self.session.dry_run)
        fields = _distinct_names(fields)
        return fields, no_rows(fields) if rows is None else reshape(rows, fields, by_position)

    def describe(self, query: exp.Expr) -> Fields:
        return self._run(query, bind_only=True)[0]

    def values(self, query: exp.Expr, columns: Fields) -> pa.Table:
        """The query's rows as values for these columns, by position."""
        select = query.unnest()
        if isinstance(select, exp.Select) and not select.is_star and len(select.expressions) == len(columns):
            select.set("expressions", list(map(adapt, select.expressions, columns)))
        fields, rows = self.evaluate(query)
        if len(fields) != len(columns):
            raise invalid_query(f"Inserted row has wrong column count; Has {len(fields)}, expected {len(columns)}")
        for field, column in zip(fields, columns, strict=True):
            if not assignable(field, column):
                raise invalid_query(
                    f"Value has type {field.sql_type} which cannot be inserted into column {column.name}, "
                    f"which has type {column.sql_type}"
                )
        return reshape(rows, columns, by_position)

    def _run(self, query: exp.Expr, *, bind_only: bool) -> tuple[Fields, pa.Table | None]:
        return self.session.engine.run(to_duckdb(query), bignumeric=self._bignumeric, bind_only=bind_only)

    def _bind_table(self, node: exp.Table, file_names: bool) -> None:
        path = path_of(node)
        if node.args.get("version"):
            raise not_implemented("FOR SYSTEM_TIME AS OF")
        key: TableId | str
        if definition := (self.session.configuration.get("tableDefinitions") or {}).get(key := path):
            if key not in self._names:
                self._names[key] = self._hold_files(definition, file_names)
            if file_names:
                _hide_from_stars(node, _FILE_NAME)
        else:
            table = self.session.table(key := self.session.table_id(path))
            self.check_partition_filter(table, node)
            if key not in self._names:
                self._names[key] = self.hold(*self.read(table))
        node.replace(aliased(self._names[key], node))

    def _hold_files(self, definition: Resource, file_names: bool) -> str:
        storage = self.session.catalog.storage
        source = read_source(storage, definition)
        check_colocated(storage, definition["sourceUris"], self.session.location or "US")
        rows = source.rows.append_column(_FILE_NAME, source.file_names) if file_names else source.rows
        return self.hold(source.fields, rows)

    def check_partition_filter(self, table: Table, node: exp.Expr) -> None:
        if not table.properties.get("requirePartitionFilter"):
            return
        metadata = metadata_file(self.session.catalog, table)
        columns = metadata.partition_columns() if metadata else list(filter(None, [table.partition_column]))
        filters = [*node.root().find_all(exp.Where), *(m.args["on"] for m in node.root().find_all(exp.Merge))]
        filtered = {column.name.lower() for condition in filters for column in condition.find_all(exp.Column)}
        if columns and filtered.isdisjoint(map(str.lower, columns)):
            raise invalid_query(
                f"Cannot query over table '{'.'.join(table.id)}' without a filter over column(s) "
                f"{', '.join(map(repr, columns))} that can be used for partition elimination"
            )

    def _check_aliases(self, statement: exp.Expr, columns: list[exp.Column]) -> None:
        """DuckDB lets a SELECT list and its WHERE clause use that list's own aliases."""
        named = Counter(
            name.name.lower() for name in statement.find_all(exp.Identifier) if not isinstance(name.parent, exp.Column)
        )
        for column in columns:
            name = column.name.lower()
            if column.table or name in self._columns or named[name] != 1 or not (select := column.parent_select):
                continue
            clause: exp.Expr = column
            while clause.parent and clause.parent is not select:
                clause = clause.parent
            own = any(item.alias.lower() == name and item.unalias().name.lower() != name for item in select.expressions)
            if own and clause.arg_key in ("expressions", "where"):
                raise invalid_query(f"Unrecognized name: {column.name}")

    def _check_set_operation(self, operation: exp.SetOperation) -> None:
        """DuckDB would turn both sides into text. Branches that need an outer query cannot be checked alone."""
        if isinstance(operation.parent, exp.SetOperation) or operation.args.get("by_name"):
            return
        try:
            branches = [(branch, self.describe(branch)) for branch in _branches(operation)]
        except ApiError:
            return
        if len({len(fields) for _, fields in branches}) > 1:
            raise invalid_query("Queries in a set operation have mismatched column count")
        for index in range(len(branches[0][1])):
            typed = [fields[index] for branch, fields in branches if not _is_literal(branch, index)]
            if typed and not any(all(assignable(field, widest) for field in typed) for widest in typed):
                types = ", ".join(field.sql_type for field in typed)
                raise invalid_query(f"Column {index + 1} in a set operation has incompatible types: {types}")


def path_of(node: exp.Table) -> str:
    if not isinstance(node.this, (exp.Identifier, exp.Dot)):
        raise not_implemented("table functions")
    return ".".join(part.name for part in node.parts)


def aliased(name: str, node: exp.Table) -> exp.Table:
    """The engine's table `name` in the place of `node`."""
    alias = exp.TableAlias(this=exp.to_identifier(node.alias or split_path(path_of(node))[-1], quoted=True))
    return exp.Table(
        this=exp.to_identifier(name), alias=alias, joins=node.args.get("joins"), pivots=node.args.get("pivots")
    )


def name_columns(query: exp.Expr) -> list[str]:
    """Name the result's columns as BigQuery does. Gives the names that had to be made up."""
    while isinstance(query, (exp.SetOperation, exp.Subquery)):
        query = query.this
    if not isinstance(query, exp.Select):
        raise invalid_query(f"Syntax error: Expected a query but got {query.sql('bigquery')[:80]}")
    if query.args.get("kind"):
        raise not_implemented("a result that is SELECT AS STRUCT or SELECT AS VALUE")
    numbers, made_up = count(), []
    for item in list(query.expressions):
        if not (isinstance(item, exp.Alias) or (item.is_star and not isinstance(item, exp.Subquery))):
            name = item.name if isinstance(item, (exp.Column, exp.Dot)) else f"f{next(numbers)}_"
            made_up += [] if name == item.name else [name]
            item.replace(exp.Alias(this=item.copy(), alias=exp.to_identifier(name, quoted=True)))
    return made_up


def _distinct_names(fields: Fields) -> Fields:
    seen: dict[str, int] = {}
    distinct = []
    for field in fields:
        repeats = seen[field.name.lower()] = seen.get(field.name.lower(), -1) + 1
        distinct.append(replace(field, name=f"{field.name}_{repeats}") if repeats else field)
    return tuple(distinct)


def _branches(query: exp.Expr) -> list[exp.Expr]:
    branches, pending = [], [query]
    while pending:
        branch = pending.pop().unnest()
        if isinstance(branch, exp.SetOperation):
            pending += [branch.expression, branch.this]
        else:
            branches.append(branch)
    return branches


def _is_literal(branch: exp.Expr, index: int) -> bool:
    """A bare NULL or an empty array takes the other branches' type."""
    if branch.is_star or index >= len(branch.expressions):
        return False
    value = branch.expressions[index].unalias()
    return isinstance(value, exp.Null) or (isinstance(value, exp.Array) and not value.expressions)


def _hide_from_stars(table: exp.Table, column: str) -> None:
    for item in table.parent_select.expressions if table.parent_select else ():
        star = item.this if isinstance(item, exp.Column) and item.table == table.alias_or_name else item
        if isinstance(star, exp.Star):
            star.append("except_", exp.column(column))
