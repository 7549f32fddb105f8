"""Transactions and migrations. tests/integration/test_postgres.py runs these on PostgreSQL."""

import asyncio
import contextlib
import threading

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect, text

from baton.gateway.storage import schema
from baton.gateway.storage.errors import DatabaseTimeout, DatabaseUnavailable
from baton.gateway.storage.tables import all_tables
from tests.support.databases import opened


def run(statement):
    return lambda connection: connection.execute(text(statement))


def tables(connection):
    return inspect(connection).get_table_names()


async def test_the_migrations_make_the_tables_that_the_code_defines(database):
    def differences(connection):
        return compare_metadata(MigrationContext.configure(connection), all_tables())

    assert await database.read(differences) == [], "run scripts/generate_migration.py"


async def test_gateways_that_start_together_migrate_once(database_url):
    async with contextlib.AsyncExitStack() as stack:
        many = [await stack.enter_async_context(opened(database_url)) for _ in range(6)]
        assert all(await asyncio.gather(*(each.read(schema.is_current) for each in many)))


async def test_a_newer_schema_is_refused_even_by_a_gateway_that_has_it_open(database, database_url):
    await database.write(run("UPDATE alembic_version SET version_num = '9999'"))
    async with opened(database_url) as restarted:
        for each in (database, restarted):
            with pytest.raises(DatabaseUnavailable) as failure:
                await each.write(lambda _: pytest.fail("it was used"))
            assert "version 9999, which is newer" in failure.value.message


async def test_a_write_that_fails_or_is_given_up_on_leaves_nothing(database):
    go_on = threading.Event()

    def fail(connection):
        run("CREATE TABLE failed (a INTEGER)")(connection)
        raise KeyError

    def dawdle(connection):
        run("CREATE TABLE late (a INTEGER)")(connection)
        go_on.wait(60)

    with pytest.raises(KeyError):
        await database.write(fail)
    with pytest.raises(DatabaseTimeout):
        await database.write(dawdle, timeout_s=0.1)
    go_on.set()
    await database.write(run("CREATE TABLE late (a INTEGER)"))  # which waits for the other's end
    assert "failed" not in await database.read(tables)
