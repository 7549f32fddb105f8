"""The KV service over real gRPC, with the test in the place of the step loop."""

import asyncio

import grpc
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from baton.net.channels import open_channel
from baton.v1 import kv_pb2
from baton.v1.kv_pb2_grpc import KvServiceStub
from baton.worker import Sequence
from tests.support.fakes.worker_script import SECRET, place
from worker_runtime.memory import KvMemory
from worker_runtime.toy.pool import ToyPool
from worker_runtime.transfer.server import KvServer
from worker_runtime.transfer.service import KvService

GOOD = {"attempt": 1, "secret": SECRET, "start": 0, "end": 40, "weights": "w", "block_bytes": 128}


class Source:
    """Attempt 1 has 40 of its 50 tokens computed. The KV of each token is its position."""

    def __init__(self):
        self.memory = KvMemory(ToyPool(8, 16), 16)
        self.sequence = Sequence(place(1, range(50)).place, 100)
        self.memory.place(self.sequence)
        table = self.memory.allocations[1].table
        self.memory.pool.words[table.blocks] = np.arange(48).reshape(3, 16)
        self.memory.manager.mark_written(table, 40)

    async def start(self):
        self.server = KvServer("127.0.0.1", 0, None)
        await self.server.start(KvService(self.memory, "w"))
        self.channel = open_channel(self.server.address)
        self.stub = KvServiceStub(self.channel)

    async def stop(self):
        await self.channel.close()
        await self.server.stop()

    async def ask(self, method, version=0, **changes):
        """The response, or the name of the status that came in its place."""
        wanted = kv_pb2.KvRange(**GOOD | changes)
        try:
            if method == "Read":
                call = self.stub.Read(kv_pb2.ReadRequest(range=wanted))
                return np.frombuffer(b"".join([r.data async for r in call]), "<u8").tolist()
            if method == "Locate":
                return await self.stub.Locate(kv_pb2.LocateRequest(range=wanted))
            return await self.stub.Confirm(kv_pb2.ConfirmRequest(range=wanted, version=version))
        except grpc.aio.AioRpcError as error:
            return error.code().name


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def source(run):
    source = Source()
    run(source.start())
    yield source
    run(source.stop())


@settings(
    derandomize=True,
    max_examples=120,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    start=st.sampled_from([0, 16, 32]) | st.integers(0, 2**32 - 1),
    end=st.integers(0, 50) | st.integers(0, 2**32 - 1),
    wrong=st.sampled_from([None, None, None, "attempt", "secret", "weights", "block_bytes"]),
    noise=st.fixed_dictionaries(
        {
            "attempt": st.integers(2, 2**64 - 1),
            "secret": st.binary(max_size=8) | st.just(SECRET[:-1]),
            "weights": st.text("xyz"),
            "block_bytes": st.integers(129, 2**64 - 1),
        }
    ),
)
def test_any_range_gets_its_own_blocks_or_the_fitting_status(run, source, start, end, wrong, noise):
    changes = {"start": start, "end": end} | ({wrong: noise[wrong]} if wrong else {})
    read, found = (run(source.ask(method, **changes)) for method in ("Read", "Locate"))
    if wrong in ("attempt", "secret"):
        assert read == found == "NOT_FOUND"
    elif wrong:
        assert read == found == "FAILED_PRECONDITION"
    elif start % 16 or start > end:
        assert read == found == "INVALID_ARGUMENT"
    elif end > 40:
        assert read == found == "OUT_OF_RANGE"
    else:
        assert read == list(range(start, -(-end // 16) * 16))
        assert source.memory.pool.words[list(found.blocks)].ravel().tolist() == read


def test_a_copy_is_not_confirmed_if_the_blocks_were_away_in_between(run, source):
    version = run(source.ask("Locate")).version
    assert run(source.ask("Confirm", version)) == kv_pb2.ConfirmResponse()
    source.memory.free_blocks(1)
    source.memory.place(source.sequence)
    source.memory.manager.mark_written(source.memory.allocations[1].table, 40)
    assert run(source.ask("Confirm", version)) == "NOT_FOUND"


def test_a_piece_whose_blocks_were_released_during_the_read_is_not_sent(run, source):
    gather = source.memory.pool.gather
    source.memory.pool.gather = lambda blocks: (source.memory.free_blocks(1), gather(blocks))[1]
    assert run(source.ask("Read")) == "NOT_FOUND"


@pytest.mark.parametrize("method", ["Read", "Locate", "Confirm"])
def test_a_pull_needs_the_secret_of_that_very_attempt(run, source, method):
    for attempt, secret in ((2, b"the second's"), (3, b"")):
        order = place(attempt, range(5)).place
        order.kv_secret = secret
        source.memory.place(Sequence(order, 100))

    def ask(attempt, secret):
        version = source.memory.allocations[attempt].version
        return run(source.ask(method, version, attempt=attempt, secret=secret, end=0))

    assert not isinstance(ask(2, b"the second's"), str)
    assert [ask(2, SECRET), ask(1, b"the second's"), ask(1, b""), ask(3, b"")] == ["NOT_FOUND"] * 4
