"""Databases for tests and benchmarks, among them a real PostgreSQL that can be killed."""

import asyncio
import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import psycopg

from baton.gateway.storage.database import Database
from baton.gateway.storage.location import find_backend
from baton_cli.local.machine import reserve_port

PROGRAMS = (Path(__file__).resolve().parents[2] / "build/tools/postgres/bin").resolve()
PASSWORD = "s3cret-of-the-test"


@contextlib.asynccontextmanager
async def opened(url):
    """A Database, as a gateway has it."""
    database = Database(find_backend(url, ()))
    watching = asyncio.create_task(database.watch())
    try:
        yield database
    finally:
        watching.cancel()
        await database.close()


class PostgresServer:
    """Runs inside its `with` block. Its methods block."""

    def __init__(self):
        assert PROGRAMS.exists(), "run `make tools`"
        self.port = reserve_port("127.0.0.1", 0)
        self.url = f"postgresql://baton:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._folder = Path(tempfile.mkdtemp(prefix="baton-postgres-"))
        self._process = None
        self._as_user = []
        if os.getuid() == 0:  # PostgreSQL refuses to run as root
            user = pwd.getpwnam("nobody")
            os.chown(self._folder, user.pw_uid, user.pw_gid)
            # Popen's own `user` needs a real fork, in which gRPC's threads can crash the child.
            ids = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}"]
            self._as_user = ["setpriv", *ids, "--clear-groups"]

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        flags = ["--username=baton", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        command = [PROGRAMS / "initdb", *flags, "--encoding=UTF8", "--locale=C", "data"]
        subprocess.run(
            self._as_user + command, check=True, stdout=subprocess.DEVNULL, cwd=self._folder
        )
        self.start()
        return self

    def __exit__(self, *_):
        if self._process:  # not SIGKILL, which would leave its shared memory behind
            self.thaw()
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
        shutil.rmtree(self._folder)

    def start(self):
        """Returns once it takes connections."""
        flags = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*self._as_user, PROGRAMS / "postgres", *flags],
                stdout=log,
                stderr=log,
                cwd=self._folder,
            )
        deadline_s = time.monotonic() + 120
        while True:
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url):
                return
            is_starting = self._process.poll() is None and time.monotonic() < deadline_s
            assert is_starting, (self._folder / "log").read_text()
            time.sleep(0.05)

    def kill(self):
        """SIGKILL, for the server and each of its processes."""
        children = self.freeze()
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._process = None
        while any(map(_is_alive, children)):
            time.sleep(0.01)

    def freeze(self):
        """Connections stay open, and nothing answers on them."""
        return self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        server = psutil.Process(self._process.pid)
        server.suspend()  # so that it starts no more
        children = server.children(recursive=True)
        for process in (*children, server):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return children


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
