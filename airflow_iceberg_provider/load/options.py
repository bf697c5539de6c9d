"""A load's arguments: those that say how rows are written, and those that choose files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import translate
from functools import cached_property
from typing import Any, get_args

from airflow_iceberg_provider.load.files import SourceUri, parse_sources
from airflow_iceberg_provider.model.arguments import (
    OnEmpty,
    OnRerun,
    WriteMode,
    choice,
    flag,
    moment,
    names,
    text,
    texts,
)
from airflow_iceberg_provider.model.errors import InvalidArgument
from airflow_iceberg_provider.model.schema import Column
from airflow_iceberg_provider.model.sql import single_statement


@dataclass(frozen=True)
class LoadOptions:
    """How the rows of files or of a query are written. Columns are named in lower case."""

    mode: str = "append"
    where: str | None = None
    keys: tuple[str, ...] = ()
    # Each column or field, with DESC where its greatest value wins and ASC where its least does.
    order: tuple[tuple[str, str], ...] = ()
    delete_when: str | None = None
    ignored: tuple[str, ...] = ()
    # Each check's name and condition.
    checks: tuple[tuple[str, str], ...] = ()
    add_new_columns: bool = False
    # The arguments with which to create the table, if it is missing.
    create_table: Mapping[str, Any] | None = None
    on_empty: str = "fail"
    # After a clear, an append adds every row again instead of comparing with the table.
    append_again: bool = False

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> LoadOptions:
        """Read a load operator's arguments, by their names."""
        get = arguments.get
        options = cls(
            mode=choice(get("write_mode", "append"), "write_mode", *get_args(WriteMode)),
            # An empty string is an error: a template that rendered to nothing must not overwrite the whole table.
            where=None if get("overwrite_where") is None else _condition(get("overwrite_where"), "overwrite_where"),
            keys=_columns(get("merge_keys"), "merge_keys"),
            order=tuple(dict.fromkeys(map(_ordering, names(get("merge_order_by"), "merge_order_by")))),
            delete_when=None if get("delete_when") is None else _condition(get("delete_when"), "delete_when"),
            ignored=_columns(get("ignore_columns"), "ignore_columns"),
            checks=_checks(get("checks")),
            add_new_columns=flag(get("add_new_columns"), "add_new_columns"),
            create_table=get("create_table"),
            on_empty=choice(get("on_empty", "fail"), "on_empty", *get_args(OnEmpty)),
            append_again=choice(get("on_rerun", "compare"), "on_rerun", *get_args(OnRerun)) == "append",
        )
        options._check()
        return options

    @property
    def overwrites(self) -> bool:
        return self.mode in ("overwrite", "overwrite_partitions")

    @property
    def replaces_table(self) -> bool:
        return self.mode == "overwrite" and (self.where or "TRUE").strip("() \t\r\n").upper() == "TRUE"

    @property
    def remembers_deletes(self) -> bool:
        return bool(self.delete_when and self.order)

    @property
    def arguments_with_sql(self) -> list[str]:
        given = {"overwrite_where": self.where, "delete_when": self.delete_when, "checks": self.checks}
        return [argument for argument, value in given.items() if value]

    def reads(self, column: str) -> bool:
        """Whether ``delete_when`` or a check may read the column."""
        return bool(re.search(rf"(?<!\w){re.escape(column)}(?!\w)", self._conditions))

    def as_used(self, path: str, otherwise: str = "STRING") -> Column:
        """A column to which no file gives a type, in the one that the conditions suggest.

        A wrong guess makes BigQuery refuse the condition.
        """
        name, use = path.rpartition(".")[2], rf"(?<![\w.]){re.escape(path)}"
        if members := dict.fromkeys(re.findall(rf"{use}\.(\w+)", self._conditions)):
            return Column(name, "STRUCT", fields=tuple(self.as_used(f"{path}.{member}") for member in members))
        if compared := re.search(rf"{use}\s*([=<>!]+|(not\s+)?(in\s*\(|between))\s*-?([\d'\"])", self._conditions):
            return Column(name, "INT64" if compared[4].isdigit() else "STRING")
        alone = rf"(^|;|\b(and|or|not))[\s(]*{use}[\s)]*($|;|(and|or)\b)"
        is_flag = re.search(rf"{alone}|{use}\s*([=<>!,]+|is(\s+not)?)\s*(true|false)\b", self._conditions)
        return Column(name, "BOOL" if is_flag else otherwise)

    @cached_property
    def _conditions(self) -> str:
        """``delete_when`` and the checks as one text to search, in lower case and without quotes around names."""
        return ";".join([self.delete_when or "", *(condition for _, condition in self.checks)]).lower().replace("`", "")

    def _check(self) -> None:
        if not isinstance(self.create_table, Mapping | None):
            raise InvalidArgument(f"create_table must be a dictionary of arguments, not {self.create_table!r}.")
        makes_unpartitioned = self.create_table and not any(map(self.create_table.get, ("partition_by", "like")))
        if self.mode == "overwrite_partitions" and makes_unpartitioned:
            raise InvalidArgument(
                "write_mode='overwrite_partitions' needs partition_by in create_table, which has only "
                f"{', '.join(map(str, self.create_table or ()))}."
            )
        for argument, paths in (("merge_keys", self.keys), ("merge_order_by", [path for path, _ in self.order])):
            for column in {path.partition(".")[0] for path in paths}.intersection(self.ignored):
                raise InvalidArgument(f"ignore_columns names {column!r}, which {argument} needs the table to store.")
        for column in self.ignored:
            if "." in column:
                raise InvalidArgument(f"ignore_columns takes top-level columns, and {column!r} is a field of one.")


