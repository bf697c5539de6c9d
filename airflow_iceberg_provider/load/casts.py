"""The SQL that turns a source's columns into a table's, and fails where a value would change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from airflow_iceberg_provider.load.files import File
from airflow_iceberg_provider.load.hive_partitions import folder_value, numeric_digits
from airflow_iceberg_provider.load.parquet_schema import Field, walk_fields
from airflow_iceberg_provider.load.schema_mapping import Group, Match, decimal_fits, walk_matches
from airflow_iceberg_provider.model.errors import Refused
from airflow_iceberg_provider.model.schema import Column, Schema, walk
from airflow_iceberg_provider.model.sql import is_recursive, quote_name, quote_string

# Begins the message of each check on the data, which tells it from failures that a retry can mend.
CHECK_FAILED = "Nothing was loaded. "
# Not a failed check on the data, because a retry reads the footers again and may then succeed.
REWRITTEN = "A file was written again after its footer was read, so nothing was loaded. Load it once its writer ends."
NULL_REQUIRED = "holds a NULL, but is REQUIRED"
NULL_ITEM = "holds a NULL in a list, which BigQuery can keep only in an ARRAY of a STRUCT with one field"
_HIDDEN_NANOSECONDS = (
    "is in nanoseconds, which BigQuery did not show to the load, so it cannot check that none would be lost. "
    "Write the column in microseconds"
)

# Up to here a FLOAT64 holds every integer.
_EXACT = 2**53


def error(file: str, words: str, *more: str) -> str:
    """``file`` and ``more`` are SQL."""
    return f"ERROR(CONCAT({', '.join([quote_string(CHECK_FAILED), file, quote_string(f': {words}'), *more])}))"


def raising(message: str) -> str:
    """The statement that fails a script."""
    return f"RAISE USING MESSAGE = {quote_string(message)}"


def lossy(column: Column) -> str:
    return f"holds a value that {column.declared_type} cannot keep exactly"


def definition_name(number: int) -> str:
    """The name under which a job reads a group of files."""
    return f"parquet_files_{number}"


@dataclass(frozen=True)
class Rows:
    """A source's rows in SQL, in the table's columns and types.

    :param stored: The table's columns. The groups may match further ones, for conditions to read.
    :param query: The query that the only group describes. Without it, each group is a temporary external table.
    :param compared: How many of the first groups an append must compare with the table.
    """

    groups: Sequence[Group]
    stored: Schema
    query: str | None = None
    compared: int = 0

    @property
    def name(self) -> str:
        return self.alias("rows")

    @property
    def file(self) -> str:
        """The column that names each row's file."""
        return self.alias("file")

    @property
    def lacks(self) -> str:
        """The column that holds the position, in ``lacked``, of what each row's file lacks."""
        return self.alias("lacks")

    @cached_property
    def sql(self) -> str:
        selects = []
        for number, group in enumerate(self.groups):
            alias = self.alias("files")
            file_name = quote_string(str(group.footers[0].file)) if self.query else f"{alias}._FILE_NAME"
            converter = Converter(alias, file_name, [footer.file for footer in group.footers])
            values = [f"{converter.member(match, alias)} AS {quote_name(match.column.name)}" for match in group.matches]
            values += [f"{file_name} AS {self.file}", f"{self.lacked.index(self._lacks(group))} AS {self.lacks}"]
            if self.compared:
                values.append(f"{str(number < self.compared).upper()} AS {self.alias('compared')}")
            source = self._query_result if self.query else definition_name(number)
            selects.append(
                "SELECT\n  " + ",\n  ".join(values) + f"\nFROM {source} AS {alias}{self._as_described(group)}"
            )
        return "(\n" + "\nUNION ALL\n".join(selects) + "\n)"

    @property
    def preparation(self) -> list[str]:
        """The statements that must run before ``sql``."""
        is_stored = self.query and is_recursive(self.query)
        return [f"CREATE TEMP TABLE {self._query_result} AS\n{self.query}"] if is_stored else []

    @property
    def _query_result(self) -> str:
        return self.alias("result") if is_recursive(self.query or "") else f"({self.query})"

    @property
    def loads_as_is(self) -> bool:
        """Whether a load job would put the right values in the table. It takes the last file's schema for all."""
        return len(self.groups) == 1 and self.groups[0].loads_as_is

    @property
    def count_condition(self) -> str | None:
        """True while the files have the rows that their footers counted. BigQuery reads them by name, as they are."""
        counts = (
            f"(SELECT COUNT(*) FROM {definition_name(number)}) = {sum(footer.rows for footer in group.footers)}"
            for number, group in enumerate(self.groups)
        )
        return None if self.query else " AND ".join(counts)

    @cached_property
    def lacked(self) -> list[frozenset[str]]:
        """Each set of columns and fields that some file lacks."""
        return list(dict.fromkeys(map(self._lacks, self.groups)))

    def file_without(self, path: str) -> File | None:
        return next((group.footers[0].file for group in self.groups if path in self._lacks(group)), None)

    def may_be_null(self, column: Column) -> bool:
        """False if the footers and folders show that the column holds no NULL, which ``sql`` then checks."""
        for group in self.groups:
            field = next(match.field for match in group.matches if match.column.key == column.key)
            in_folders = (folder_value(footer.file, column) is None for footer in group.footers)
            if not field or (any(in_folders) if field.kind == "folder" else column.key in group.nullable):
                return True
        return False

    def alias(self, name: str) -> str:
        """A name for the SQL's own use, which no column has."""
        return self._prefix + name

    @cached_property
    def _prefix(self) -> str:
        names = {column.key for _, column in walk(self.stored)}
        names |= {field.key for group in self.groups for field in walk_fields(group.footers[0].fields)}
        prefix = "load_"
        while any(name.startswith(prefix) for name in names):
            prefix += "_"
        return prefix

    def _lacks(self, group: Group) -> frozenset[str]:
        stored = group.matches[: len(self.stored)]
        return frozenset(match.path for match in walk_matches(stored) if match.field is None)

    def _as_described(self, group: Group) -> str:
        """A WHERE clause that fails on a NULL, or on a value, where the footers promised none.

        A column that a rewritten file has lost would otherwise be read as NULL.
        """
        files = self.alias("files")
        broken = {
            match.path: f"{files}.{quote_name(match.field.name)} IS {'NOT ' * (match.field.kind == 'null')}NULL"
            for match in group.matches
            if match.field and match.field.kind != "folder"
            if match.field.kind == "null" or not (match.members or match.column.key in group.nullable)
        }
        message = REWRITTEN
        if self.query:
            message = (
                f"{CHECK_FAILED}One of the query's columns {', '.join(broken)} holds integers, unlike the table's."
            )
        return (
            f"\nWHERE IF(TRUE IN ({', '.join(broken.values())}), ERROR({quote_string(message)}), TRUE)"
            if broken
            else ""
        )


