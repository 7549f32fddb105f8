"""Measures what tracing costs a scheduler's process, in CPU time over all its threads.

Two schedulers get the same requests in turn, so that a machine's changing load meets both alike.
Their workers only echo, and the collector only counts. A scheduler is bound by one core, so its
throughput is the requests that it serves in a second of CPU. It exits with 1 if a traced request
costs 1 ms more, or if 5% sampling costs 5% of the throughput with answers of 256 tokens.
"""

import argparse
import asyncio
import sys
import tempfile
from contextlib import AsyncExitStack
from typing import NamedTuple

import psutil
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service

from tests.support.cluster import Cluster
from tests.support.collector import Collector
from tests.support.fakes.echo_worker import EchoWorker
from tests.support.rigs.server_rig import Rig, ask, until

WAVE = 128  # requests at once
MOST_EXTRA_MS = 1.0
MOST_LOSS = 0.05
_FLUSH_S = 1.0  # twice the time between two exports


class Counter(Collector):
    traces = 0
    all_spans = 0

    def Export(self, request, context=None):
        for scope in request.resource_spans[0].scope_spans:
            self.all_spans += len(scope.spans)
            self.traces += sum(not span.parent_span_id for span in scope.spans)
        return service.ExportTraceServiceResponse()


class Result(NamedTuple):
    plain_ms: float  # of CPU, for one request
    traced_ms: float
    traces: int
    spans: int


class Side(NamedTuple):
    rig: Rig
    workers: tuple[EchoWorker, EchoWorker]
    process: psutil.Process


async def start(stack: AsyncExitStack, env: dict[str, str]) -> Side:
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    cluster = stack.enter_context(
        Cluster(folder, env=env | {"PYTHONHASHSEED": "0"}, lending=False, worker_timeout_s=600)
    )
    await asyncio.to_thread(cluster.wait_ready)
    rig = Rig(int(cluster.address.rpartition(":")[2]), 0)
    stack.push_async_callback(rig.close)
    workers = [await rig.worker(role, role, heartbeats=False) for role in ("prefill", "decode")]
    return Side(rig, tuple(workers), psutil.Process(cluster.scheduler.process.pid))


async def wave(side: Side, tokens: int) -> None:
    """Each worker waits for all the requests, so that every wave has the same, full steps."""
    many, (prefill, decode) = side.rig.many(), side.workers
    for worker in side.workers:
        worker.allow(0)
        worker.orders.clear()
    handles = await many.start(*[ask(b"prompt, " * 2, max_tokens=tokens)] * WAVE)
    await until(lambda: many.answers[handles[-1]].accepted)
    prefill.allow()
    await until(lambda: sum(each.filled for each in decode.sequences.values()) == WAVE)
    decode.allow()
    for handle in handles:
        assert len((await many.result(handle)).token_ids) == tokens
    await many.call.done_writing()


async def compare(share: float, tokens: int, waves: int) -> Result:
    async with AsyncExitStack() as stack:
        collector = stack.enter_context(Counter())
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"],
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": str(share),
        }
        sides = [await start(stack, each) for each in ({"OTEL_SDK_DISABLED": "true"}, env)]

        async def run(count: int) -> list[float]:
            for index in range(count):
                for side in sides[:: -1 if index % 2 else 1]:
                    await wave(side, tokens)
            await asyncio.sleep(_FLUSH_S)
            return [sum(side.process.cpu_times()[:2]) for side in sides]

        warm_s = await run(1)
        collector.traces = collector.all_spans = 0
        spent_s = [after - before for before, after in zip(warm_s, await run(waves), strict=True)]
        plain_ms, traced_ms = (each * 1000 / (waves * WAVE) for each in spent_s)
        return Result(plain_ms, traced_ms, collector.traces, collector.all_spans)


async def measure(waves: int) -> bool:
    requests = waves * WAVE
    every = await compare(1.0, 8, waves)
    extra_ms = every.traced_ms - every.plain_ms
    print(
        f"all traced, 8 tokens: {every.plain_ms:.3f} ms of CPU a request without tracing, "
        f"{every.traced_ms:.3f} ms with it, {extra_ms:.3f} ms more "
        f"({every.traces} traces of {requests} requests, {every.spans} spans)"
    )
    some = await compare(0.05, 256, waves)
    loss = 1 - some.plain_ms / some.traced_ms
    print(
        f"5% traced, 256 tokens: {1000 / some.plain_ms:.0f} requests a CPU-second without "
        f"tracing, {1000 / some.traced_ms:.0f} with it, a loss of {loss:.1%} "
        f"({some.traces} traces of {requests} requests)"
    )
    exported = every.traces == requests and some.traces > 0
    return exported and extra_ms < MOST_EXTRA_MS and loss < MOST_LOSS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waves", type=int, default=16, help=f"Each has {WAVE} requests.")
    waves = parser.parse_args().waves
    if waves < 1:
        parser.error("--waves must be at least 1")
    return int(not asyncio.run(measure(waves)))


if __name__ == "__main__":
    sys.exit(main())
