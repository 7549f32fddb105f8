"""Moves KV from one process's pool into another's, by each transport and by plain TCP.

The pools are in host memory, with the 2 MiB blocks of an 8B model. A transport's time is that of a
worker's pull: fetching, the source's confirmation, and writing the blocks. Plain TCP sends from one
pool straight into the other. nixl is measured if it is installed.
"""

import argparse
import asyncio
import importlib.util
import multiprocessing
import socket
import statistics
import threading
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection

import numpy as np
import psutil
import uvloop

from baton.v1 import worker_pb2 as pb
from baton.worker import Sequence
from baton.worker.loop.thread import ModelThread
from worker_runtime.memory import KvMemory
from worker_runtime.toy.pool import ToyPool
from worker_runtime.transfer.nixl import NixlTransport
from worker_runtime.transfer.puller import Puller
from worker_runtime.transfer.server import KvServer
from worker_runtime.transfer.service import KvService

HOST = "127.0.0.1"
BLOCK_TOKENS = 16
BLOCK_WORDS = 2**18
TIMEOUT_S = 30.0
HAS_NIXL = importlib.util.find_spec("nixl") is not None


def new_memory(tokens: int) -> tuple[KvMemory, ToyPool]:
    pool = ToyPool(tokens // BLOCK_TOKENS, BLOCK_WORDS)
    return KvMemory(pool, BLOCK_TOKENS), pool


def place(memory: KvMemory, tokens: int) -> None:
    memory.free_blocks(1)
    order = pb.Place(attempt=1, token_ids=[0] * (tokens + 1), kv_secret=b"benchmark")
    memory.place(Sequence(order, tokens + 2))


def content(blocks: int) -> "np.ndarray":
    return np.arange(blocks * BLOCK_WORDS, dtype=np.uint64).reshape(blocks, -1)


def run_source(tokens: int, pipe: Connection) -> None:
    async def serve() -> None:
        memory, pool = new_memory(tokens)
        place(memory, tokens)
        table = memory.allocations[1].table
        memory.manager.grow(table, tokens)
        memory.manager.mark_written(table, tokens)
        pool.words[table.blocks] = content(pool.blocks)
        nixl = NixlTransport(memory, TIMEOUT_S, HOST) if HAS_NIXL else None
        server = KvServer(HOST, 0, None)
        await server.start(KvService(memory, "benchmark", nixl.offer if nixl else None))
        listener = socket.create_server((HOST, 0))
        threading.Thread(target=send_plainly, args=(listener, pool), daemon=True).start()
        pipe.send((server.address, listener.getsockname()))
        await asyncio.to_thread(pipe.poll, None)  # until the other end closes
        await server.stop()

    uvloop.run(serve())


def send_plainly(listener: socket.socket, pool: ToyPool) -> None:
    connection, _ = listener.accept()
    while connection.recv(1):
        connection.sendall(pool.bytes_of(pool.words))


async def measure(
    name: str,
    move: Callable[[], Awaitable[object]],
    check: Callable[[], bool],
    size_gb: float,
    runs: int,
) -> float:
    """Prints and returns the median rate. The first run warms up, and its result is checked."""
    await move()
    if not check():
        raise SystemExit(f"{name} delivered the wrong bytes")
    times_s, cpu_before_s = [], cpu_s()
    for _ in range(runs):
        started_s = time.perf_counter()
        await move()
        times_s.append(time.perf_counter() - started_s)
    median_s, cpu_per_gb = statistics.median(times_s), (cpu_s() - cpu_before_s) / runs / size_gb
    print(
        f"{name:<10}{median_s * 1000:>8.0f}{size_gb / median_s:>8.2f}{cpu_per_gb:>16.2f}",
        flush=True,
    )
    return size_gb / median_s


def cpu_s() -> float:
    this = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (this, *this.children()))


async def compare(tokens: int, runs: int, transports: list[str], pipe: Connection) -> None:
    address, plain_address = pipe.recv()
    memory, pool = new_memory(tokens)
    size_gb = pool.words.nbytes / 1e9
    print(f"{pool.words.nbytes >> 20} MiB\n{'':<10}{'ms':>8}{'GB/s':>8}{'CPU s for a GB':>16}")

    with socket.create_connection(plain_address) as connection:

        async def receive_plainly() -> None:
            connection.sendall(b"!")
            connection.recv_into(pool.bytes_of(pool.words), 0, socket.MSG_WAITALL)

        def all_there() -> bool:
            return bool(pool.words.sum() == content(pool.blocks).sum())

        await measure("plain TCP", receive_plainly, all_there, size_gb, runs)

    thread = ModelThread()
    order = pb.Pull(
        attempt=1, source_address=address, source_attempt=1, source_secret=b"benchmark", end=tokens
    )

    async def pull() -> None:
        place(memory, tokens)
        await puller.pull(order, thread.call)
        await thread.call(lambda: None)

    def in_place() -> bool:
        blocks = memory.allocations[1].table.blocks
        return np.array_equal(pool.words[blocks], content(pool.blocks))

    for transport in transports:
        pool.words[:] = 0
        nixl = NixlTransport(memory, TIMEOUT_S, HOST) if transport == "nixl" else None
        puller = Puller(memory, "benchmark", transport, TIMEOUT_S, nixl=nixl)
        await measure(transport, pull, in_place, size_gb, runs)
        await puller.close()


def main() -> None:
    available = ["grpc", "local", *["nixl"] * HAS_NIXL]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=128, help="128 are 2,048 tokens")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--transports", nargs="+", choices=available, default=available)
    arguments = parser.parse_args()
    if min(arguments.blocks, arguments.runs) < 1:
        parser.error("--blocks and --runs must be at least 1")
    tokens, context = arguments.blocks * BLOCK_TOKENS, multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    source = context.Process(target=run_source, args=(tokens, there))
    source.start()
    there.close()
    with here:
        uvloop.run(compare(tokens, arguments.runs, arguments.transports, here))
    source.join()


if __name__ == "__main__":
    main()
