"""The one statement that appends, overwrites or merges files, and checks their rows on the way.

A check on whole rows is the source's only WHERE condition, as one expression. An optimiser must evaluate it for every
row, and cannot first drop the rows that would fail it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from airflow_iceberg_provider.managed.load.expressions import Converter, error
from airflow_iceberg_provider.managed.load.fields import walk_fields
from airflow_iceberg_provider.managed.load.matching import Group, walk_matches
from airflow_iceberg_provider.managed.load.request import LoadRequest
from airflow_iceberg_provider.model.errors import InvalidArgument, Refused
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.schema import Column, Schema, by_key, walk
from airflow_iceberg_provider.model.sql import quote_name


def definition_name(number: int) -> str:
    """By which the statement reads a group of files."""
    return f"parquet_files_{number}"


@dataclass(frozen=True)
class Statement:
    table: TableId
    schema: Schema
    groups: Sequence[Group]
    request: LoadRequest

    @property
    def sql(self) -> str:
        return {"append": self._append, "overwrite": self._overwrite, "merge": self._merge}[self.request.mode]()

    def _append(self) -> str:
        return f"INSERT INTO {self.table.sql} ({self._names})\nSELECT {self._names} FROM {self._rows}"

    def _overwrite(self) -> str:
        rows, only = self._rows, ""
        if self.request.where:
            only = f" AND ({self.request.where})"
            outside = error(self._own("file"), "it has a row for which overwrite_where is false or NULL.")
            rows = f"(SELECT * FROM {rows}\nWHERE IF(({self.request.where}), TRUE, {outside}))"
        return self._merge_into(rows, "FALSE", f"WHEN NOT MATCHED BY SOURCE{only} THEN DELETE\n")

    def _merge(self) -> str:
        keys = [self._compared(name, "merge_keys", ("FLOAT64", "STRUCT")) for name in self.request.keys]
        source, target = self._own("source"), self._own("target")
        # With "=", a NULL key would match no row, and be added again by each run.
        equals = {quote_name(key.name): "=" if key.mode == "REQUIRED" else "IS NOT DISTINCT FROM" for key in keys}
        on = " AND ".join(f"({target}.{name} {equal} {source}.{name})" for name, equal in equals.items())
        updates = [
            f"{quote_name(column.name)} = {self._updated(column, column.name, source, target)}"
            for column in self.schema
            if column not in keys and not all(column.name in lacked for lacked in self._lacked)
        ]
        update = f"WHEN MATCHED THEN UPDATE SET {', '.join(updates)}\n" if updates else ""
        return self._merge_into(self._winners(keys), on, update)

    def _merge_into(self, rows: str, on: str, clause: str) -> str:
        source = self._own("source")
        values = []
        for column in self.schema:
            value = f"{source}.{quote_name(column.name)}"
            if column.mode == "REQUIRED" and any(column.name in lacked for lacked in self._lacked):
                words = f"it has a new row, but lacks the REQUIRED column {column.name!r}."
                value = f"IFNULL({value}, {error(source + '.' + self._own('file'), words)})"
            values.append(value)
        return (
            f"MERGE INTO {self.table.sql} AS {self._own('target')}\nUSING {rows} AS {source}\nON {on}\n{clause}"
            f"WHEN NOT MATCHED THEN INSERT ({self._names}) VALUES ({', '.join(values)})"
        )

    def _winners(self, keys: list[Column]) -> str:
        """One row for each key."""
        file, place, first = self._own("file"), self._own("place"), self._own("first")
        names = ", ".join(quote_name(key.name) for key in keys)
        # A key under a policy tag stays out of the task's log.
        shown = [] if any(key.policy_tags for key in keys) else ["' The key is '", f"TO_JSON_STRING(STRUCT({names}))"]
        order = []
        for name, direction in self.request.order:
            value = quote_name(self._compared(name, "merge_order_by", ("STRUCT",)).name)
            # A NULL never wins. BigQuery does not take NULLS LAST in every kind of window.
            order += [f"{value} IS NULL", f"{value} {direction}"]
        window = f"OVER (PARTITION BY {names}{' ORDER BY ' * bool(order)}{', '.join(order)})"
        added = [f"ROW_NUMBER() {window} AS {place}"]
        if order:
            content = f"TO_JSON_STRING(STRUCT({self._names}, {self._own('lacks')}))"
            added += [f"RANK() {window} AS {self._own('rank')}", f"FIRST_VALUE({content}) {window} AS {first}"]
            words = "rows that differ share a key and tie in merge_order_by. Add a column that decides."
            clash = f"{place} > 1 AND {self._own('rank')} = 1 AND {content} != {first}"
        else:
            words = "a key appears more than once in the files. Set merge_order_by to pick the row that wins."
            clash = f"{place} > 1"
        numbered = f"SELECT *, {', '.join(added)} FROM {self._rows}"
        return f"(SELECT * FROM ({numbered})\nWHERE IF({clash}, {error(file, words, *shown)}, {place} = 1))"

    def _updated(self, column: Column, path: str, source: str, target: str) -> str:
        """The file's value, with the table's kept for whatever that file lacks."""
        new, old = (f"{parent}.{quote_name(column.name)}" for parent in (source, target))
        value = new
        if column.mode != "REPEATED" and any(name.startswith(f"{path}.") for name in set().union(*self._lacked)):
            members = (
                f"{self._updated(field, f'{path}.{field.name}', new, old)} AS {quote_name(field.name)}"
                for field in column.fields
            )
            value = f"IF({new} IS NULL, NULL, STRUCT({', '.join(members)}))"
        if lacking := ", ".join(str(number) for number, lacked in enumerate(self._lacked) if path in lacked):
            return f"IF({self._own('source')}.{self._own('lacks')} IN ({lacking}), {old}, {value})"
        return value

    def _compared(self, name: str, argument: str, refused: tuple[str, ...]) -> Column:
        column = by_key(self.schema).get(name)
        if column is None:
            raise InvalidArgument(f"{argument} names {name!r}, but {self.table} has only {self._names[:1000]}.")
        if column.mode == "REPEATED" or column.type in refused:
            raise InvalidArgument(f"{argument} cannot use {column.name!r}, because it is {column.type_sql}.")
        for group in self.groups:
            if column.name in _lacks(group):
                raise Refused(f"{group.footers[0].file} lacks the column {column.name!r}, which {argument} names.")
        return column

    @cached_property
    def _rows(self) -> str:
        """Every file's rows, in the table's columns."""
        selects = []
        for number, group in enumerate(self.groups):
            files = Converter(self._own("files"), [footer.file for footer in group.footers])
            values = [f"{files.member(m, files.alias)} AS {quote_name(m.column.name)}" for m in group.matches]
            values.append(f"{files.file_name} AS {self._own('file')}")
            if self.request.mode == "merge":
                values.append(f"{self._lacked.index(_lacks(group))} AS {self._own('lacks')}")
            selects.append("SELECT\n  " + ",\n  ".join(values) + f"\nFROM {definition_name(number)} AS {files.alias}")
        return "(\n" + "\nUNION ALL\n".join(selects) + "\n)"

    @cached_property
    def _lacked(self) -> list[frozenset[str]]:
        """Each set of columns that some file lacks. A row carries the position of its file's set."""
        return list(dict.fromkeys(map(_lacks, self.groups)))

    @property
    def _names(self) -> str:
        return ", ".join(quote_name(column.name) for column in self.schema)

    def _own(self, name: str) -> str:
        return self._prefix + name

    @cached_property
    def _prefix(self) -> str:
        """Begins each alias, and no column's name."""
        names = {column.key for _, column in walk(self.schema)}
        names |= {field.key for group in self.groups for field in walk_fields(group.footers[0].fields)}
        prefix = "load_"
        while any(name.startswith(prefix) for name in names):
            prefix += "_"
        return prefix


def _lacks(group: Group) -> frozenset[str]:
    return frozenset(match.path for match in walk_matches(group.matches) if match.field is None)
