"""Reading arguments as people type them, and as templates render them."""

from __future__ import annotations

from collections.abc import Iterable

from airflow_iceberg_provider.model.errors import InvalidArgument


def text(value: object, argument: str) -> str:
    """A required string, without the blanks or byte order mark around it."""
    cleaned = value.lstrip("\ufeff").strip() if isinstance(value, str) else ""
    if not cleaned:
        raise InvalidArgument(f"{argument} must be a non-empty string, not {value!r}.")
    return cleaned


def texts(value: object, argument: str) -> tuple[str, ...]:
    """One string or several, in order and without repeats. ``None`` is none."""
    if value is None:
        return ()
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(dict.fromkeys(text(item, argument) for item in values))


def choice(value: object, argument: str, *options: str) -> str:
    """One of ``options``, in any letter case."""
    chosen = str(value).strip().lower()
    if chosen not in options:
        raise InvalidArgument(f"{argument} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return chosen


def number(value: object, argument: str, minimum: float = 0) -> float:
    """A number of at least ``minimum``."""
    try:
        if (parsed := float(str(value))) >= minimum:
            return parsed
    except ValueError:
        pass
    raise InvalidArgument(f"{argument} must be a number of at least {minimum:g}, not {value!r}.")
