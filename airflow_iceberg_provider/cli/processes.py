"""Child processes that end, with all their descendants, when the command does."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from airflow_iceberg_provider.model.errors import IcebergError


class AirflowProcesses:
    """Runs ``airflow`` commands, each in a session of its own and with its output in ``<home>/<command>.log``."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._started: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, command: str, *arguments: str) -> None:
        with self._log(command).open("wb") as log:
            self._started[command] = subprocess.Popen(
                [sys.executable, "-m", "airflow", command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._home,
                start_new_session=True,
            )

    def run(self, command: str, *arguments: str) -> None:
        self.start(command, *arguments)
        if self._started[command].wait():
            raise self._ended(command)
        del self._started[command]

    def require_running(self) -> None:
        for command, process in self._started.items():
            if process.poll() is not None:
                raise self._ended(command)

    def close(self) -> None:
        # Killed outright, since their home is about to be deleted. Repeatedly, since one may fork as it dies.
        while members := self._members():
            for member in members:
                with suppress(psutil.Error):
                    member.kill()
            time.sleep(0.05)
        for process in self._started.values():
            process.wait()

    def _members(self) -> set[psutil.Process]:
        """A task may be orphaned or open its own session, so both sessions and parentage are followed."""
        sessions = {process.pid for process in self._started.values()}
        members: set[psutil.Process] = set()
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                    members |= {process, *process.children(recursive=True)}
        return members

    def _log(self, command: str) -> Path:
        return self._home / f"{command}.log"

    def _ended(self, command: str) -> IcebergError:
        last_lines = "\n".join(self._log(command).read_text(errors="replace").splitlines()[-20:])
        status = self._started[command].returncode
        return IcebergError(f"`airflow {command}` ended with status {status}. Its last lines:\n{last_lines}")
