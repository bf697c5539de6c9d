"""A folder of metadata files, listed as narrowly as the pointer allows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from airflow_iceberg_provider.cloud.metadata import read_metadata
from airflow_iceberg_provider.cloud.parallel import in_parallel
from airflow_iceberg_provider.cloud.storage import Storage, StoredObject
from airflow_iceberg_provider.external.choice import Candidate, choose, same_table
from airflow_iceberg_provider.external.finding import Finding
from airflow_iceberg_provider.external.pointer import VERSION, MetadataFile, Pointer, describes
from airflow_iceberg_provider.external.windows import EVERYTHING, REACH, Window, windows_around, windows_from
from airflow_iceberg_provider.model.errors import Unavailable
from airflow_iceberg_provider.model.filenames import STUB, Scheme, Version, dirname
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.model.metadata import Metadata

_LISTINGS = 10


class _Vanished(Exception):
    """A listed file was deleted or written again before it was read."""


class Folder:
    """The folder that holds the files themselves, usually ``<table>/metadata/``."""

    def __init__(self, storage: Storage, uri: GcsUri) -> None:
        self.storage = storage
        self.uri = uri
        # What this look and the last have read, so that a table that stays behind is not downloaded at every poll.
        self._read: dict[Candidate, Metadata] = {}
        self._read_before: dict[Candidate, Metadata] = {}

    def holds(self, uri: str) -> bool:
        return dirname(uri) == str(self.uri)

    def look(self, pointer: Pointer | None, settle_time: float, now: float, in_full: bool = False) -> Finding | None:
        """``None`` if the folder has no metadata file, not even a stub."""
        self._read, self._read_before = {}, self._read
        for _ in range(_LISTINGS):
            try:
                return self._look(pointer, settle_time, now, in_full)
            except _Vanished:
                continue
        raise Unavailable(f"The files in {self.uri} were deleted faster than they could be read, {_LISTINGS} times.")

    def idle_pointer(self, labels: Mapping[str, str]) -> Pointer | None:
        """The pointer that a table's labels describe, if names alone show that its file is still the newest."""
        version = Version.parse(labels.get(VERSION, ""))
        if version is None:
            return None
        # One at a time: this runs for many tables at once.
        objects = [stored for window in windows_around(version) for stored in self._list(window)]
        files = _candidates(objects)
        file = next((file for file in files if file.version == version and describes(labels, file.uri)), None)
        if file is None or _rivals(files, file) != [file] or _taken_by_bigquery(objects, file):
            return None
        pointer = Pointer.from_labels(file.uri, labels)
        return pointer if pointer.generation == file.generation else None

    def _look(self, pointer: Pointer | None, settle_time: float, now: float, in_full: bool) -> Finding | None:
        files = self._near(pointer) if pointer and self.holds(pointer.uri) and not in_full else None
        if files is None:
            objects = self._list(EVERYTHING)
            if not (files := _candidates(objects)):
                return Finding(empty=True) if objects else None
        published = _published(files, pointer)
        choice = choose(files, self._metadata, now - settle_time, published, bool(pointer and pointer.confirmed))
        wait = min(settle_time, choice.pending.created + settle_time - now) if choice.pending else 0
        file = choice.ready
        if file is None or file == published:
            return Finding(pending=choice.pending, wait=wait)
        newer = [other.created for other in files if not published or other.created > published.created]
        ahead = MetadataFile(file.uri, choice.confirmed, self._metadata(file), file.generation, file.created)
        return Finding(ahead, min(newer, default=file.created), choice.pending, wait)

    def _near(self, pointer: Pointer) -> list[Candidate] | None:
        """The pointer's file and all that could succeed it, or ``None`` if that takes a full listing."""
        if (reached := pointer.version) is None:
            return None
        objects = self._list_all(windows_around(reached))
        published = _published(_candidates(objects), pointer)
        if published is None or _taken_by_bigquery(objects, published):
            return None
        files = _rivals(_candidates(objects), published)
        if restarts := [file for file in files if not _continues(file, published)]:
            newest = max(restarts, key=lambda file: file.created)
            if newest.version.scheme is not reached.scheme or not same_table(newest, published, self._metadata):
                return None
            files = [file for file in files if _continues(file, published)]
        while reached.scheme in (Scheme.CATALOG, Scheme.HADOOP):
            top = max((file.version for file in files), key=lambda version: version.number)
            if top.number < reached.number + REACH // 2:
                break
            reached = top
            further = _candidates(self._list_all(windows_from(reached)))
            files = list({file.uri: file for file in files + further if _continues(file, published)}.values())
        return files

    def _list_all(self, windows: Sequence[Window]) -> list[StoredObject]:
        return [stored for listed in in_parallel(self._list, windows) for stored in listed]

    def _list(self, window: Window) -> list[StoredObject]:
        start, end = (bound and self.uri.name + bound for bound in (window.start, window.end))
        return list(self.storage.objects(self.uri, start=start, end=end, glob=window.glob, shallow=True))

    def _metadata(self, file: Candidate) -> Metadata:
        metadata = self._read.get(file) or self._read_before.get(file)
        if metadata is None:
            stored = StoredObject(self.uri / file.name, file.generation, file.size, file.created)
            if (metadata := read_metadata(self.storage, stored)) is None:
                raise _Vanished
        self._read[file] = metadata
        return metadata


def _candidates(objects: Sequence[StoredObject]) -> list[Candidate]:
    named = {str(stored.uri): stored for stored in objects}
    return [
        Candidate(uri, version, stored.generation, stored.size, stored.created)
        for uri, stored in named.items()
        if (version := Version.of(uri))
    ]


def _published(files: Sequence[Candidate], pointer: Pointer | None) -> Candidate | None:
    return next((file for file in files if pointer and pointer.is_at(file.uri, file.generation, file.created)), None)


def _continues(file: Candidate, published: Candidate) -> bool:
    return file.version.scheme is published.version.scheme and not file.version.precedes(published.version)


def _rivals(files: Sequence[Candidate], published: Candidate) -> list[Candidate]:
    """``published``, and the files that are later by number or by the clock."""
    return [file for file in files if _continues(file, published) or file.created > published.created]


def _taken_by_bigquery(objects: Sequence[StoredObject], published: Candidate) -> bool:
    return any(stored.uri.basename == STUB and stored.created > published.created for stored in objects)
