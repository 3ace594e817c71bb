"""A private PostgreSQL cluster on loopback, started on first use and stopped when the test run ends."""

import atexit
import functools
import glob
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from codexbudget import Installation
from codexbudget.installation import DATABASE_FILE
from codexbudget.state_directory import StateDirectory
from requirement_markers import record_requirement

ENGINES = ("sqlite", "postgresql")
PASSWORD = "pg-canary-41c7"


class Cluster:
    def __init__(self, bin_directory):
        self._bin_directory, self._database_numbers = bin_directory, itertools.count()
        self.directory = Path(tempfile.mkdtemp(prefix="codexbudget-pg-"))
        # PostgreSQL refuses to run as root.
        self._user_options = (
            {"user": "nobody", "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}
        )
        (password_path := self.directory / "password").write_text(PASSWORD)
        for path in (self.directory, password_path) if self._user_options else ():
            shutil.chown(path, "nobody")
        with socket.create_server(("127.0.0.1", 0)) as free_socket:
            self.port = free_socket.getsockname()[1]
        self._run_program(
            "initdb", "--no-sync", "-U", "owner", "-A", "password", "-E", "UTF8", f"--pwfile={password_path}"
        )
        with open(self.directory / "data" / "postgresql.conf", "a") as config_file:
            config_file.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n"
            )
        self.start()

    def start(self):
        self._run_program("pg_ctl", "start", "--wait", "--timeout=120", f"--log={self.directory / 'log'}")

    def crash(self):
        """Stop the server without a checkpoint, so that the next start recovers from the log."""
        self._run_program("pg_ctl", "stop", "--mode=immediate", "--wait")

    def remove(self):
        if (self.directory / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.directory)

    def create_database(self, template="template0"):
        record_requirement("postgres")
        name = f"ledger{next(self._database_numbers)}"
        execute_sql(self.get_url("postgres"), f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.get_url(name)

    def get_url(self, name):
        return f"postgresql://owner:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def _run_program(self, program, *arguments):
        environment = {"PGDATA": str(self.directory / "data"), "PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8"}
        command = [self._bin_directory / program, *arguments]
        result = subprocess.run(
            command, env=environment, cwd=self.directory, capture_output=True, **self._user_options
        )
        assert result.returncode == 0, result.stderr


@functools.cache
def get_cluster():
    pytest.importorskip("psycopg", reason="needs the team extra")
    initdb_path = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if initdb_path is None:
        pytest.skip("needs PostgreSQL: put its initdb on PATH, or install Debian's postgresql")
    cluster = Cluster(Path(initdb_path).resolve().parent)
    atexit.register(cluster.remove)
    return cluster


def execute_sql(url, statement):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def configure_ledger_engine(engine, state):
    """Select the ledger engine of the installation in `state`, before it is set up."""
    if engine == "postgresql":
        url = get_cluster().create_database()
        StateDirectory(state).write(DATABASE_FILE, url.encode())
        with closing(Installation(state).store) as store:
            store.create()
