"""The default database: where its file is, who can read it, and what is left in it."""

import asyncio
import contextlib
import sqlite3
import subprocess

import pytest

from baton.config.settings import SettingError
from baton.gateway import ApiSettings
from baton.gateway.storage import database as databases
from baton.gateway.storage.errors import DatabaseUnavailable
from baton.gateway.storage.files import FileStore
from baton.gateway.storage.location import default_path, find_backend
from tests.support.databases import opened
from tests.support.rigs.server_rig import until


def nothing(_):
    pass


async def test_the_file_is_made_at_its_first_use_for_its_owner_alone(stored, data_folder):
    caller = await stored.gateway(database=None)
    await caller.acme.models.list()
    assert not data_folder.exists()
    await caller.acme.files.create(file=b"x", purpose="batch")
    modes = {path.name: path.stat().st_mode & 0o777 for path in data_folder.iterdir()}
    name = f"127.0.0.1-{stored.scheduler.port}.db"
    assert modes == dict.fromkeys((name, f"{name}-wal", f"{name}-shm"), 0o600)
    assert data_folder.stat().st_mode & 0o777 == 0o700


def test_a_cluster_has_its_own_file_and_keeps_it_when_a_cell_is_added(data_folder):
    path = default_path(["127.0.0.1:2"])
    assert path == default_path(["localhost:2"]) != default_path(["127.0.0.1:1"])
    assert default_path(["unix:../../a"]).parent == data_folder
    data_folder.mkdir(parents=True)
    path.touch()
    assert default_path(["127.0.0.1:1", "127.0.0.1:2"]) == path


@pytest.mark.parametrize(
    "url",
    [
        "mysql://baton:hunter2@db/baton",
        "postgresql://baton:a@hunter2@db/baton",
        "postgresql://baton:hunter2/baton",
        "host=db password=hunter2",
        "sqlite://",
        "sqlite:///:memory:",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(SettingError, match="--database must") as refusal:
        find_backend(ApiSettings(database=url).database, ())
    assert "hunter2" not in str(refusal.value)


async def test_nothing_of_a_deleted_file_stays_on_the_disk(database, tmp_path):
    def on_disk():
        # Not in this process: closing a file would drop the locks that SQLite has on it.
        return subprocess.check_output(["cat", *tmp_path.glob("baton.db*")])

    store = FileStore(database, ApiSettings())
    async with store.writer("a") as writer:
        await writer.write(b"private " * 200_000)
        file = await writer.finish("private", "batch")
    assert b"private" in on_disk()
    await store.delete("a", file.id)
    await store.sweep()

    async def is_erased():
        await database.erase_deleted()
        return b"private" not in on_disk()

    await until(is_erased)
    assert (tmp_path / "baton.db").stat().st_size < file.size_bytes / 2


async def test_a_folder_that_becomes_writable_is_used_and_the_log_has_each_change_once(
    tmp_path, caplog
):
    caplog.set_level("INFO", "baton.gateway.storage")
    (folder := tmp_path / "folder").touch()
    async with opened(f"sqlite:///{folder}/a.db") as database:
        for _ in range(3):
            with pytest.raises(DatabaseUnavailable) as failure:
                await database.read(nothing)
        assert "cannot be written" in failure.value.message and await database.failure()
        folder.unlink()
        await database.read(nothing)
        assert await database.failure() is None
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


async def test_a_file_of_another_kind_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "notes").write_text("Some notes. " * 100)
    async with opened(f"sqlite:///{path}") as database:
        with pytest.raises(DatabaseUnavailable) as failure:
            await database.write(nothing)
    assert "not a database" in failure.value.message
    assert path.read_text() == "Some notes. " * 100


@pytest.mark.slow
async def test_while_another_program_locks_the_file_callers_are_not_kept_waiting(
    database, tmp_path, monkeypatch
):
    await database.write(nothing)
    monkeypatch.setattr(databases, "TIMEOUT_S", 1.5)

    async def is_refused_at_once():
        attempt = asyncio.ensure_future(database.write(nothing))
        await asyncio.sleep(0)
        at_once = attempt.done()
        with pytest.raises(DatabaseUnavailable):
            await attempt
        return at_once

    async def works():
        return await database.failure() is None

    with contextlib.closing(sqlite3.connect(tmp_path / "baton.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        await until(is_refused_at_once)
    await until(works)
    await database.write(nothing)
