"""A real PostgreSQL: the tests that ran on SQLite, and what happens when it dies or hangs."""

import asyncio
import json
import uuid

import openai
import psycopg
import pytest
from sqlalchemy import MetaData, Table, create_engine

from baton.gateway import ApiSettings
from baton.gateway.storage import schema
from baton.gateway.storage.location import find_backend
from baton.gateway.storage.responses import ResponseStore
from tests.baton.gateway.files.test_routes import *  # noqa: F403
from tests.baton.gateway.responses.test_storing import *  # noqa: F403
from tests.baton.gateway.responses.test_storing import create
from tests.baton.gateway.storage.test_database import *  # noqa: F403
from tests.baton.gateway.storage.test_files import *  # noqa: F403
from tests.compatibility.test_database import differences, restore
from tests.support.databases import PASSWORD, PostgresServer, opened
from tests.support.rigs.server_rig import until

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("postgres")]


@pytest.fixture(scope="module")
def server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def database_url(server):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {name}")
    return f"{server.url}?options=-csearch_path%3D{name}"


@pytest.mark.parametrize(("fault", "repair"), [("kill", "start"), ("freeze", "thaw")])
async def test_the_rest_is_served_while_it_is_away_and_it_is_used_again_by_itself(
    server, stored, worker, caplog, fault, repair
):
    caplog.set_level("DEBUG", "baton")
    sdk = (await stored.gateway()).acme
    before = await create(sdk)
    await asyncio.to_thread(getattr(server, fault))
    try:
        assert (await create(sdk)).store is False
        for _ in range(2):
            with pytest.raises(openai.InternalServerError, match="database cannot be used") as got:
                await sdk.files.list()
            assert got.value.status_code == 503 and PASSWORD not in got.value.message
        late = (await stored.gateway()).acme
        assert (await create(late)).store is False
    finally:
        await asyncio.to_thread(getattr(server, repair))

    async def both_store():
        return (await create(sdk)).store and (await create(late)).store

    await until(both_store)
    assert (await create(late, previous_response_id=before.id)).store
    assert "works again" in caplog.text and PASSWORD not in caplog.text


async def test_a_restart_between_two_requests_is_not_noticed(server, stored, monkeypatch):
    monkeypatch.setattr("baton.gateway.storage.database.CHECK_S", 3600)
    monkeypatch.setattr("baton.gateway.storage.sweeper.SWEEP_S", 3600)
    sdk = (await stored.gateway()).acme
    file = await sdk.files.create(file=b"kept", purpose="batch")
    await asyncio.to_thread(server.kill)
    await asyncio.to_thread(server.start)
    assert (await sdk.files.content(file.id)).content == b"kept"


async def test_a_wrong_password_is_named_and_not_shown(stored, database_url, caplog):
    caller = await stored.gateway(database=database_url.replace(PASSWORD, "hunter2"))
    with pytest.raises(openai.InternalServerError, match="password authentication failed") as got:
        await caller.acme.files.list()
    assert "cannot be used" in caplog.text and "hunter2" not in caplog.text + got.value.message


async def test_the_rows_of_the_first_schema_are_kept_by_its_migrations(database_url, tmp_path):
    source, first = create_engine(restore(tmp_path / "first.db")), MetaData()
    first.reflect(source, only=lambda name, _: name != schema.VERSION_TABLE)
    target = find_backend(database_url, ()).engine
    with source.connect() as reading, target.begin() as writing:
        schema.migrate(writing, 1)
        for table in first.sorted_tables:
            rows = reading.execute(table.select()).mappings().all()
            assert rows, table.name
            writing.execute(Table(table.name, MetaData(), autoload_with=writing).insert(), rows)
    target.dispose()
    async with opened(database_url) as database:
        assert await database.read(differences) == []
        stored = await ResponseStore(database, ApiSettings()).response("acme", "resp_second")
    assert json.loads(stored)["previous_response_id"] == "resp_first"
