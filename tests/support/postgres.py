"""A private, throwaway PostgreSQL server on loopback."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg2

# Nothing in this database needs to survive a crash.
SETTINGS = ("fsync=off", "synchronous_commit=off", "full_page_writes=off", "jit=off", "max_connections=300")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def programs():
    """The folder of the server's programs. Debian keeps them off PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not found:
        raise RuntimeError("PostgreSQL's initdb is neither on PATH nor in /usr/lib/postgresql. Install the server.")
    return Path(found).resolve().parent


@contextmanager
def postgres():
    """Gives the URL of an empty database."""
    with tempfile.TemporaryDirectory(prefix="airflow-iceberg-postgres-") as folder:
        password, port, log = secrets.token_hex(12), free_port(), Path(folder, "log")
        Path(folder, "password").write_text(password)
        options = {"cwd": folder, "stderr": subprocess.STDOUT, "start_new_session": True}
        # PostgreSQL refuses to run as root.
        if os.geteuid() == 0:
            options["user"] = "nobody"
            for path in (folder, Path(folder, "password")):
                shutil.chown(path, "nobody")
        create = "-D data -U airflow -A password --pwfile password -E UTF8 --no-locale --no-sync"
        serve = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", *(f"--{entry}" for entry in SETTINGS)]
        with log.open("w") as output:
            if subprocess.run([programs() / "initdb", *create.split()], stdout=output, **options).returncode:
                raise RuntimeError(f"initdb failed:\n{log.read_text()}")
            server = subprocess.Popen([programs() / "postgres", *serve], stdout=output, **options)
        try:
            url = f"postgresql://airflow:{password}@127.0.0.1:{port}/postgres"
            deadline = time.monotonic() + 60
            while not accepts_connections(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield url
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()


def accepts_connections(url):
    try:
        psycopg2.connect(url).close()
    except psycopg2.OperationalError:
        return False
    return True
