"""Times a turn whose prefix is computed, on the device, in host memory or on another worker.

Real workers run SmolLM2 in float32 behind a real scheduler, and each way must give the same tokens.
The device has room for one conversation, so a second one pushes the first out to the host.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tests.support.cluster import Cluster, wait_until

ANSWER_TOKENS, BLOCK_TOKENS = 16, 16
TARGET = 10


class Turn(NamedTuple):
    ttft_ms: float
    cached_tokens: int
    token_ids: list[int]


def turn(cluster: Cluster, prompt: list[int]) -> Turn:
    began_s = time.perf_counter()
    stream = cluster.client.generate(
        prompt, max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True
    )
    stream.read()
    ttft_ms = (time.perf_counter() - began_s) * 1000
    answer = stream.result()
    cluster.wait_idle()
    return Turn(ttft_ms, answer.usage.cached_tokens, answer.token_ids)


def wait_until_saved(cluster: Cluster, blocks: int) -> None:
    def is_saved() -> bool:
        return sum(worker.host_cached_blocks for worker in cluster.state().workers) >= blocks

    wait_until(is_saved, "the prefix to reach host memory")


def turns(cluster: Cluster, flags: argparse.Namespace) -> Iterator[tuple[str, int, Turn]]:
    """Each with its way, and the number of its conversation."""
    settings = {"model": flags.model, "dtype": "float32", "threads": flags.threads}
    settings |= {"kv_tokens": flags.tokens + 4 * ANSWER_TOKENS, "kv_transport": flags.transport}
    cluster.add("decode", **settings)
    cluster.wait_ready(600)
    rng, vocabulary = random.Random(0), range(cluster.state().vocab_size)
    prompts = [rng.choices(vocabulary, k=flags.tokens) for _ in range(flags.conversations)]
    for number, prompt in enumerate(prompts):
        yield "computed", number, turn(cluster, prompt)
        yield "the device", number, turn(cluster, prompt)
        wait_until_saved(cluster, (number + 1) * (flags.tokens // BLOCK_TOKENS))
    for number, prompt in enumerate(prompts):
        yield "the host", number, turn(cluster, prompt)

    # With lending off every prompt goes to the new worker, which has nothing.
    cluster.add("prefill", host_cache_gib=0, **settings)
    cluster.replace_scheduler(lending=False)
    cluster.wait_ready(600)
    for number, prompt in enumerate(prompts):
        yield "another worker", number, turn(cluster, prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--conversations", type=int, choices=range(2, 9), default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--transport", choices=("auto", "grpc"), default="auto")
    flags = parser.parse_args()
    found: defaultdict[str, list[Turn]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        for way, number, result in turns(cluster, flags):
            found[way].append(result)
            if result.token_ids != found["computed"][number].token_ids:
                raise RuntimeError(f"a prefix from {way} changed the answer")
            if way != "computed" and result.cached_tokens < flags.tokens - BLOCK_TOKENS:
                raise RuntimeError(f"only {result.cached_tokens} tokens came from {way}")
    medians_ms = {way: statistics.median(t.ttft_ms for t in each) for way, each in found.items()}
    print(f"prefix          median TTFT, ms  times sooner (target for the host: {TARGET})")
    for way, ms in medians_ms.items():
        print(f"{way:16}{ms:15.0f}{medians_ms['computed'] / ms:14.1f}")
    print("Every way gave the same tokens.")


if __name__ == "__main__":
    main()
