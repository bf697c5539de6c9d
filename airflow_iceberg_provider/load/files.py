"""The files of a load, in Cloud Storage or on this machine: which they are, and what their footers say."""

from __future__ import annotations

import json
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_iceberg_provider.cloud.parallel import in_parallel
from airflow_iceberg_provider.load.commit_markers import Commits, unfinished
from airflow_iceberg_provider.load.parquet_schema import PER_SECOND, UNSUPPORTED, Field, count_rows, read_fields
from airflow_iceberg_provider.model.arguments import texts
from airflow_iceberg_provider.model.errors import IcebergError, InvalidArgument, NotFound, Refused
from airflow_iceberg_provider.model.jobs import digest
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud
    from airflow_iceberg_provider.cloud.storage import StoredObject

log = logging.getLogger(__name__)

MAX_FILES = 10_000
# What Hive, Flink, Snowflake and BigQuery call the partition of the rows whose value is NULL.
NULL_FOLDERS = ("__HIVE_DEFAULT_PARTITION__", "__DEFAULT_PARTITION__", "_NULL_", "__NULL__")


class SourceUri(NamedTuple):
    """One of ``source_uris``. Without a bucket, ``name`` is an absolute path."""

    bucket: str | None
    name: str

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.name}" if self.bucket else self.name


class File(NamedTuple):
    bucket: str | None
    name: str
    size: int
    generation: int | None = None
    # How much of the start of the name the user wrote out.
    typed: int = 0
    # When this content was written, in seconds since the epoch.
    created: float = 0
    checksum: str = ""

    def __str__(self) -> str:
        return str(SourceUri(self.bucket, self.name))


def parse_sources(value: object, argument: str) -> tuple[SourceUri, ...]:
    given = texts([None] if value is None else value, argument)
    if len(given) > MAX_FILES:
        raise InvalidArgument(f"{argument} has {len(given):,} entries, past BigQuery's limit of {MAX_FILES:,}.")
    return tuple(dict.fromkeys(_parse_source(item, argument) for item in given))


def _parse_source(value: str, argument: str) -> SourceUri:
    if value.count("://") > 1:
        raise InvalidArgument(f"{argument} has several URIs in one string, {value[:200]!r}. Give them as a list.")
    path = os.path.expanduser(re.sub(r"(?i)^file://", "", value))
    if re.search(r"[^:/]//+([^/]*\*.*)?$", path):
        raise InvalidArgument(
            f"{argument} has a folder without a name in {value[:200]!r}, as when a template renders to nothing. That "
            "would load the whole folder above it. If that is meant, write one slash."
        )
    if re.search(r"^\w+:/|://", path):
        uri = GcsUri.parse(value, argument)
        return SourceUri(uri.bucket, uri.name)
    # A URI without its scheme would match nothing, and on_empty="skip" would then skip every run.
    if not os.path.isabs(path):
        raise InvalidArgument(f"{argument} must be gs://bucket/path or an absolute path, not {value[:200]!r}.")
    return SourceUri(None, os.path.normpath(path))


def list_files(
    cloud: Cloud,
    sources: Iterable[SourceUri],
    leaves_out: Callable[[File], bool] = lambda _: False,
    limit: int = MAX_FILES,
) -> tuple[list[File], list[SourceUri]]:
    """Each committed file once, unless ``leaves_out`` names it, and the sources that match no file at all."""
    sources = list(sources)
    files: dict[str, File] = {}
    commits = Commits(cloud)
    starts = {start for source in sources for start in _starts(source)}
    commits.look_above(starts)

    def expand(source: SourceUri) -> list[str] | None:
        found, skipped = [], 0
        for file in _matches(cloud, source, commits, leaves_out):
            if leaves_out(file):
                skipped += 1
                continue
            found.append(str(file))
            files.setdefault(found[-1], file)
            if len(files) > limit:
                raise InvalidArgument(
                    f"{source} takes the load past its limit of {limit:,} files. BigQuery takes {MAX_FILES:,} URIs for "
                    "a job. Split the load, or write fewer, larger files."
                )
        if skipped:
            log.info("Left out %d files under %s, as files_created_after or exclude_files ask.", skipped, source)
        return found if found or skipped else None

    matched = dict(zip(sources, in_parallel(expand, sources), strict=True))
    commits.check([*sorted(starts), *files])
    uncommitted = commits.uncommitted(files)
    for source, found in matched.items():
        if left_out := [f"{path}: {uncommitted[path]}" for path in found or () if path in uncommitted]:
            if len(left_out) == len(found or ()):
                raise IcebergError(f"{source} matches only files that are not committed, such as {left_out[0]}.")
            log.warning("Left out %d files that are not committed, such as %s.", len(left_out), left_out[0])
    committed = [files[path] for path in sorted(files) if path not in uncommitted]
    return _without_links(committed), [source for source, found in matched.items() if found is None]


