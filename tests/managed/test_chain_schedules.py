"""The real job runner under random schedules. Each process is a greenlet that can be paused at any request."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from greenlet import greenlet

from airflow_iceberg_provider.managed import chain
from airflow_iceberg_provider.managed.runner import JobRunner, StillRunning
from airflow_iceberg_provider.managed.work import Work
from airflow_iceberg_provider.model.errors import AlreadyExists, IcebergError, Unavailable
from airflow_iceberg_provider.model.jobs import Attempt, Job


class World:
    """BigQuery's job table, and the Airflow that retries and clears one task."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sql = self.random.choice(["INSERT t VALUES (1)", "INSERT t VALUES (1); INSERT t VALUES (2)"])
        self.jobs, self.cancelled, self.processes, self.successes = {}, set(), [], []
        self.unfinished_at_clear = {}
        self.attempt = Attempt("", "dag", "run", "task", -1, 1, 3, 1)
        self.stormy = True
        self.start()

    def pause(self, *_):
        greenlet.getcurrent().parent.switch()

    def chance(self, probability):
        return self.stormy and self.random.random() < probability

    def find_job(self, ref):
        self.pause()
        if self.chance(0.05):
            raise Unavailable("The poll failed.")
        newest = ref == next(reversed(self.jobs), None)
        return None if newest and self.chance(0.15) else self.jobs.get(ref)

    def insert_job(self, ref, configuration, upload):
        self.pause()
        if ref in self.jobs:
            raise AlreadyExists("Duplicate job.")
        job = Job(ref, labels=configuration["labels"], sql=configuration["query"]["query"])
        assert job.sql != self.sql or all(other.done for other in self.writes()), "two writes overlap"
        self.jobs[ref] = job
        self.pause()
        if self.chance(0.25):
            raise self.random.choice([Unavailable, AlreadyExists])("The reply was lost.")
        return job

    def cancel_job(self, ref):
        self.pause()
        self.cancelled.add(ref)

    def writes(self):
        return [job for job in self.jobs.values() if job.sql == self.sql]

    def start(self):
        attempt, patience = self.attempt, self.random.choice([None, 0])

        def process():
            awaited = ()
            cloud = SimpleNamespace(bigquery=self, project="p", location=None)
            while True:
                runner = JobRunner(cloud, attempt, patience=patience, awaited=awaited, sleep=self.pause)
                try:
                    with suppress(IcebergError):
                        job = runner.run("write", "US", lambda: Work.query(self.sql))
                        runner.run("export", "US", lambda: Work.query("EXPORT"))
                        self.successes.append((attempt, job))
                    return
                except StillRunning as running:
                    awaited = running.jobs

        self.processes.append(greenlet(process))

    def next_try(self, clear):
        old = self.attempt
        self.attempt = replace(old, try_number=old.try_number + 1)
        if clear:
            self.attempt = self.random.choice(
                [
                    replace(self.attempt, max_tries=old.try_number + 3),
                    replace(self.attempt, max_tries=old.try_number + 3, run_start=old.run_start + 1),
                    # The run was deleted and made again.
                    replace(old, run_start=old.run_start + 1, max_tries=3, try_number=1),
                ]
            )
            finished = {job.ref for job in self.jobs.values() if job.done}
            self.unfinished_at_clear[self.attempt.generation] = lambda job: job.ref not in finished
        # The old process has crashed, or lives on as a zombie.
        if self.processes and self.chance(0.5):
            self.processes.pop()
        self.start()

    def tick(self):
        running = [job for job in self.jobs.values() if not job.done]
        if running and self.random.random() < 0.15:
            job = self.random.choice(running)
            reason = self.random.choice(["backendError", "invalidQuery"]) if self.chance(0.3) else ""
            reason = "stopped" if job.ref in self.cancelled and self.chance(0.5) else reason
            self.jobs[job.ref] = replace(job, done=True, error_reason=reason)
        elif self.chance(0.08):
            self.next_try(clear=self.chance(0.35))
        elif self.processes:
            self.random.choice(self.processes).switch()
            self.processes = [process for process in self.processes if not process.dead]

    def settle(self):
        self.stormy = False
        while self.processes or not all(job.done for job in self.jobs.values()):
            self.tick()


@pytest.mark.parametrize("batch", range(4))
def test_each_generation_writes_at_most_once_and_a_clear_writes_again(batch, caplog):
    caplog.set_level("ERROR", "airflow_iceberg_provider")
    seen = Counter()
    for seed in range(batch * 150, (batch + 1) * 150):
        world = World(seed)
        for _ in range(200):
            world.tick()
        world.settle()

        applied = Counter(chain.generation(job) for job in world.writes() if not job.failed or ";" in job.sql)
        assert max(applied.values(), default=0) <= 1, seed
        results = {(attempt.generation, job.ref) for attempt, job in world.successes}
        assert len(results) == len(dict(results)), seed
        for attempt, job in world.successes:
            assert job.sql == world.sql, seed
            assert not job.failed, seed
            if chain.generation(job) != attempt.generation:
                assert world.unfinished_at_clear[attempt.generation](job), seed
                assert attempt.generation not in applied, seed
                seen["adopted across a clear"] += 1
            seen["adopted by a retry"] += chain.order(job) != attempt.order

        before = len(world.writes())
        world.next_try(clear=True)
        world.settle()
        assert [job.failed for job in world.writes()[before:]] == [False], seed
        assert world.successes[-1][0] == world.attempt
    assert min(seen["adopted across a clear"], seen["adopted by a retry"]) > 0
