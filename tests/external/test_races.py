"""Writers and refreshers in a seeded order, interleaved between any two requests of the real code."""

import random
from contextlib import suppress

import pytest

from airflow_iceberg_provider.cloud import retry
from airflow_iceberg_provider.external import listing
from airflow_iceberg_provider.model.errors import NoMetadata, VersionTie


class World:
    """Writers commit, lose races, crash and delete old files. Rival refreshes run between a refresh's requests."""

    def __init__(self, sandbox, table, refresh, rng):
        self.sandbox, self.table, self.refresh, self.rng = sandbox, table, refresh, rng
        self.deletes_old_files = rng.random() < 0.4
        self.racing = []
        self.depth = 0

    def write(self):
        if self.table.scheme != "catalog":
            self.table.commit()
        elif not self.racing or self.rng.random() < 0.3:
            self.racing.append((self.table.version, self.table.write()))
        else:
            base, uri = self.racing.pop(self.rng.randrange(len(self.racing)))
            if self.rng.random() < 0.1:
                return
            if base == self.table.version:
                self.table.accept(uri)
            else:
                self.sandbox.delete(uri)
        if self.deletes_old_files:
            for uri in set(self.table.log[:-3]) & set(self.sandbox.list(self.table.folder)):
                self.sandbox.delete(uri)

    def run_refresh(self):
        self.depth += 1
        if self.rng.random() < 0.1:
            self.sandbox.inject("tables.patch", after=self.rng.random() < 0.5)
        if self.rng.random() < 0.25:
            # A late event, perhaps for a file that has since been deleted.
            with suppress(NoMetadata):
                self.refresh(self.rng.choice(self.table.log))
        else:
            with suppress(VersionTie):
                self.refresh()
        self.depth -= 1

    def interrupt(self):
        while self.depth and self.rng.random() < 0.3:
            self.write()
        if self.depth in (1, 2) and self.rng.random() < 0.12 / self.depth**2:
            self.run_refresh()


@pytest.mark.parametrize("seed", range(12))
def test_the_pointer_never_goes_back_and_ends_on_the_last_commit(
    monkeypatch, sandbox, writer, refresh, external, waits, seed
):
    rng = random.Random(seed)
    table = writer(["catalog", "hadoop", "catalog", "export"][seed % 4], version=rng.choice([0, 295, 99_995]))
    table.commit()
    world, call = World(sandbox, table, refresh, rng), retry.call
    monkeypatch.setattr(retry, "call", lambda *request: (world.interrupt(), call(*request))[1])
    monkeypatch.setattr(listing, "in_parallel", map)
    for _ in range(8):
        world.write()
        world.run_refresh()
    table.commit()
    last = table.commit()
    refresh()

    applied = [r for r in sandbox.requests if r.operation in ("tables.insert", "tables.patch") and r.status == 200]
    pointers = [request.json["externalDataConfiguration"]["sourceUris"][0] for request in applied]
    committed = [table.log.index(uri) for uri in pointers if uri in table.log]
    assert len(set(committed)) > 2
    assert committed == sorted(committed)
    assert external.uri == last
