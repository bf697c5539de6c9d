"""Stopping when asked to."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

INTERRUPTED = 130


def _stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


def interrupt_on_signals() -> None:
    """Treat every request to stop like Ctrl-C, and let no second one cut the clean-up short."""
    numbers = _stop_signals()

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)


def exit_on_signals(clean_up: Callable[[], None]) -> None:
    """For a process that runs tasks: Airflow replaces signal handlers, and catches what they raise.

    Call it before any other thread starts.
    """
    numbers = _stop_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def wait() -> None:
        signal.sigwait(numbers)
        clean_up()
        os._exit(INTERRUPTED)

    threading.Thread(target=wait, daemon=True).start()
