"""Kills one of two toy decode workers, and measures how long its streams pause.

A pause is the longest gap between two pieces of an answer, as its client sees them. It exits with
1 if any pause reaches a second, or any answer is not the undisturbed one.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise

from baton.client import AsyncClient, AsyncStream
from tests.support.cluster import Cluster
from worker_runtime.toy import reference_answer

ANSWER_TOKENS = 150
KILL_AFTER_TOKENS = 30
MOST_PAUSE_MS = 1000


async def longest_gap_ms(stream: AsyncStream, prompt: list[int], under_way: asyncio.Event) -> float:
    times_s, token_ids = [], []
    async for piece in stream:
        token_ids += piece.token_ids
        if len(token_ids) >= KILL_AFTER_TOKENS:
            times_s.append(time.perf_counter())
            under_way.set()
    if token_ids != reference_answer(prompt, ANSWER_TOKENS, ignore_eos=True):
        raise RuntimeError(f"the answer of {stream.request_id} is not the undisturbed one")
    return max((later - earlier for earlier, later in pairwise(times_s)), default=0) * 1000


async def trial(cluster: Cluster, prompts: list[list[int]]) -> tuple[list[float], list[float]]:
    """The pauses of the streams that were on the killed worker, and those of the others."""
    async with AsyncClient(cluster.address) as client:
        gaps, events = {}, [asyncio.Event() for _ in prompts]
        for prompt, under_way in zip(prompts, events, strict=True):
            stream = client.generate(prompt, max_tokens=ANSWER_TOKENS, ignore_eos=True)
            gaps[stream.request_id] = asyncio.create_task(longest_gap_ms(stream, prompt, under_way))
        await asyncio.gather(*(event.wait() for event in events))
        (model,) = (await client.cluster(len(prompts))).models
        victim = statistics.mode(request.worker for request in model.requests)
        hit = {request.request_id for request in model.requests if request.worker == victim}
        await asyncio.to_thread(cluster.workers[victim].kill)
        await asyncio.gather(*gaps.values())
    cluster.workers[victim].start()
    return [gaps[key].result() for key in hit], [gaps[key].result() for key in gaps.keys() - hit]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--toy-step-ms", type=float, default=10)
    arguments = parser.parse_args()
    rng, hit_ms, spared_ms = random.Random(0), [], []
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, lending=False) as cluster:
        for role in ("prefill", "decode", "decode"):
            cluster.add(role, toy_step_ms=arguments.toy_step_ms)
        for _ in range(arguments.kills):
            cluster.wait_ready()
            prompts = [[*rng.randbytes(arguments.prompt_tokens)] for _ in range(arguments.streams)]
            hit, spared = asyncio.run(trial(cluster, prompts))
            hit_ms += hit
            spared_ms += spared
    for name, pauses_ms in (("on the killed worker", hit_ms), ("on the other", spared_ms)):
        if pauses_ms:
            figures = f"median {statistics.median(pauses_ms):.0f} ms, most {max(pauses_ms):.0f} ms"
            print(f"pauses of {len(pauses_ms)} streams {name}: {figures}")
    return int(max(hit_ms) >= MOST_PAUSE_MS)


if __name__ == "__main__":
    sys.exit(main())
