import time
from dataclasses import asdict
from functools import partial

import pytest
from sqlalchemy import insert

from baton.gateway.batches.records import Batch, Line, Result, Status, Usage, new_batch_id
from baton.gateway.batches.store import batches, lines
from baton.gateway.batches.store.lines import Exchange
from baton.gateway.storage.tables import batches as tables

BATCH = Batch(
    **dict.fromkeys(("tenant", "token", "endpoint", "completion_window", "input_file_id"), ""),
    id=new_batch_id(),
    priority=0,
    labels=None,
    output_lifetime_s=None,
    created_s=0,
    expires_s=time.time() + 3600,
    status=Status.IN_PROGRESS,
    total=3,
)


@pytest.fixture
async def exchange(database):
    def fill(connection):
        connection.execute(insert(tables.batches), asdict(BATCH))
        for _ in range(2):  # as when a validation is tried again
            lines.add(connection, BATCH, [Line(number, 1, '"a"', b"{}") for number in (1, 2, 5)])

    async def exchange(**offer):
        offer = Exchange(**{"wanted_bytes": 2**20} | offer)
        leased = await database.write(partial(lines.exchange, batch_id=BATCH.id, offer=offer))
        return leased and [line.number for line in leased]

    await database.write(fill)
    return exchange


async def test_a_leased_line_goes_to_nobody_else_until_it_is_released(exchange):
    assert await exchange(wanted_lines=2) == [1, 2]
    assert await exchange(wanted_lines=2) == [5]
    assert await exchange(wanted_lines=9, released=[2]) == [2]


async def test_a_lease_runs_out_unless_it_is_renewed(exchange, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(batches, "LEASE_S", 0)
        assert await exchange(wanted_lines=3) == [1, 2, 5]
    assert await exchange(wanted_lines=3, renewed=[2]) == [1, 5]


async def test_only_the_first_result_of_a_line_counts(exchange, database):
    def result(number, data):
        return Result(number, False, data, Usage(output_tokens=10))

    await exchange(results=[result(2, b"first")])
    await exchange(results=[result(1, b"first"), Result(2, True, b"second")])
    assert await exchange(results=[result(1, b"second"), result(5, b"first")]) is None
    assert await exchange(results=[result(5, b"second")]) is None
    batch = await database.read(partial(batches.get, tenant="", batch_id=BATCH.id))
    assert (batch.status, batch.completed, batch.failed) == ("finalizing", 3, 0)
    assert batch.output_tokens == 30
    read = partial(lines.results_after, batch_id=BATCH.id, is_error=False, after=0)
    assert await database.read(read) == [(1, b"first"), (2, b"first"), (5, b"first")]