@dataclass(frozen=True)
class Converter:
    """For files read without list inference, where BigQuery shows each level of a list, and so its null items."""

    # Of the source's table. Other aliases begin with it, and no column does.
    alias: str
    # The SQL that names a row's file.
    file_name: str
    files: Sequence[File]

    def member(self, match: Match, parent: str, depth: int = 0) -> str:
        if match.field is None:
            return f"CAST(NULL AS {match.column.type_sql})"
        return self._value(match, f"{parent}.{quote_name(match.field.name)}", depth)

    def _value(self, match: Match, value: str, depth: int) -> str:
        field, column = match.field, match.column
        assert field
        if field.kind == "folder":
            return self._folder(field, column)
        if field.kind == "range":
            raise Refused(
                f"{self.files[0]}: {match.path!r} is a pandas RangeIndex, whose values are not in the file, so "
                "BigQuery cannot read them. Write it with to_parquet(index=True), or after reset_index()."
            )
        if column.mode == "REPEATED" and match.members:
            return self._array(match, field, value, depth + 1)
        if field.kind == "struct":
            members = (f"{self.member(m, value, depth)} AS {quote_name(m.column.name)}" for m in match.members)
            converted = f"IF({value} IS NULL, NULL, STRUCT({', '.join(members)}))"
        elif match.members:
            return f"STRUCT({self._value(match.members[0], value, depth)} AS {quote_name(column.fields[0].name)})"
        elif field.kind == "null":
            converted = f"CAST(NULL AS {column.type_sql})"
        else:
            converted, conditions = _scalar(value, field, column)
            if conditions:
                exact = f"{value} IS NULL OR ({' AND '.join(conditions)})"
                converted = f"IF({exact}, {converted}, {self._error(match, lossy(column))})"
            if field.nanoseconds:
                hidden = f"{value} IS NOT NULL AND {_nanoseconds(value)} IS NULL"
                converted = f"IF({hidden}, {self._error(match, _HIDDEN_NANOSECONDS)}, {converted})"
            if field.unbounded:
                day = value if field.kind == "date" else f"DATE({value}, 'UTC')"
                outside = f"{day} NOT BETWEEN DATE '{field.first_day}' AND DATE '9999-12-31'"
                converted = f"IF({outside}, {self._error(match, field.out_of_range)}, {converted})"
        if column.mode == "REQUIRED" and not field.required:
            return f"IF({value} IS NULL, {self._error(match, NULL_REQUIRED)}, {converted})"
        return converted

    def _array(self, match: Match, field: Field, value: str, depth: int) -> str:
        entry, offset, item = f"{self.alias}{depth}", f"{self.alias}{depth}_offset", match.members[0]
        entries = ".".join([value, *map(quote_name, field.levels[:1])])
        element = ".".join([entry, *map(quote_name, field.levels[1:])])
        converted = self._value(item, element, depth)
        assert item.field
        wrapped = item.members and item.field.kind != "struct"
        if not (item.field.required or wrapped):
            converted = f"IF({element} IS NULL, {self._error(match, NULL_ITEM)}, {converted})"
        return f"ARRAY(SELECT {converted} FROM UNNEST({entries}) AS {entry} WITH OFFSET AS {offset} ORDER BY {offset})"

    def _folder(self, field: Field, column: Column) -> str:
        """Values are read and checked here rather than by Hive partitioning, which takes only one layout."""
        position = field.numbers[0]
        files = {str(file).split("/")[position]: file for file in self.files}
        values = {folder: literal(folder_value(file, column), column) for folder, file in files.items()}
        if len(values) == 1:
            return values.popitem()[1]
        cases = " ".join(f"WHEN {quote_string(folder)} THEN {value}" for folder, value in values.items())
        unknown = error(self.file_name, f"its folder gives no known value for {column.name!r}.")
        return f"CASE SPLIT({self.file_name}, '/')[OFFSET({position})] {cases} ELSE {unknown} END"

    def _error(self, match: Match, words: str) -> str:
        return error(self.file_name, f"column {match.path!r} {words}.")