def job_uris(cloud: Cloud, files: Sequence[File]) -> list[str]:
    """The URI by which BigQuery reads each file and no other.

    A URI may hold no comma, and one ``*``, for which there is no escape. So a wildcard stands for the part of a name
    from the first of those characters to the last.
    """
    wildcards: dict[File, tuple[SourceUri, str]] = {}
    for file in files:
        if "//" in f"/{file.name}":
            raise Refused(
                f"BigQuery reads the // in the name of {file} as one slash, which is another object. Rename it."
            )
        if (parts := re.split("[*,]", file.name))[1:]:
            wildcards[file] = SourceUri(file.bucket, parts[0]), parts[-1]
    starts = list({start for start, _ in wildcards.values()})
    listings = dict(zip(starts, in_parallel(lambda start: list(_under(cloud, start)), starts), strict=True))

    @cache
    def by_ending(start: SourceUri, length: int) -> dict[str, list[File]]:
        found = defaultdict(list)
        for other in listings[start]:
            found[other.name[max(len(start.name), len(other.name) - length) :]].append(other)
        return found

    for file, (start, end) in wildcards.items():
        for other in (other for other in by_ending(start, len(end))[end] if other.name != file.name):
            raise Refused(
                f"BigQuery can read a name with a comma or a * only through a wildcard, and the one for {file} also "
                f"matches {other}. Rename it."
            )
    return ["{}*{}".format(*wildcards[file]) if file in wildcards else str(file) for file in files]


def _starts(source: SourceUri) -> set[str]:
    """The part that the user wrote out and, on this machine, where its links lead."""
    start = str(source).partition("*")[0]
    return {start} if source.bucket else {start, os.path.realpath(start) + "/" * os.path.isdir(start)}


def _matches(cloud: Cloud, source: SourceUri, commits: Commits, leaves_out: Callable[[File], bool]) -> Iterator[File]:
    start, wildcard, _ = source.name.partition("*")
    exact = None if wildcard or not start or start.endswith("/") else _find(cloud, source)
    if exact and exact.size:
        yield exact._replace(typed=len(start))
        return
    if not wildcard:
        start = start.rstrip("/") + "/" if start else ""
    # Only * is special, and as in BigQuery it also matches slashes.
    pattern = re.sub(r"[\[?]", r"[\g<0>]", source.name if wildcard else start) + ("" if wildcard else "*")
    pattern += "*" if pattern.endswith("/") else ""
    found = False
    hidden: list[File] = []
    for file in _under(cloud, SourceUri(source.bucket, start)):
        # Whatever the pattern: *.parquet passes over a table's log, and still takes its replaced files.
        marker = commits.note(str(file), excused=leaves_out(file._replace(created=math.inf)))
        if not fnmatchcase(file.name, pattern):
            continue
        if marker == "staging":
            raise unfinished(str(file))
        if _is_hidden(file, len(start)):
            hidden.append(file)
        else:
            found = True
            yield file._replace(typed=len(start))
    if hidden:
        log.info("Left out %d marker, checksum or hidden files under %s.", len(hidden), source)
    if data := [file for file in hidden if file.name.lower().endswith((".parquet", ".parq", ".pq"))]:
        log.warning(
            "Left out %d hidden Parquet files, such as %s. To load them, write their folder or their names out.",
            len(data),
            data[0],
        )
    if exact and not (found or hidden):
        # Some tools mark a folder with an empty object of its name. This one is only an empty file.
        yield exact


