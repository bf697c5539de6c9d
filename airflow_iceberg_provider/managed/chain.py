"""The chain of job ids that makes a write happen once: its names, its labels and its rules.

Each step of a task instance owns the ids ``<prefix>_<dag>_<task>_<digest>_<step>_<n>``. An id is known before its job
is sent, and BigQuery refuses a used id, so a retry finds the job instead of repeating it. Ids and labels outlive
releases: a job submitted by one release must be found, and judged the same, by every later one.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from airflow_iceberg_provider.model.jobs import Attempt, Job, plain
from airflow_iceberg_provider.model.sql import is_script

RUN_START, MAX_TRIES, TRY_NUMBER = "iceberg-run-start", "iceberg-max-tries", "iceberg-try"
# A digest of the SQL and settings.
WORK = "iceberg-work"
# On a job that does nothing: the position of the older generation's job whose result this generation took.
ADOPTS = "iceberg-adopts"

MAX_RESUBMITS = 5

_TRANSIENT_REASONS = {"backendError", "internalError", "rateLimitExceeded"}
_TRANSIENT_REASONS |= {"jobBackendError", "jobInternalError", "jobRateLimitExceeded"}
# Conflicts come with the reason invalidQuery, so only their words identify them.
_CONFLICTS = ("due to concurrent update", "Too many DML statements outstanding", "has been queued for too long")


class Move(Enum):
    SUBMIT = auto()
    RESUBMIT = auto()
    WAIT = auto()
    CANCEL_AND_WAIT = auto()
    ADOPT = auto()
    FAIL = auto()
    FAIL_FOR_GOOD = auto()
    GIVE_WAY = auto()


def job_id(prefix: str, attempt: Attempt, step: str, position: int) -> str:
    names = "_".join(plain(name, 100) for name in (prefix, attempt.dag_id, attempt.task_id))
    return f"{names}_{attempt.digest}_{step}_{position}"


def attempt_labels(attempt: Attempt) -> dict[str, str]:
    return {
        # The stock operators' keys, so that cost reports keep working.
        "airflow-dag": plain(attempt.dag_id, 63).lower(),
        "airflow-task": plain(attempt.task_id, 63).lower(),
        RUN_START: str(attempt.run_start),
        MAX_TRIES: str(attempt.max_tries),
        TRY_NUMBER: str(attempt.try_number),
    }


def generation(job: Job) -> tuple[int, int]:
    return int(job.labels.get(RUN_START, 0)), int(job.labels.get(MAX_TRIES, 0))


def order(job: Job) -> tuple[int, int]:
    return int(job.labels.get(RUN_START, 0)), int(job.labels.get(TRY_NUMBER, 0))


def last_job(chain: Sequence[Job]) -> Job:
    # Usually the final one, but BigQuery forgets jobs after six months, and an early slot is then used again.
    return max(reversed(chain), key=order)


def submitted(chain: Sequence[Job], attempt: Attempt) -> int:
    return sum(order(job) == attempt.order for job in chain)


def next_move(chain: Sequence[Job], attempt: Attempt) -> Move:
    """What ``attempt`` does about a step whose jobs so far are ``chain``."""
    if not chain:
        return Move.SUBMIT
    last = last_job(chain)
    ours = generation(last) == attempt.generation
    if order(last) > attempt.order:
        return Move.GIVE_WAY
    if ours and ADOPTS in last.labels:
        return Move.ADOPT
    if not last.done:
        return Move.WAIT if ours else Move.CANCEL_AND_WAIT
    if not ours:
        return Move.SUBMIT
    if not last.failed:
        return Move.ADOPT
    if last.children or is_script(last.sql):
        return Move.FAIL_FOR_GOOD
    if order(last) < attempt.order:
        return Move.SUBMIT
    transient = last.error_reason in _TRANSIENT_REASONS or any(words in last.error_message for words in _CONFLICTS)
    return Move.RESUBMIT if transient and submitted(chain, attempt) <= MAX_RESUBMITS else Move.FAIL
