"""Every error that the provider raises. A message says what was found, where, and what to do."""

from __future__ import annotations


class IcebergError(Exception):
    """The root of the provider's errors. Airflow retries the task, unless a subclass says otherwise."""


class PermanentError(IcebergError):
    """No retry can mend this, so the task fails at once."""


class InvalidArgument(PermanentError):
    """An argument is malformed, contradicts another, or is past one of BigQuery's limits."""


class Refused(PermanentError):
    """Going on would lose data, or put the wrong data in a table."""


class NothingToDo(IcebergError):
    """There is no work, and the caller asked for that to skip the task."""


class JobFailed(IcebergError):
    """A BigQuery job ended without effect."""


class ServiceError(IcebergError):
    """Google refused a request."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class NotFound(ServiceError):
    """HTTP 404."""


class AlreadyExists(ServiceError):
    """HTTP 409."""


class PreconditionFailed(ServiceError):
    """HTTP 412: the resource changed after it was read."""


class AccessDenied(ServiceError):
    """HTTP 401 or 403, or no token. Not permanent, because a new grant takes a minute or more to apply."""


class Unavailable(ServiceError):
    """No answer after several tries. A write may or may not have taken effect."""
