"""A tenant sends requests within its rate limits, beside a batch of its own that wants far more.

It exits with 1 if one of them gets a 429, a line fails, or much of the limit is left unused.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import openai

from benchmarks.batches.common import TENANT, Batches, connect, fixed_length, write_input
from tests.support.cluster import Cluster

PROMPT_TOKENS, OUTPUT_TOKENS = 40, 10
REQUESTS_PER_MINUTE = 600
MIN_USED_SHARE = 0.8

# Each allows as many of these requests.
LIMITS = {
    "requests_per_minute": REQUESTS_PER_MINUTE,
    "tokens_per_minute": REQUESTS_PER_MINUTE * (PROMPT_TOKENS + OUTPUT_TOKENS),
}


class Tally(NamedTuple):
    sent: int
    refused: int
    lines: int  # that were completed meanwhile
    failed_lines: int
    used_share: float  # of the limit, by both together


def run(folder: Path, limit: str, share: float, seconds: float) -> Tally:
    """The other requests come at random times, and take `share` of the limit."""
    config = folder / "baton.yaml"
    config.write_text(json.dumps({"tenants": {TENANT: {limit: LIMITS[limit]}}}))
    bodies = (fixed_length(index, PROMPT_TOKENS, OUTPUT_TOKENS) for index in range(20_000))
    with Cluster(folder, config=config) as cluster:
        cluster.add_pair(toy_step_ms=5)
        url = cluster.add_gateway(database=f"sqlite:///{folder}/baton.db").url
        cluster.wait_ready()
        with contextlib.closing(Batches(url)) as api:
            batch = api.start(write_input(folder / "input.jsonl", bodies))
            before = _wait_until_held_back(api, batch)
            refusals = _send_others(url, round(share * REQUESTS_PER_MINUTE / 60 * seconds), seconds)
            after = api.retrieve(batch).request_counts
    lines = after.completed - before
    used_share = (lines + refusals.count(False)) / (REQUESTS_PER_MINUTE / 60 * seconds)
    return Tally(len(refusals), sum(refusals), lines, after.failed, used_share)


def _wait_until_held_back(api: Batches, batch: openai.types.Batch) -> int:
    """It begins faster than the limit, with what the tenant had saved up."""
    before, completed = -REQUESTS_PER_MINUTE, api.wait(batch, 1).request_counts.completed
    while completed - before > 3 * REQUESTS_PER_MINUTE / 60:
        time.sleep(2)
        before, completed = completed, api.retrieve(batch).request_counts.completed
    return completed


def _send_others(url: str, count: int, seconds: float) -> list[bool]:
    """Whether each was refused."""
    rng, start_s = random.Random(0), time.monotonic()

    def send(index: int) -> bool:
        try:
            body = fixed_length(-index, PROMPT_TOKENS, OUTPUT_TOKENS)
            sdk.completions.create(model="toy", prompt="", extra_body=body)
        except openai.RateLimitError:
            return True
        return False

    sdk = connect(url)
    with sdk, ThreadPoolExecutor(32) as pool:
        calls = []
        for index, due_s in enumerate(sorted(rng.uniform(0, seconds) for _ in range(count))):
            time.sleep(max(start_s + due_s - time.monotonic(), 0))
            calls.append(pool.submit(send, index))
        return [call.result() for call in calls]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=0.7, help="Of the limit, for the others.")
    parser.add_argument("--seconds", type=float, default=90.0, help="For each of the two limits.")
    arguments = parser.parse_args()
    has_missed = False
    for limit in LIMITS:
        with tempfile.TemporaryDirectory() as scratch:
            tally = run(Path(scratch), limit, arguments.share, arguments.seconds)
        print(
            f"{limit}: {tally.refused} of {tally.sent} others got a 429, {tally.lines} lines"
            f" completed and {tally.failed_lines} failed, {tally.used_share:.0%} of it was used"
        )
        has_missed |= bool(tally.refused or tally.failed_lines) or tally.used_share < MIN_USED_SHARE
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
