"""The four ways to say where a table's current metadata is found."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from airflow_iceberg_provider.external.audits import is_quiet
from airflow_iceberg_provider.external.choice import Tie
from airflow_iceberg_provider.external.files import published_file, read_file
from airflow_iceberg_provider.external.finding import Finding, is_other_table, is_rival, is_step_back, replaced
from airflow_iceberg_provider.external.folder import Folder
from airflow_iceberg_provider.external.patience import Patience
from airflow_iceberg_provider.external.pointer import MetadataFile, Pointer
from airflow_iceberg_provider.model.arguments import choice, flag, number, text
from airflow_iceberg_provider.model.errors import InvalidArgument, NotFound
from airflow_iceberg_provider.model.filenames import STUB, basename, is_metadata_file
from airflow_iceberg_provider.model.ids import TableId
from airflow_iceberg_provider.model.locations import bigquery_uri, without_secrets
from airflow_iceberg_provider.model.tables import MANAGED
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from pyiceberg.table import Table as IcebergTable

    from airflow_iceberg_provider.cloud.catalogs import Catalog
    from airflow_iceberg_provider.cloud.session import Cloud

log = logging.getLogger(__name__)


class NoMetadata(NotFound):
    """The source has no metadata file."""


@dataclass(frozen=True)
class SourceOptions:
    settle_time: float = 10
    follow_replaced: bool = False
    # Let a single file that is older than the pointer count as ahead of it.
    allow_rollback: bool = False
    # The properties of a pyiceberg catalog, which can hold credentials.
    catalog: Mapping[str, str] | None = field(default=None, repr=False)

    @classmethod
    def parse(
        cls, settle_time: object, on_replaced: object, allow_rollback: bool, catalog: Mapping[str, str] | None
    ) -> SourceOptions:
        follow = choice(on_replaced, "on_replaced", "fail", "follow") == "follow"
        return cls(number(settle_time, "settle_time"), follow, flag(allow_rollback, "allow_rollback"), catalog)


class Source:
    def __init__(self, cloud: Cloud, name: str, options: SourceOptions) -> None:
        self.cloud = cloud
        self.name = name
        self.options = options

    def __str__(self) -> str:
        return self.name

    def look(self, pointer: Pointer | None, now: float | None = None, in_full: bool = False) -> Finding:
        """What the source holds beyond ``pointer``. Raises if that is another table, unless told to follow it."""
        now = time.time() if now is None else now
        finding = self._find_in_full(pointer, now) if in_full else self._find(pointer, now)
        if pointer and finding.ahead and not self.options.follow_replaced:
            uuid = pointer.uuid or self._published_uuid(pointer)
            if is_other_table(finding.ahead, uuid):
                raise replaced(finding.ahead, pointer, uuid)
        return finding

    def settled(self, pointer: Pointer | None = None) -> MetadataFile | None:
        """The file beyond ``pointer``, once all that the source holds now can be trusted."""
        patience = Patience()
        while patience.waits_for(finding := self.look(pointer, patience.now), pointer):
            pass
        return finding.ahead

    def load_table(self) -> IcebergTable:
        from airflow_iceberg_provider.cloud.reader import open_table

        if (file := self.settled()) is None:
            raise self.empty()
        return open_table(self.cloud, file.uri)

    def may_hold(self, uri: GcsUri) -> bool:
        """Whether a new object there can mean a commit."""
        return True

    def empty(self) -> NoMetadata:
        return NoMetadata(
            f"No metadata file was found at {self}. Check the source; a managed table has none before its first export."
        )

    def _find(self, pointer: Pointer | None, now: float) -> Finding:
        raise NotImplementedError

    def _find_in_full(self, pointer: Pointer | None, now: float) -> Finding:
        return self._find(pointer, now)

    def _published_uuid(self, pointer: Pointer) -> str | None:
        file = published_file(self.cloud, pointer)
        return file.metadata.uuid if file and file.metadata else None

    def _unless_older(self, finding: Finding, pointer: Pointer | None) -> Finding:
        file = finding.ahead
        if file and pointer and is_step_back(file, pointer, published_file(self.cloud, pointer)):
            log.info("%s is older than %s, so it is passed over.", file.uri, pointer.uri)
            return Finding(pending=finding.pending, wait=finding.wait)
        return finding


class FolderSource(Source):
    def __init__(self, cloud: Cloud, uri: GcsUri, options: SourceOptions) -> None:
        super().__init__(cloud, str(uri.folder), options)
        # The second serves a table that is itself called metadata, or one with its own write.metadata.path.
        places = [uri / "metadata/", uri.folder]
        self._folders = [Folder(cloud.storage, place) for place in places[:: -1 if uri.basename == "metadata" else 1]]

    def may_hold(self, uri: GcsUri) -> bool:
        return any(folder.holds(str(uri)) for folder in self._folders)

    def _find_in_full(self, pointer: Pointer | None, now: float) -> Finding:
        """Narrow ranges miss a long jump in the numbering, and a new table whose first files are gone."""
        finding = self._find(pointer, now)
        stuck = pointer and finding == Finding() and is_quiet(pointer.modified, now)
        return self._find(pointer, now, in_full=True) if stuck else finding

    def _find(self, pointer: Pointer | None, now: float, in_full: bool = False) -> Finding:
        own = [folder for folder in self._folders if pointer and folder.holds(pointer.uri)]
        for folder in own or self._folders:
            if finding := folder.look(pointer, self.options.settle_time, now, in_full):
                return finding if own else self._unless_older(finding, pointer)
        return Finding(empty=True)


class FileSource(Source):
    def may_hold(self, uri: GcsUri) -> bool:
        return str(uri) == self.name

    def _find(self, pointer: Pointer | None, now: float) -> Finding:
        file = read_file(self.cloud, self.name, pointer)
        if file is None:
            # A late event can name a file that its writer has since deleted.
            late = pointer and is_step_back(MetadataFile(self.name, False), pointer, None)
            return Finding(empty=self.options.allow_rollback or not late)
        if pointer and pointer.is_at(file.uri, file.generation, file.created):
            return Finding()
        finding = Finding(file, file.created)
        if pointer is None or self.options.allow_rollback:
            return finding
        if is_rival(file, pointer) and not pointer.confirmed and published_file(self.cloud, pointer):
            raise Tie(
                f"{file.uri} has the same version as {pointer.uri}, and only one of them was committed. "
                "If it was the first, set allow_rollback=True."
            )
        return self._unless_older(finding, pointer)


class BigQuerySource(Source):
    """A managed table's exports, or the pointer of a BigLake metastore table."""

    def __init__(self, cloud: Cloud, table: TableId, options: SourceOptions) -> None:
        super().__init__(cloud, str(table), options)
        self._table = table

    def _find(self, pointer: Pointer | None, now: float) -> Finding:
        table = self.cloud.bigquery.get_table(self._table)
        if table.kind == MANAGED:
            exports = Folder(self.cloud.storage, table.storage_uri / "metadata/")
            return replace(exports.look(pointer, self.options.settle_time, now) or Finding(empty=True), managed=table)
        uri = bigquery_uri(table.metadata_location)
        if pointer and pointer.uri == uri:
            return Finding()
        if (file := read_file(self.cloud, uri)) is None:
            if self.cloud.bigquery.get_table(self._table).resource["etag"] != table.resource["etag"]:
                return self._find(pointer, now)
            raise NotFound(f"{table.id} names the metadata file {uri}, which does not exist. Restore the file.")
        return Finding(MetadataFile(uri, True, file.metadata, file.generation, file.created), file.created)


