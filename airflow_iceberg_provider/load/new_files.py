"""``only_new_files``: which listed files the table has not yet taken, and how a job adds them to its load history.

A load that runs this way is called a feed.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from airflow_iceberg_provider.cloud.parallel import in_parallel
from airflow_iceberg_provider.jobs.config import named_parameters, query_parameters
from airflow_iceberg_provider.load.casts import CHECK_FAILED, raising
from airflow_iceberg_provider.load.files import MAX_FILES, Batch, File, stat
from airflow_iceberg_provider.load.options import FileOptions, LoadOptions
from airflow_iceberg_provider.managed.history import LoadedFile, MemoryState
from airflow_iceberg_provider.model.errors import Refused
from airflow_iceberg_provider.model.jobs import digest
from airflow_iceberg_provider.model.tables import Resource, Table

if TYPE_CHECKING:
    from airflow_iceberg_provider.jobs.runner import JobRunner

log = logging.getLogger(__name__)

# How many files a feed may have to choose from.
MAX_LISTED_FILES = 2_000_000
# A request may have 10 MB. A feed's job names each file twice, and sends up to 2 MB besides for the history.
_MAX_URI_BYTES = 3_000_000
_HISTORY_PARAMETER = "loaded_files"


class Feed:
    """Chooses the files of each job, oldest first."""

    def __init__(self, jobs: JobRunner, files: FileOptions, options: LoadOptions) -> None:
        self._jobs = jobs
        self._files = files
        self._appends = options.mode == "append"
        self._max_files = MAX_FILES
        # The first of the files that were last chosen.
        self.oldest: File | None = None

    def take_at_most(self, files: int) -> None:
        """Make all further batches this small."""
        self._max_files = min(self._max_files, files)

    def choose(self, listed: Sequence[File], state: MemoryState | None) -> tuple[list[File], Batch]:
        """The files for the next job, and their batch, which has no footers yet.

        A listing gives no checksum for a file under a customer-managed key. Such a file is looked up if its generation
        is new.
        """
        cloud = self._jobs.cloud
        listing = digest([(str(file), file.checksum or file.generation) for file in listed])
        if not listed or (state and listing in state.listings):
            log.info("None of the %d files is new.", len(listed))
            return [], Batch()
        loaded = state.loaded(self._jobs, [str(file) for file in listed]) if state else {}
        new = [file for file in listed if str(file) not in loaded]
        # The listing may be older than the history, so these are looked up again.
        differing = [
            file
            for file in listed
            if (was := loaded.get(str(file))) and file.generation != was[0] and file.checksum != was[1]
        ]
        current = in_parallel(lambda file: stat(cloud, file), differing)
        rewritten = [file for file in current if file and file.checksum != loaded[str(file)][1]]
        if rewritten and state and self._appends:
            raise Refused(
                f"{rewritten[0]} was written again, with other content, after {state.memory.table} had loaded it. An "
                "append would leave its old rows beside the new ones, so nothing was loaded. Name it in exclude_files, "
                f"or delete its old rows and its row in {state.memory.history}. {len(rewritten):,} files are like it."
            )
        log.info("%d of the %d files are new.", len(new) + len(rewritten), len(listed))
        waiting = sorted(new + rewritten, key=lambda file: file.created)
        sizes = accumulate(len(json.dumps(str(file))) for file in waiting[: self._max_files])
        taken = sum(size <= _MAX_URI_BYTES for size in sizes)
        has_more, self.oldest = len(waiting) > taken, next(iter(waiting), None)
        files = in_parallel(lambda file: file if file.checksum else stat(cloud, file) or file, waiting[:taken])
        return files, Batch((), bool(rewritten), has_more, None if has_more or differing else listing)

    def transaction(self, table: Table, state: MemoryState, batch: Batch) -> tuple[list[str], list[str]]:
        """The statements before the write, which check that the batch is still new, and those that then record it."""
        before = state.begin(as_planned=True)
        if self._appends and not state.history_started and self._files.created_after is None:
            refusal = (
                f"{CHECK_FAILED}{table.id} has rows but no load history, so it is not known which files it "
                "has. Set files_created_after to a time after those files were written."
            )
            rows = f"SELECT 1 FROM {table.id.sql} AS t WHERE {table.every_partition('t') or 'TRUE'}"
            before.append(f"IF EXISTS({rows}) THEN {raising(refusal)}; END IF")
        return before, state.record(_HISTORY_PARAMETER, replacing=batch.replaces, listing=batch.listing)

    def settings(self, batch: Batch) -> Resource:
        """The job settings that give ``transaction`` the history's new rows."""
        files = (LoadedFile(str(f.file), f.file.generation or 0, f.file.checksum, f.rows) for f in batch.footers)
        return named_parameters(query_parameters({_HISTORY_PARAMETER: [file._asdict() for file in files]}))
