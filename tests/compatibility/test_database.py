"""A database with the first schema still opens, and all that it holds can be used."""

import contextlib
import json
import sqlite3
from pathlib import Path

import openai
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from baton.gateway.storage.errors import DatabaseUnavailable
from baton.gateway.storage.tables import all_tables
from tests.support.cluster import Cluster, wait_until
from tests.support.databases import opened

FIRST_SCHEMA = Path(__file__).with_name("schema_0001.sql")


def restore(path, changes="") -> str:
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA synchronous = OFF; {FIRST_SCHEMA.read_text()} {changes}")
    return f"sqlite:///{path}"


def differences(connection):
    return compare_metadata(MigrationContext.configure(connection), all_tables())


async def test_the_first_schema_is_migrated_to_the_present_one(tmp_path):
    async with opened(restore(tmp_path / "first.db")) as database:
        assert await database.read(differences) == [], "a change of the tables needs a migration"


async def test_not_a_byte_of_a_newer_database_changes(tmp_path):
    path = tmp_path / "newer.db"
    url = restore(path, "UPDATE alembic_version SET version_num = '9999';")
    before = path.read_bytes()
    async with opened(url) as database:
        for attempt in (database.read, database.write):
            with pytest.raises(DatabaseUnavailable):
                await attempt(differences)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_its_files_responses_and_usage_are_read_and_its_batch_goes_on(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add("decode", mixed=True, toy_step_ms=0)
        gateway = cluster.add_gateway(database=restore(tmp_path / "first.db"))
        cluster.wait_ready()
        as_acme = {"api_key": "-", "default_headers": {"X-Baton-Tenant": "acme"}}
        sdk = openai.OpenAI(base_url=f"{gateway.url}/v1", **as_acme)

        def custom_ids(file_id):
            lines = sdk.files.content(file_id).text.split("\n")
            return [json.loads(line)["custom_id"] for line in lines if line]

        day = sdk.get("/usage?until=2026-12-30", cast_to=object)["data"][-1]
        assert day["day"] == "2026-12-30" and day["output_tokens"] >= 11
        running, done = sdk.batches.list()
        assert (done.status, done.metadata) == ("completed", {"name": "done.jsonl"})
        assert custom_ids(done.input_file_id) == ["line-1", "line-2"]
        assert custom_ids(done.error_file_id) == ["line-2"]
        second = sdk.responses.retrieve("resp_second")
        third = sdk.responses.create(input="a", max_output_tokens=1, previous_response_id=second.id)
        assert second.previous_response_id == "resp_first"
        assert third.usage.input_tokens > second.usage.input_tokens
        output_id = wait_until(
            lambda: sdk.batches.retrieve(running.id).output_file_id, "the batch", timeout_s=150
        )
        assert custom_ids(output_id) == ["line-1", "line-2"]
