"""Pretended workers on the goodput suites' budgets, each with a connection of its own."""

import asyncio
from collections import Counter
from dataclasses import asdict, replace

import grpc

from baton.costs import StepCosts
from baton.decode_runs import REPORT_INTERVAL_MS, ReportBatcher
from baton.net.channels import open_channel
from baton.profile import BUILT_IN, Profile
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerServiceStub
from benchmarks.fleet.engine import BLOCK_TOKENS, EOS_TOKEN, Engine
from scheduler_svc.sim.settings import ClusterSettings

VOCAB_SIZE = 128_256
# gRPC would otherwise put all channels to one address on one connection.
OWN_CONNECTION = (("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1))
_BUDGETS = ClusterSettings()


class Workers:
    def __init__(self, address: str, factor: float, messages: Counter[str]) -> None:
        self.joined: asyncio.Queue[pb.Welcome] = asyncio.Queue()
        self._address, self._messages = address, messages
        self._profile = _slowed(BUILT_IN[_BUDGETS.profile], factor)
        self._report_interval_s = factor * REPORT_INTERVAL_MS / 1e3
        self._engines: dict[str, Engine] = {}  # by KV address

    async def run_one(self, number: int) -> None:
        hello = _hello(number, self._profile)
        outbox: asyncio.Queue[pb.AttachRequest] = asyncio.Queue()
        async with open_channel(self._address, options=OWN_CONNECTION) as channel:
            call = WorkerServiceStub(channel).Attach()
            await call.write(pb.AttachRequest(hello=hello))
            welcome = (await call.read()).welcome
            steps = welcome.report_steps
            batcher = ReportBatcher(self._report_interval_s, steps) if steps else None
            engine = Engine(self._profile, self._engines, batcher, outbox.put_nowait)
            self._engines[hello.kv_address] = engine
            self.joined.put_nowait(welcome)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(call, outbox, welcome.heartbeat_ms / 1e3))
                while (response := await call.read()) is not grpc.aio.EOF:
                    self._messages["to workers"] += 1
                    engine.receive(response.orders)
                raise ConnectionError(f"the scheduler ended the stream of {hello.name}")

    async def _write(
        self,
        call: grpc.aio.StreamStreamCall,
        outbox: asyncio.Queue[pb.AttachRequest],
        heartbeat_s: float,
    ) -> None:
        loop, silent = asyncio.get_running_loop(), True

        def beat() -> None:
            nonlocal silent
            if silent:
                outbox.put_nowait(pb.AttachRequest(report={}))
            silent = True
            loop.call_later(heartbeat_s / 2, beat)

        loop.call_later(heartbeat_s / 2, beat)
        while True:
            await call.write(await outbox.get())
            self._messages["from workers"] += 1
            silent = False


def _slowed(profile: Profile, factor: float) -> Profile:
    return replace(
        profile,
        costs=StepCosts(**{term: ms * factor for term, ms in asdict(profile.costs).items()}),
        link_gb_s=profile.link_gb_s / factor,
        message_ms=profile.message_ms * factor,
    )


def _hello(number: int, profile: Profile) -> pb.Hello:
    """The model has no tokenizer, so neither scheduler does any work on text."""
    role = "decode" if number % 2 else "prefill"
    name = f"{role}-{number // 2}"
    block_bytes = BLOCK_TOKENS * profile.kv_bytes_per_token
    abilities = ("chunk", "transfer", "pause", "prefix_cache", "prefetch", "packed_tokens")
    return pb.Hello(
        protocol_version=1,
        name=name,
        instance=name,
        role=f"ROLE_{role.upper()}",
        kv_address=f"127.0.0.1:{number + 1}",  # only a name: nothing connects to it
        model=pb.ModelInfo(
            name="pretended",
            weights="pretended",
            context_tokens=profile.context_tokens,
            vocab_size=VOCAB_SIZE,
            eos_token_ids=[EOS_TOKEN],
            block_tokens=BLOCK_TOKENS,
            kv_bytes_per_token=profile.kv_bytes_per_token,
        ),
        budgets=pb.Budgets(
            kv_blocks=_BUDGETS.kv_tokens // BLOCK_TOKENS,
            max_sequences=_BUDGETS.max_sequences,
            batch_tokens=_BUDGETS.batch_tokens,
            batches_in_flight=_BUDGETS.batches_in_flight,
            host_blocks=int(profile.host_gib * 2**30) // block_bytes,
        ),
        abilities=dict.fromkeys(abilities, True),
        step_costs=asdict(profile.costs),
    )