def literal(value: object, column: Column) -> str:
    return f"CAST({'NULL' if value is None else quote_string(str(value))} AS {column.type_sql})"


def _scalar(value: str, field: Field, column: Column) -> tuple[str, list[str]]:
    """The converted value, and the conditions under which it is exact. No condition can itself fail."""
    kind, target = field.kind, column.type
    if kind == "datetime":
        return (value, []) if target == "DATETIME" else _moment(f"TIMESTAMP({value}, 'UTC')", field, target)
    if field.nanoseconds or kind.endswith("timestamp"):
        return _moment(value, field, target)
    if target == "NUMERIC":
        return _numeric(value, field, column)
    if (kind, target) == ("integer", "FLOAT64"):
        return f"CAST({value} AS FLOAT64)", [f"{value} BETWEEN -{_EXACT} AND {_EXACT}"]
    if target == "INT64" and kind != "integer":
        return f"CAST({value} AS INT64)", [f"SAFE_CAST({value} AS INT64) = {value}"]
    if (kind, target) == ("UUID", "STRING"):
        parts = (f"SUBSTR(TO_HEX({value}), {at}, {n})" for at, n in ((1, 8), (9, 4), (13, 4), (17, 4), (21, 12)))
        return " || '-' || ".join(parts), []
    if (kind, target) == ("binary", "STRING"):
        return f"CAST({value} AS STRING)", [f"SAFE_CAST({value} AS STRING) IS NOT NULL"]
    if (kind, target) == ("date", "TIMESTAMP"):
        return f"TIMESTAMP({value}, 'UTC')", []
    if kind == "JSON" or (kind, target) in (("string", "BYTES"), ("date", "DATETIME")):
        return f"CAST({value} AS {target})", []
    return value, []


def _numeric(value: str, field: Field, column: Column) -> tuple[str, list[str]]:
    if field.kind == "decimal" and decimal_fits(field, column):
        return value, []
    whole, scale = numeric_digits(column)
    converted = f"SAFE_CAST({_shortest_text(value) if field.kind == 'float' else value} AS NUMERIC)"
    # ROUND would overflow on the greatest decimals.
    kept = f"TRUNC({converted}, {scale})"
    conditions = [
        f"CAST(CAST({kept} AS STRING) AS FLOAT64) = {value}" if field.kind == "float" else f"{kept} = {value}"
    ]
    return converted, conditions + [f"ABS({converted}) < CAST('1{'0' * whole}' AS NUMERIC)"] * (whole < 29)


def _shortest_text(value: str) -> str:
    """The digits of a float that were written (0.1), not those of its binary fraction.

    BigQuery's own cast gives 17 digits wherever 15 are too few, and so would add one to a number that has 16.
    """
    texts = [f"FORMAT('%.{digits}g', {value})" for digits in (15, 16)]
    cases = " ".join(f"WHEN SAFE_CAST({text} AS FLOAT64) THEN {text}" for text in texts)
    return f"CASE {value} {cases} ELSE CAST({value} AS STRING) END"


def _nanoseconds(value: str) -> str:
    """The count of nanoseconds, or NULL if BigQuery shows them as a time, which it has cut to microseconds.

    Text is the one type to which both an INT64 and a time can be cast.
    """
    return f"SAFE_CAST(CAST({value} AS STRING) AS INT64)"


def _moment(value: str, field: Field, target: str) -> tuple[str, list[str]]:
    """The zone is always stated, because a project can set another default."""
    conditions = []
    if field.nanoseconds:
        count = _nanoseconds(value)
        if target == "INT64":
            return count, []
        value = f"TIMESTAMP_MICROS(DIV({count}, 1000))"
        conditions = [f"MOD({count}, 1000) = 0"]
        if target == "TIME":
            return f"TIME({value}, 'UTC')", conditions
    if target == "DATE":
        conditions.append(f"MOD(UNIX_MICROS({value}), 86400000000) = 0")
    return f"{target}({value}, 'UTC')" if target in ("DATE", "DATETIME") else value, conditions
