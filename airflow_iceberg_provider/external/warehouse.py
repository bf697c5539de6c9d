"""Finding the Iceberg tables under a prefix, without listing their data files."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow_iceberg_provider.cloud.parallel import in_parallel
from airflow_iceberg_provider.external.windows import EVERYTHING
from airflow_iceberg_provider.model.arguments import text
from airflow_iceberg_provider.model.datasets import Selection
from airflow_iceberg_provider.model.errors import IcebergError, InvalidArgument, NotFound, Refused
from airflow_iceberg_provider.model.filenames import is_metadata_file
from airflow_iceberg_provider.model.locations import without_secrets
from airflow_iceberg_provider.model.uris import GcsUri

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.storage import Storage

# Folders between the prefix and a table's metadata folder: catalog, namespace, nested namespace and table.
MAX_DEPTH = 4
TRINO_SUFFIX = "-[0-9a-f]{32}"


@dataclass(frozen=True)
class Warehouse:
    prefix: GcsUri
    selection: Selection

    @classmethod
    def parse(cls, source: object, include: object, exclude: object) -> Warehouse:
        given = text(source, "source")
        if not re.match(r"(?i)gc?s://", given) or is_metadata_file(given):
            raise InvalidArgument(
                f"For a whole dataset, source must be a folder such as gs://bucket/warehouse, "
                f"not {without_secrets(given)!r}."
            )
        return cls(GcsUri.parse(given, "source").folder, Selection.parse(include, exclude))

    def name(self, folder: GcsUri) -> str:
        """``sales.db/orders/`` is ``sales_orders``. Hive adds .db to a namespace, and Trino a uuid to a table."""
        parts = (re.sub(rf"\.db$|{TRINO_SUFFIX}$", "", part) for part in self._path(folder).split("/"))
        return re.sub(r"[^\w-]", "_", "_".join(parts))

    def takes(self, folder: GcsUri) -> bool:
        return self.selection.takes(self.name(folder), self._path(folder))

    def table_of(self, file: GcsUri) -> GcsUri | None:
        """The folder of the table that a metadata file would belong to."""
        folder = file.parent.parent
        inside = file.bucket == self.prefix.bucket and folder.name.startswith(self.prefix.name)
        if not inside or file.parent.basename != "metadata" or folder == self.prefix:
            return None
        parts = self._path(folder).split("/")
        return folder if len(parts) <= MAX_DEPTH and all(map(_may_hold_tables, parts)) and self.takes(folder) else None

    def discover(
        self, storage: Storage, limit: int, is_known: Callable[[GcsUri], bool] = lambda _: False
    ) -> dict[str, GcsUri | IcebergError]:
        """Each chosen table's folder by name. ``is_known`` can vouch for a folder, which saves a request."""

        def visit(folder: GcsUri, deeper: bool) -> list[GcsUri] | IcebergError | None:
            """``None`` for a table, and otherwise the folders inside."""
            try:
                if is_known(folder) or _is_table(storage, folder):
                    return None
                return _subfolders(storage, folder) if deeper else []
            except IcebergError as error:
                return error

        if _is_table(storage, self.prefix):
            raise InvalidArgument(f"{self.prefix} is one table, not a folder of tables. Give the folder above it.")
        found: dict[str, list[GcsUri]] = {}
        unreadable: dict[str, IcebergError] = {}
        level = _subfolders(storage, self.prefix)
        for depth in range(1, MAX_DEPTH + 1):
            outcomes = in_parallel(lambda folder: visit(folder, depth < MAX_DEPTH), level, limit)  # noqa: B023
            for folder, outcome in zip(level, outcomes, strict=True):
                if outcome is None and self.takes(folder):
                    found.setdefault(self.name(folder), []).append(folder)
                # It may be a namespace, whose tables an include pattern would take.
                elif isinstance(outcome, IcebergError) and not self._excludes(folder):
                    unreadable[self.name(folder)] = outcome
            level = [inner for outcome in outcomes if isinstance(outcome, list) for inner in outcome]
        return {
            name: folders[0] if len(folders) == 1 else clash(name, folders) for name, folders in found.items()
        } | unreadable

    def empty(self) -> NotFound:
        chosen = "" if self.selection == Selection() else " that include and exclude let through"
        return NotFound(f"{self.prefix} holds no Iceberg table{chosen}, up to {MAX_DEPTH} folders down. Check source.")

    def _excludes(self, folder: GcsUri) -> bool:
        return not Selection(exclude=self.selection.exclude).takes(self.name(folder), self._path(folder))

    def _path(self, folder: GcsUri) -> str:
        return folder.name.removeprefix(self.prefix.name).rstrip("/")


def clash(name: str, folders: list[GcsUri]) -> Refused:
    return Refused(
        f"{' and '.join(map(str, folders))} would share the table name {name}. "
        "Leave one out by its path with exclude, or refresh it by itself."
    )


def _is_table(storage: Storage, folder: GcsUri) -> bool:
    files = storage.objects(folder / "metadata/", glob=EVERYTHING.glob, shallow=True, page_size=1)
    return next(files, None) is not None


def _subfolders(storage: Storage, folder: GcsUri) -> list[GcsUri]:
    inner = [uri for page in storage.pages(folder, shallow=True) for uri in page.folders]
    return [uri for uri in inner if uri == uri.folder and uri != folder and _may_hold_tables(uri.basename)]


def _may_hold_tables(name: str) -> bool:
    # Partitions, and engines' own folders.
    return "=" not in name and not name.startswith((".", "_delta_log", "_temporary"))
