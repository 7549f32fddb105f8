"""Measures the CPU time that `baton gateway` spends on a streamed token and on a request.

A toy cluster writes the answers. Each figure is the gateway process's CPU time, gRPC's threads
included, over the events or the requests that its callers received.
"""

import argparse
import asyncio
import tempfile

import aiohttp
import psutil

from tests.support.cluster import Cluster


async def events_of(session: aiohttp.ClientSession, tokens: int) -> int:
    chat = [{"role": "user", "content": "Hello"}]
    body = {"messages": chat, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
        data = await response.read()
    if not data.endswith(b"data: [DONE]\n\n"):
        raise RuntimeError(f"an answer failed: {data[-300:]!r}")
    return data.count(b'"delta":{"content"')


async def play(url: str, streams: int, rounds: int, tokens: int) -> int:
    async def one_after_another() -> int:
        return sum([await events_of(session, tokens) for _ in range(rounds)])

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(one_after_another() for _ in range(streams))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=500, help="in each long answer")
    parser.add_argument("--rounds", type=int, default=20, help="of one-token answers")
    size = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        cluster.add("decode", mixed=True, toy_step_ms=10)
        gateway = cluster.add_gateway()
        cluster.wait_ready()
        process = psutil.Process(gateway.process.pid)

        def cost(rounds: int, tokens: int) -> tuple[float, int]:
            before_s = sum(process.cpu_times()[:2])
            events = asyncio.run(play(gateway.url, size.streams, rounds, tokens))
            return (sum(process.cpu_times()[:2]) - before_s) * 1e6, events

        cost(1, 1)
        cpu_us, events = cost(1, size.tokens)
        tokens = size.streams * size.tokens
        print(f"{cpu_us / events:.0f} us an event ({events:,} events for {tokens:,} tokens)")
        cpu_us, _ = cost(size.rounds, 1)
        print(f"{cpu_us / size.streams / size.rounds:.0f} us a request of one token")


if __name__ == "__main__":
    main()
