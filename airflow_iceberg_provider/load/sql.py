"""The SQL that appends, overwrites or merges a source's rows, and checks them on the way.

A check on single rows is its SELECT's only WHERE condition, as one expression. An optimiser must evaluate it for every
row, and cannot first drop the rows that would fail it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from airflow_iceberg_provider.load.casts import CHECK_FAILED, REWRITTEN, Rows, error, literal
from airflow_iceberg_provider.load.options import LoadOptions
from airflow_iceberg_provider.load.rerun import Rerun, note_partition
from airflow_iceberg_provider.load.schema_mapping import partition_range, value_range
from airflow_iceberg_provider.managed.history import tombstone_columns
from airflow_iceberg_provider.model.errors import InvalidArgument, Refused
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.schema import Column, Schema, by_key, walk
from airflow_iceberg_provider.model.sql import quote_name, quote_string
from airflow_iceberg_provider.model.tables import Partitioning, Table


@dataclass(frozen=True)
class Write:
    """What one load does to one table.

    :param columns: The columns that are stored, which include any that are about to be added.
    :param rerun: For an append after a clear, what it had appended before.
    :param tombstones: For a merge, the table of deleted keys that it must respect.
    """

    table: Table
    columns: Schema
    rows: Rows
    options: LoadOptions
    rerun: Rerun | None = None
    tombstones: TableId | None = None

    def statement(self) -> str:
        """The load as one statement. Only for files, and neither for tombstones nor for ``overwrite_partitions``."""
        return self._dml(self._with_source)

    def check(self) -> str:
        """SQL that writes nothing, and fails if a row fails a check. A query is stored first, so that it runs once."""
        reading, definitions = (self._reading, "") if self.rows.query else ([], self._with_source)
        return ";\n".join([*reading, f"SELECT COUNT(*) FROM {self._checked(definitions, self.rows.name, [])}"])

    def script(self, before: Sequence[str] = (), after: Sequence[str] = (), if_empty: str | None = None) -> str:
        """The load as a script that reads its source once, into a temporary table.

        ``before`` and ``after`` may put it in a transaction. ``if_empty`` takes its place if the source has no rows.
        """
        declarations, statements = [], []
        if by := self._by_partitions:
            column = by_key(self.columns)[by.column]
            name, starts, has_null = quote_name(column.name), self._own("partitions"), self._own("null_partition")
            declarations = [f"DECLARE {starts} ARRAY<{column.type}>", f"DECLARE {has_null} BOOL"]
            statements = [
                f"SET {starts} = ARRAY(SELECT DISTINCT {by.start_of(name, column)} FROM {self.rows.name} "
                f"WHERE {name} IS NOT NULL)",
                f"SET {has_null} = EXISTS(SELECT 1 FROM {self.rows.name} WHERE {name} IS NULL)",
            ]
        if self.rows.query and self.options.mode == "append":
            statements += note_partition(self.table, self.columns, self.rows)
        statements += [self._dml(""), *self._record_deletes(), *after]
        if if_empty is not None:
            body = "".join(f"{statement};\n" for statement in statements)
            statements = [f"IF EXISTS(SELECT 1 FROM {self.rows.name}) THEN\n{body}ELSE\n{if_empty};\nEND IF"]
        return ";\n".join([*declarations, *before, *self._reading, *statements])

    @cached_property
    def keys(self) -> list[Column]:
        return [self._compared(name, "merge_keys", ("FLOAT64", "STRUCT")) for name in self.options.keys]

    @cached_property
    def order(self) -> list[tuple[Column, str]]:
        """Each order column or field, and the direction that puts the winner first."""
        return [(self._compared(path, "merge_order_by", ("STRUCT",)), way) for path, way in self.options.order]

    @property
    def partition_range(self) -> tuple[str, str] | None:
        return partition_range(self.rows.groups, self.table)

    def _dml(self, definitions: str) -> str:
        table, source, target = self.table.id.sql, self._own("source"), self._own("target")
        mode = self.options.mode
        carried: list[str] = []
        if mode == "append":
            rows = self.rerun.missing_rows(self.table, self.columns, self.rows) if self.rerun else self.rows.name
            return f"INSERT INTO {table} ({self._names})\nSELECT * FROM {self._checked(definitions, rows, carried)}"
        if mode == "merge":
            carried = [self.rows.file, self.rows.lacks, *[self._deleted] * bool(self.options.delete_when)]
            rows, on, clauses = self._live(self._winners), self._on, self._when_matched
        else:
            rows, on, clauses = self._inside_slice, "FALSE", f"WHEN NOT MATCHED BY SOURCE{self._slice} THEN DELETE\n"
        values = ", ".join(self._required(f"{source}.{quote_name(column.name)}", column) for column in self.columns)
        kept = f" AND NOT {source}.{self._deleted}" if self.options.delete_when else ""
        return (
            f"MERGE INTO {table} AS {target}\nUSING {self._checked(definitions, rows, carried)} AS {source}\n"
            f"ON {on}\n{clauses}WHEN NOT MATCHED{kept} THEN INSERT ({self._names}) VALUES ({values})"
        )

    @property
    def _reading(self) -> list[str]:
        return [*self.rows.preparation, f"CREATE TEMP TABLE {self.rows.name} AS {self._source}"]

    @property
    def _with_source(self) -> str:
        return f"WITH {self.rows.name} AS {self._source}\n"

    @property
    def _source(self) -> str:
        """The source's rows. For a merge they also say whether they are deletes, and keep within the bounds of ON."""
        if self.options.mode != "merge":
            return self.rows.sql
        deleted = inside = ""
        if self.options.delete_when:
            no_order = " OR ".join(f"{_ranked(column)} IS NULL" for column, _ in self.order)
            words = "it has a delete with a NULL in merge_order_by, so it is not known which rows are older."
            is_delete = f"IF({no_order}, {error(self.rows.file, words)}, TRUE)" if no_order else "TRUE"
            deleted = f", IF(({self.options.delete_when}), {is_delete}, FALSE) AS {self._deleted}"
        if bounds := [f"{name} BETWEEN {limits}" for name, limits in self._bounds]:
            words = (
                "it has a key outside the bounds that the footers gave. It was written again, or its footer is wrong."
            )
            outside = f"ERROR(CONCAT({self.rows.file}, {quote_string(f': {words}')}))"
            inside = f"\nWHERE IF({' AND '.join(bounds)}, TRUE, {outside})"
        return f"(SELECT *{deleted} FROM {self.rows.sql}{inside})" if deleted or inside else self.rows.sql

    def _checked(self, definitions: str, rows: str, carried: Sequence[str]) -> str:
        """``rows``, beside a branch that gives no row, but fails if the source as a whole is not as it should be.

        Being a branch of its own, it also runs when files that were rewritten have no rows left.
        """
        names = [*(quote_name(column.name) for column in self.columns), *carried]
        cases, totals = [], "SELECT 1"
        if unchanged := self.rows.count_condition:
            cases.append(f"WHEN NOT ({unchanged}) THEN ERROR({quote_string(REWRITTEN)})")
        if checks := self.options.checks:
            # The conditions have a SELECT of their own, so that they can use window functions.
            passed = ", ".join(f"IFNULL(({condition}), FALSE) AS passed_{n}" for n, (_, condition) in enumerate(checks))
            counts = ", ".join(f"COUNTIF(NOT passed_{n}) AS failed_{n}" for n in range(len(checks)))
            totals = f"SELECT COUNT(*) AS total, {counts} FROM (SELECT {passed} FROM {self.rows.name})"
            reports = (
                f"IF(failed_{n} = 0, '', CONCAT({quote_string(f'The check {name!r} is false or NULL for ')}, "
                f"CAST(failed_{n} AS STRING), ' of ', CAST(total AS STRING), ' rows. '))"
                for n, (name, _) in enumerate(checks)
            )
            failed = " + ".join(f"failed_{n}" for n in range(len(checks)))
            cases.append(f"WHEN {failed} > 0 THEN ERROR(CONCAT({quote_string(CHECK_FAILED)}, {', '.join(reports)}))")
        sql = f"{definitions}SELECT {', '.join(names)} FROM {rows}"
        if cases:
            nulls = ", ".join(["NULL"] * len(names))
            sql += f"\nUNION ALL\nSELECT {nulls} FROM ({totals})\nWHERE CASE {' '.join(cases)} ELSE FALSE END"
        return f"({sql})"

    # Overwrites

    @property
    def _inside_slice(self) -> str:
        if not self.options.where:
            return self.rows.name
        outside = error(self.rows.file, "it has a row for which overwrite_where is false or NULL.")
        return f"(SELECT * FROM {self.rows.name}\nWHERE IF(({self.options.where}), TRUE, {outside}))"

    @property
    def _slice(self) -> str:
        """Which of the table's rows an overwrite deletes."""
        conditions = [self._in_partitions, self.options.where and f"({self.options.where})", self._every_partition]
        return "".join(f" AND {condition}" for condition in conditions if condition)

    @cached_property
    def _by_partitions(self) -> Partitioning | None:
        """The partitioning, if the script keeps to the source's partitions. A merge of files has bounds instead."""
        by = Partitioning.of(self.table)
        if self.options.mode == "overwrite_partitions":
            if by and (file := self.rows.file_without(name := by_key(self.columns)[by.column].name)):
                raise Refused(
                    f"{file} lacks the column {name!r}, by which {self.table.id} is partitioned, so it is not known "
                    "which partitions its rows replace."
                )
            return by
        is_key = by and any(key.key == by.column and not key.policy_tags for key in self.keys)
        return by if is_key and self.rows.query else None

    @property
    def _in_partitions(self) -> str | None:
        """BigQuery prunes by a script's variables, as it does by literals."""
        if not (by := self._by_partitions):
            return None
        column = by_key(self.columns)[by.column]
        value = f"{self._own('target')}.{quote_name(column.name)}"
        listed = f"{by.start_of(value, column)} IN UNNEST({self._own('partitions')})"
        return f"({listed} OR ({self._own('null_partition')} AND {value} IS NULL))"

    @property
    def _every_partition(self) -> str | None:
        return self.table.every_partition(self._own("target"))

    # Merges

    @property
    def _on(self) -> str:
        source, target = self._own("source"), self._own("target")
        conditions = []
        for key in self.keys:
            new, old = (f"{parent}.{_path(key)}" for parent in (source, target))
            # With "=" alone, a NULL key would match no row, and be added again by each run.
            may_be_null = "." in key.name or (key.mode != "REQUIRED" and self.rows.may_be_null(key))
            conditions.append(
                f"({old} = {new} OR ({old} IS NULL AND {new} IS NULL))" if may_be_null else f"{old} = {new}"
            )
        conditions += [f"{target}.{name} BETWEEN {limits}" for name, limits in self._bounds]
        return " AND ".join(filter(None, [*conditions, self._in_partitions, self._every_partition]))

    @cached_property
    def _bounds(self) -> list[tuple[str, str]]:
        """The least and greatest value of each key that BigQuery can prune by.

        No other column is bounded, because a row can move between partitions. A tagged value stays out of the SQL.
        """
        by = Partitioning.of(self.table)
        pruned = {name.lower() for name in (*self.table.cluster_fields, by.column if by else "")}
        keys = (key for key in self.keys if key.key in pruned and not (key.policy_tags or self.rows.may_be_null(key)))
        ranges = ((key, value_range(self.rows.groups, key)) for key in keys)
        return [(quote_name(key.name), " AND ".join(literal(end, key) for end in ends)) for key, ends in ranges if ends]

    @property
    def _winners(self) -> str:
        """One row for each key. A delete wins a tie."""
        place, rank, first = self._own("place"), self._own("rank"), self._own("first")
        keys = ", ".join(map(_path, self.keys))
        # A key under a policy tag stays out of the task's log.
        is_secret = any(key.policy_tags for key in self.keys)
        shown = [] if is_secret else ["' The key is '", f"TO_JSON_STRING(STRUCT({keys}))"]
        window = f"OVER (PARTITION BY {keys}{self._newest_first})"
        added = [f"ROW_NUMBER() {window} AS {place}"]
        if self.order:
            content = f"TO_JSON_STRING(STRUCT({self._names}, {self.rows.lacks}))"
            added += [f"RANK() {window} AS {rank}", f"FIRST_VALUE({content}) {window} AS {first}"]
            words = "rows that differ share a key and tie in merge_order_by. Add a column that decides."
            clash = f"{place} > 1 AND {rank} = 1 AND {content} != {first}"
            clash += f" AND NOT {self._deleted}" if self.options.delete_when else ""
        else:
            words = "a key appears more than once. Set merge_order_by to pick the row that wins."
            clash = f"{place} > 1"
        numbered = f"SELECT *, {', '.join(added)} FROM {self.rows.name}"
        return f"(SELECT * FROM ({numbered})\nWHERE IF({clash}, {error(self.rows.file, words, *shown)}, {place} = 1))"

    @property
    def _newest_first(self) -> str:
        terms = []
        for column, direction in self.order:
            # A NULL never wins. BigQuery does not take NULLS LAST in every kind of window.
            terms += [f"{_ranked(column)} IS NULL", f"{_ranked(column)} {direction}"]
        if terms and self.options.delete_when:
            terms.append(f"{self._deleted} DESC")
        return f" ORDER BY {', '.join(terms)}" if terms else ""

    @property
    def _when_matched(self) -> str:
        source, target = self._own("source"), self._own("target")
        not_older = (
            f" AND {self._is_newer(self._order_of(source), self._order_of(target), tie=True)}" if self.order else ""
        )
        updates = [
            f"{quote_name(column.name)} = {self._required(self._updated(column, column.name, source, target), column)}"
            for column in self.columns
            if column not in self.keys and not all(column.name in lacked for lacked in self.rows.lacked)
        ]
        clauses = [f"{not_older} AND {source}.{self._deleted} THEN DELETE"] if self.options.delete_when else []
        clauses += [f"{not_older} THEN UPDATE SET {', '.join(updates)}"] if updates else []
        return "".join(f"WHEN MATCHED{clause}\n" for clause in clauses)

    def _order_of(self, alias: str) -> list[str]:
        return [_ranked(column, f"{alias}.") for column, _ in self.order]

    def _is_newer(self, new: Sequence[str], old: Sequence[str], *, tie: bool) -> str:
        """Whether the order values ``new`` come after ``old``. NULL is oldest, and equal values give ``tie``."""
        cases = []
        for (_, direction), *pair in zip(self.order, new, old, strict=True):
            for (one, other), outcome in ((pair, "TRUE"), (pair[::-1], "FALSE")):
                wins = f"{one} {'>' if direction == 'DESC' else '<'} {other}"
                cases.append(f"WHEN {wins} OR ({other} IS NULL AND {one} IS NOT NULL) THEN {outcome}")
        return f"CASE {' '.join(cases)} ELSE {str(tie).upper()} END"

    def _updated(self, column: Column, path: str, source: str, target: str) -> str:
        """The source's value, with the table's kept for whatever the row's file lacks."""
        new, old = (f"{parent}.{quote_name(column.name)}" for parent in (source, target))
        value = new
        if column.mode != "REPEATED" and any(name.startswith(f"{path}.") for name in set().union(*self.rows.lacked)):
            members = (
                f"{self._updated(field, f'{path}.{field.name}', new, old)} AS {quote_name(field.name)}"
                for field in column.fields
            )
            value = f"IF({new} IS NULL, NULL, STRUCT({', '.join(members)}))"
        if lacking := ", ".join(str(number) for number, lacked in enumerate(self.rows.lacked) if path in lacked):
            return f"IF({self._own('source')}.{self.rows.lacks} IN ({lacking}), {old}, {value})"
        return value

    def _required(self, value: str, column: Column) -> str:
        """A merge needs a REQUIRED column only in the rows that it stores: a delete or an update may do without."""
        is_lacked = any(column.name in lacked for lacked in self.rows.lacked)
        if column.mode != "REQUIRED" or not (is_lacked or self.options.delete_when):
            return value
        words = "has a new row, but lacks" if is_lacked else "has a row to store with a NULL in"
        file = f"{self._own('source')}.{self.rows.file}"
        return f"IFNULL({value}, {error(file, f'it {words} the REQUIRED column {column.name!r}.')})"

    # Tombstones

    def _live(self, rows: str) -> str:
        """``rows``, less those that a remembered delete is as new as."""
        if not self.tombstones:
            return rows
        row, stone = self._own("row"), self._own("tombstone")
        on = " AND ".join(f"{stone}.{name} = {digest}" for name, digest in self._digests(f"{row}."))
        stored = [f"{stone}.{name}" for name in self._tombstone_order]
        kept = [f"{stone}.key_1 IS NULL", self._is_newer(self._order_of(row), stored, tie=False)]
        kept += [f"{row}.{self._deleted}"] if self.options.delete_when else []
        return (
            f"(SELECT {row}.* FROM {rows} AS {row}\nLEFT JOIN {self.tombstones.sql} AS {stone} ON {on}\n"
            f"WHERE {' OR '.join(kept)})"
        )

    def _record_deletes(self) -> Iterator[str]:
        """Keep each key's newest delete, also for a key that the table does not have yet."""
        if not (self.tombstones and self.options.delete_when):
            return
        digests, order = dict(self._digests("")), self._tombstone_order
        values = [*digests.values(), *(_path(column) for column, _ in self.order)]
        names = [*digests, *order]
        keys = ", ".join(map(_path, self.keys))
        newest = (
            f"SELECT {', '.join(f'{value} AS {name}' for value, name in zip(values, names, strict=True))}\n"
            f"FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY {keys}{self._newest_first}) AS {self._own('place')}\n"
            f"FROM {self.rows.name} WHERE {self._deleted}) WHERE {self._own('place')} = 1"
        )
        is_newer = self._is_newer([f"incoming.{name}" for name in order], [f"kept.{name}" for name in order], tie=False)
        yield (
            f"MERGE INTO {self.tombstones.sql} AS kept\nUSING ({newest}) AS incoming\n"
            f"ON {' AND '.join(f'kept.{name} = incoming.{name}' for name in digests)}\n"
            f"WHEN MATCHED AND {is_newer} THEN UPDATE SET {', '.join(f'{name} = incoming.{name}' for name in order)}\n"
            f"WHEN NOT MATCHED THEN INSERT ({', '.join(names)}) VALUES ({', '.join(f'incoming.{n}' for n in names)})"
        )

    @property
    def tombstone_columns(self) -> Schema:
        return tombstone_columns(self.keys, [column for column, _ in self.order])

    @property
    def _tombstone_order(self) -> list[str]:
        return [column.name for column in self.tombstone_columns[len(self.keys) :]]

    def _digests(self, qualifier: str) -> Iterator[tuple[str, str]]:
        """Each key column of the tombstones, with its value. They are stored, so the recipe must never change."""
        for column, key in zip(self.tombstone_columns, sorted(self.keys, key=lambda key: key.key), strict=False):
            yield column.name, f"SHA256(TO_JSON_STRING(STRUCT({qualifier}{_path(key)} AS k)))"

    # Names

    def _compared(self, path: str, argument: str, refused: tuple[str, ...]) -> Column:
        """The column or the field that a key or an order names. A field has its whole path as its name."""
        columns = {found.lower(): (found, column) for found, column in walk(self.columns)}
        if path not in columns:
            raise InvalidArgument(f"{argument} names {path!r}, but {self.table.id} has only {self._names[:1000]}.")
        parts = columns[path][0].split(".")
        for name, column in (columns[".".join(parts[:depth]).lower()] for depth in range(1, len(parts) + 1)):
            if column.mode == "REPEATED" or (name.lower() == path and column.type in refused):
                raise InvalidArgument(f"{argument} cannot use {name!r}, because it is {column.type_sql}.")
            if file := self.rows.file_without(name):
                raise Refused(f"{file} lacks the column {name!r}, which {argument} names.")
        return replace(columns[path][1], name=columns[path][0])

    @cached_property
    def _names(self) -> str:
        return ", ".join(quote_name(column.name) for column in self.columns)

    @property
    def _deleted(self) -> str:
        return self._own("deleted")

    def _own(self, name: str) -> str:
        return self.rows.alias(name)


def _path(column: Column) -> str:
    return ".".join(map(quote_name, column.name.split(".")))


def _ranked(column: Column, qualifier: str = "") -> str:
    """NaN is neither less nor greater than any number, so it counts as NULL."""
    value = qualifier + _path(column)
    return f"IF(IS_NAN({value}), NULL, {value})" if column.type == "FLOAT64" else value