def _is_hidden(file: File, typed: int) -> bool:
    """Hadoop's rule: names that begin with _ or a dot hold no data, unless they are a partition's folder."""
    # A name whose start the user wrote out was asked for, so that start is masked.
    *folders, name = (re.sub(r"[^/]", "x", file.name[:typed][-1:]) + file.name[typed:]).split("/")
    hidden = any(part.startswith(("_", ".")) and "=" not in part and part not in NULL_FOLDERS for part in folders)
    return hidden or not name or name.startswith(("_", ".")) or name.endswith((".crc", "_$folder$"))


def _without_links(files: list[File]) -> list[File]:
    """A local file that has several names is kept under one: the one with key=value folders, if there is any."""
    names: dict[object, list[File]] = defaultdict(list)
    for file in files:
        status = os.stat(file.name) if file.size and not file.bucket else None
        names[(status.st_dev, status.st_ino) if status else file].append(file)
    kept = []
    for same in names.values():
        if len(same) > 1:
            values = {tuple(re.findall(r"[^/]+=[^/]*(?=/)", file.name)): file for file in reversed(same)}
            fullest = max(values, key=len)
            for other in (file for folders, file in values.items() if not set(folders) <= set(fullest)):
                raise Refused(f"{values[fullest]} and {other} are links to one file, in different partitions.")
            log.info("Left out %d more links to %s.", len(same) - 1, values[fullest])
            kept.append(values[fullest])
        else:
            kept += same
    return kept


def stat(cloud: Cloud, file: File) -> File | None:
    """The file as it is now."""
    found = _find(cloud, SourceUri(file.bucket, file.name))
    return found and found._replace(typed=file.typed)


def _find(cloud: Cloud, source: SourceUri) -> File | None:
    if source.bucket:
        stored = cloud.storage.find(GcsUri(source.bucket, source.name))
        return _stored_file(stored) if stored else None
    return _local_file(Path(source.name)) if os.path.isfile(source.name) else None


def _stored_file(stored: StoredObject) -> File:
    return File(stored.uri.bucket, stored.uri.name, stored.size, stored.generation, 0, stored.created, stored.crc32c)


def _local_file(path: Path) -> File:
    if not path.exists():
        return File(None, str(path), 0)
    return File(None, str(path), path.stat().st_size, created=path.stat().st_mtime)


def _under(cloud: Cloud, prefix: SourceUri, entered: tuple[str, ...] = ()) -> Iterator[File]:
    if prefix.bucket:
        yield from map(_stored_file, cloud.storage.objects(GcsUri(prefix.bucket, prefix.name), checksums=True))
    # A link back to a folder that is being walked would never end.
    elif os.path.isdir(folder := os.path.dirname(prefix.name)) and (real := os.path.realpath(folder)) not in entered:
        # Not os.walk, which passes over a folder that it cannot read.
        for path in sorted(Path(folder).iterdir()):
            if str(path).startswith(prefix.name) and path.is_dir():
                yield from _under(cloud, SourceUri(None, f"{path}/"), (*entered, real))
            elif str(path).startswith(prefix.name):
                yield _local_file(path)


# Enough for the footer of nearly every file, so that one request does.
TAIL_BYTES = 64 * 1024
MAX_FOOTER_BYTES = 64 * 1024 * 1024
_CONCURRENCY = 32


class Footer(NamedTuple):
    file: File
    rows: int
    fields: tuple[Field, ...]
    # Equal for files that BigQuery can read as one table.
    layout: str
    # The program that wrote the file, and its version.
    writer: str = ""
    # The key, least value and greatest value of each column that was asked for, if the statistics give them.
    bounds: tuple[tuple[str, Any, Any], ...] = ()


class Batch(NamedTuple):
    """What one job loads. A query is described as if it were one file."""

    footers: Sequence[Footer] = ()
    # The rest is for only_new_files. Some of these files are in the history already, with other content.
    replaces: bool = False
    # More new files wait for another job.
    has_more: bool = False
    # The digest of the listing, of which the history has every file once the last batch is loaded.
    listing: str | None = None

    @property
    def with_rows(self) -> list[Footer]:
        return [footer for footer in self.footers if footer.rows]