class CatalogSource(Source):
    @cached_property
    def _catalog(self) -> Catalog:
        from airflow_iceberg_provider.cloud.catalogs import Catalog

        return Catalog(self.cloud, dict(self.options.catalog or {}))

    def load_table(self) -> IcebergTable:
        return self._catalog.load_table(self.name)

    def _find(self, pointer: Pointer | None, now: float) -> Finding:
        location, metadata = self._catalog.current(self.name)
        uri = bigquery_uri(location)
        return (
            Finding()
            if pointer and pointer.uri == uri
            else Finding(MetadataFile(uri, True, metadata), metadata.updated)
        )


def parse_source(cloud: Cloud, value: object, options: SourceOptions) -> Source:
    source = text(value, "source")
    scheme = re.match(r"(\w+)://", source)
    if scheme is None:
        if options.catalog is None:
            raise InvalidArgument(
                f"source={source[:200]!r} is no URI. Write gs://bucket/table, the URI of a metadata file or "
                "bigquery://project/dataset/table, or set catalog_conn_id for a name in a catalog."
            )
        return CatalogSource(cloud, source, options)
    if scheme[1].lower() == "bigquery":
        path = source[scheme.end() :].rstrip("/")
        # With one slash or none, the path is a table's name in any of its other spellings.
        name = f"bigquery://{path}" if path.count("/") == 2 else path if "." in path else path.replace("/", ".", 1)
        return BigQuerySource(cloud, TableId.parse(name, cloud.project, "source"), options)
    if is_metadata_file(source):
        if basename(source) == STUB:
            raise InvalidArgument(f"{source} is BigQuery's placeholder, not Iceberg metadata. Give the table's folder.")
        return FileSource(cloud, bigquery_uri(source), options)
    if scheme[1].lower() not in ("gs", "gcs"):
        raise InvalidArgument(
            f"source={without_secrets(source)!r} is not in Cloud Storage, so it cannot be listed. "
            "For a table on S3 or Azure, give its catalog or one metadata file."
        )
    return FolderSource(cloud, GcsUri.parse(source, "source"), options)