@dataclass(frozen=True)
class FileOptions:
    """Which files are loaded."""

    sources: tuple[SourceUri, ...]
    only_new: bool = False
    # Seconds since the epoch.
    created_after: float | None = None
    excluded: tuple[str, ...] = ()

    @classmethod
    def parse(cls, arguments: Mapping[str, Any], load: LoadOptions) -> FileOptions:
        """Read the Parquet operator's arguments, by their names."""
        uris, after = arguments["source_uris"], arguments.get("files_created_after")
        options = cls(
            sources=parse_sources(uris, "source_uris"),
            only_new=flag(arguments.get("only_new_files"), "only_new_files"),
            created_after=None if after is None else moment(after, "files_created_after").timestamp(),
            excluded=texts(arguments.get("exclude_files"), "exclude_files"),
        )
        options._check(load)
        for place, entry in enumerate(uris if load.overwrites and isinstance(uris, list | tuple) else (), 1):
            if not texts(entry, "source_uris"):
                raise InvalidArgument(f"Entry {place} of source_uris is empty, so the overwrite would lose its rows.")
        return options

    @property
    def is_local(self) -> bool:
        return any(source.bucket is None for source in self.sources)

    def excludes(self, uri: str) -> bool:
        """Whether a pattern matches the whole URI, its end from any slash on, or a folder above the file."""
        return bool(self.excluded and self._exclusion.match(uri))

    @cached_property
    def _exclusion(self) -> re.Pattern[str]:
        patterns = (pattern.rstrip("/") for pattern in self.excluded)
        forms = (f"{start}{pattern}{end}" for pattern in patterns for start in ("", "*/") for end in ("", "/*"))
        return re.compile("|".join(map(translate, forms)))

    def _check(self, load: LoadOptions) -> None:
        if self.only_new and (load.overwrites or load.append_again):
            other = f"write_mode={load.mode!r}" if load.overwrites else "on_rerun='append'"
            raise InvalidArgument(f"only_new_files takes each file once, by an append or a merge, so not with {other}.")
        if self.is_local and any(source.bucket for source in self.sources):
            raise InvalidArgument("source_uris mixes local files with gs:// ones. Load each kind in its own task.")
        queried = {
            f"write_mode={load.mode!r}": load.mode != "append",
            "checks": load.checks,
            "only_new_files": self.only_new,
        }
        for argument in (argument for argument, given in queried.items() if given and self.is_local):
            raise InvalidArgument(
                f"{argument} reads its files from Cloud Storage, and {self.sources[0]} is local. Upload "
                "it first, to a folder outside any table's storage_uri, for example with LocalFilesystemToGCSOperator."
            )


def _columns(value: object, argument: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.lower() for name in names(value, argument)))


def _ordering(term: str) -> tuple[str, str]:
    match = re.fullmatch(r"(?is)(.+?)(?:\s+(ASC|DESC))?", term)
    assert match
    return match[1].lower(), (match[2] or "DESC").upper()


def _condition(value: object, argument: str) -> str:
    condition = re.sub(r"(?i)^WHERE\b", "", text(value, argument))
    # Behind a keyword, a condition that begins with IF or CASE is not taken for a script.
    clause = single_statement(f"WHERE {condition}", argument)
    return text(clause.removeprefix("WHERE"), argument)


def _checks(value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping | None):
        raise InvalidArgument(f"checks must be a dictionary of names and SQL conditions, not {value!r}.")
    named = ((text(name, "A name in checks"), condition) for name, condition in (value or {}).items())
    return tuple((name, _condition(condition, f"The check {name!r}")) for name, condition in named)