def read_footers(cloud: Cloud, files: Sequence[File], bounded: Collection[str] = ()) -> list[Footer]:
    """``bounded`` holds the lower-case names of the top-level columns whose bounds are wanted."""
    # Files share their columns' descriptions, so memory does not grow with files times columns.
    shared: dict[Field, Field] = {}

    def read(file: File) -> Footer | str:
        try:
            footer = _footer(cloud, file, bounded)
        except (ValueError, OSError, pa.ArrowException) as problem:
            return f"{file}: {' '.join(str(problem).split()).rstrip('.')}"
        return footer._replace(fields=tuple(shared.setdefault(field, field) for field in footer.fields))

    outcomes = in_parallel(read, files, _CONCURRENCY)
    if problems := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        raise Refused(
            f"{len(problems):,} of {len(files):,} files cannot be loaded as Parquet. {'. '.join(problems[:10])}. "
            "Write them again, or leave them out with a load's exclude_files or a wildcard such as *.parquet."
        )
    return [outcome for outcome in outcomes if isinstance(outcome, Footer)]


def _footer(cloud: Cloud, file: File, bounded: Collection[str]) -> Footer:
    metadata = _metadata(cloud, file)
    for index in range(metadata.num_columns if metadata.num_row_groups else 0):
        if (chunk := metadata.row_group(0).column(index)).compression == "BROTLI":
            raise ValueError(f"BigQuery cannot read {chunk.path_in_schema!r}, which is compressed with Brotli")
    fields = read_fields(metadata)
    # The first line of the schema's text is the address of the Python object. GeoParquet changes a column's type.
    layout = str(metadata.schema).partition("\n")[2] + "".join(f.name for f in fields if f.kind == UNSUPPORTED)
    bounds = tuple(_bounds(metadata, bounded))
    return Footer(file, count_rows(metadata), fields, digest(layout), metadata.created_by or "", bounds)


def _bounds(metadata: Any, bounded: Collection[str]) -> Iterator[tuple[str, Any, Any]]:
    for index in range(metadata.num_columns if bounded else 0):
        if (leaf := metadata.schema.column(index)).path.lower() not in bounded:
            continue
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(index).statistics for group in groups if group.num_rows]
        # A writer may cut a text in the middle of a character, and a date may lie outside Python's years.
        with suppress(ValueError, OverflowError):
            if chunks and all(chunk and chunk.has_min_max for chunk in chunks):
                values = [value for chunk in chunks for value in _extremes(chunk, leaf.logical_type)]
                yield leaf.path.lower(), min(values), max(values)


def _extremes(statistics: Any, logical_type: Any) -> list[Any]:
    """A timestamp comes without a zone. If the file gives it one, that is UTC."""
    if logical_type.type == "ENUM":
        return [statistics.min_raw.decode(), statistics.max_raw.decode()]
    if logical_type.type != "TIMESTAMP":
        return [statistics.min, statistics.max]
    per_second = PER_SECOND[json.loads(logical_type.to_json())["timeUnit"]]
    counts = (statistics.min_raw, statistics.max_raw)
    return [datetime(1970, 1, 1) + timedelta(microseconds=count * 10**6 // per_second) for count in counts]


def _metadata(cloud: Cloud, file: File) -> Any:
    if not file.size:
        raise ValueError("it is empty" if file.bucket or os.path.exists(file.name) else "it is a broken link")
    start = max(0, file.size - TAIL_BYTES)
    tail = _read(cloud, file, start, file.size)
    if tail.endswith(b"PARE"):
        raise ValueError("it is encrypted")
    if not tail.endswith(b"PAR1"):
        raise ValueError("it is not Parquet, or is cut short")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > file.size - 4:
        raise ValueError("its footer is damaged")
    if length > MAX_FOOTER_BYTES:
        raise ValueError(f"its footer has {length:,} bytes, past the limit of {MAX_FOOTER_BYTES:,}")
    if length > len(tail):
        tail = _read(cloud, file, file.size - length, start) + tail
    try:
        return pq.read_metadata(pa.BufferReader(b"PAR1" + tail[-length:]))
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"its footer is damaged, or too new for pyarrow {pa.__version__} ({error})") from None


def _read(cloud: Cloud, file: File, start: int, end: int) -> bytes:
    if file.bucket is None:
        with open(file.name, "rb") as stream:
            stream.seek(start)
            return stream.read(end - start)
    content = cloud.storage.read(GcsUri(file.bucket, file.name), file.generation, start, end)
    if content is None:
        raise NotFound(f"{file} was deleted or written again after it was listed. Load it once its writer has ended.")
    return content
