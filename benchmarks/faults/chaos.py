"""Sends requests to a toy cluster while its processes are killed and frozen.

It exits with 1 if any answer is lost, or differs in its tokens, text, finish reason or usage from
the one that the toy model's definition gives. The seed fixes the requests, but not their timing.
"""

import argparse
import asyncio
import codecs
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from baton.client import AsyncClient, BatonError
from tests.support.cluster import Cluster, Part
from worker_runtime.toy import reference_answer
from worker_runtime.toy.reference import EOS_TOKEN_ID

WORKER_TIMEOUT_S = 1.5
PATIENCE_S = 120  # with no end in this long, an answer counts as lost

# A freeze ends either before a silent worker would be dropped, or after.
FAULTS = [
    (action, role)
    for action in ("kill", "long freeze", "kill", "short freeze")
    for role in ("decode", "scheduler", "prefill")
]
FREEZE_S = {"short freeze": WORKER_TIMEOUT_S / 4, "long freeze": WORKER_TIMEOUT_S * 2}


class Expected(NamedTuple):
    token_ids: list[int]
    text: str
    finish_reason: str
    output_tokens: int


class Case(NamedTuple):
    prompt: str
    options: dict[str, Any]
    expected: Expected


@dataclass
class Tally:
    right: int = 0
    tokens: int = 0
    preemptions: int = 0
    lost: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    faults: Counter[tuple[str, str]] = field(default_factory=Counter)
    in_flight: list[int] = field(default_factory=list)  # requests, at each fault


def undisturbed(token_ids: list[int], ends_at_eos: bool, stops: Sequence[str]) -> Expected:
    """Works out the text with none of the scheduler's code."""
    decoder, text = codecs.getincrementaldecoder("utf-8")("replace"), ""
    for count, token_id in enumerate(token_ids, 1):
        if token_id != EOS_TOKEN_ID:
            text += decoder.decode(bytes([token_id]))
        if found := [text.index(stop) for stop in stops if stop in text]:
            return Expected(token_ids[:count], text[: min(found)], "stop", count)
    reason = "stop" if ends_at_eos and token_ids[-1] == EOS_TOKEN_ID else "length"
    return Expected(token_ids, text + decoder.decode(b"", final=True), reason, len(token_ids))


def make_case(rng: random.Random) -> Case:
    shared = f"préambule {rng.randrange(4)} " * rng.choice([0, 4, 16])
    prompt = shared + rng.randbytes(rng.randint(1, 60)).hex()
    max_tokens = rng.randint(1, 64)
    options: dict[str, Any] = {
        "temperature": rng.choice([0, 0.7, 1]),
        "seed": rng.getrandbits(63),
        "ignore_eos": rng.random() < 0.5,
    }
    token_ids = reference_answer(prompt, max_tokens, **options)
    stops = []
    if rng.random() < 0.3:
        # One stop string spans two tokens of the answer. The other only begins like its text.
        text = undisturbed(token_ids, False, ()).text
        pairs = [text[at : at + 2] for at in range(len(text) - 1) if text[at + 1].isascii()]
        stops = [rng.choice(pairs), rng.choice(pairs) + "never"] if pairs else []
    expected = undisturbed(token_ids, not options["ignore_eos"], stops)
    options |= {"max_tokens": max_tokens, "stop": stops, "priority": rng.choice([0, 5, 10])}
    return Case(prompt, options | {"tenant": rng.choice("abc")}, expected)


class Chaos:
    def __init__(self, cluster: Cluster, client: AsyncClient, rng: random.Random) -> None:
        self.tally = Tally()
        self._cluster, self._client, self._rng = cluster, client, rng
        self._rounds: list[asyncio.Future[list[None]]] = []
        self._in_flight = 0

    async def round(self, requests: int, action: str, role: str) -> None:
        """Sends requests, strikes part of the way through their answers, and mends the damage."""
        # Two rounds overlap, so that an answer may meet two faults. With more, the backlog would
        # grow on a slow machine, and a restart could hide a request that is stuck.
        await asyncio.gather(*self._rounds[:-1])
        await asyncio.to_thread(self._cluster.wait_ready)
        cases = [make_case(self._rng) for _ in range(requests)]
        tokens = sum(case.expected.output_tokens for case in cases)
        strike_at = self.tally.tokens + self._rng.uniform(0.01, 0.5) * tokens
        answers = asyncio.gather(*(self._ask(case, self._rng.uniform(0, 0.3)) for case in cases))
        self._rounds.append(answers)
        while not answers.done() and self.tally.tokens < strike_at:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await self._strike(await self._busiest(role), action, role)

    async def finish(self) -> None:
        await asyncio.gather(*self._rounds)
        await asyncio.to_thread(self._cluster.wait_ready)
        await asyncio.to_thread(self._cluster.wait_idle)

    async def _busiest(self, role: str) -> Part:
        if role == "scheduler":
            return self._cluster.scheduler
        models = (await self._client.cluster(timeout_s=PATIENCE_S)).models
        used = {worker.name: worker.kv_blocks_used for m in models for worker in m.workers}
        names = [name for name in self._cluster.workers if name.startswith(role)]
        return self._cluster.workers[max(names, key=lambda name: used.get(name, 0))]

    async def _strike(self, part: Part, action: str, role: str) -> None:
        self.tally.faults[action, role] += 1
        self.tally.in_flight.append(self._in_flight)
        if action == "kill":
            part.restart()
        else:
            part.freeze()
            await asyncio.sleep(FREEZE_S[action])
            part.thaw()

    async def _ask(self, case: Case, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        stream = self._client.generate(case.prompt, timeout_s=PATIENCE_S, **case.options)
        token_ids, text = [], ""
        self._in_flight += 1
        try:
            async for piece in stream:
                token_ids += piece.token_ids
                text += piece.text
                self.tally.tokens += len(piece.token_ids)
            answer = await stream.result()
        except BatonError as error:
            self.tally.lost.append(f"{case} ended with {error}")
            return
        finally:
            self._in_flight -= 1
        self.tally.preemptions += answer.usage.preemptions
        got = Expected(token_ids, text, answer.finish_reason, answer.usage.output_tokens)
        if got == case.expected:
            self.tally.right += 1
        else:
            self.tally.wrong.append(f"{case} got {got}")


async def run(folder: Path, requests: int, faults: int, seed: int) -> Tally:
    """Each process's log is left in the folder."""
    with Cluster(folder, worker_timeout_s=WORKER_TIMEOUT_S, stall_timeout_s=10) as cluster:
        for transport in ("local", "grpc"):
            # Little room, so that faults also meet requests that wait, are paused or are swapped.
            room = {"max_sequences": 12, "kv_tokens": 2048, "batch_tokens": 256}
            cluster.add_pair(toy_step_ms=15, kv_transport=transport, **room)
        async with AsyncClient(cluster.address, resume_timeout_s=PATIENCE_S) as client:
            await client.wait_ready(timeout_s=PATIENCE_S)
            chaos = Chaos(cluster, client, random.Random(seed))
            for index, fault in zip(range(faults), cycle(FAULTS)):
                await chaos.round(len(range(index, requests, faults)), *fault)
            await chaos.finish()
    return chaos.tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="A folder in which to keep the logs.")
    arguments = parser.parse_args()
    if not 0 < arguments.faults <= arguments.requests:
        parser.error("--faults must be from 1 to --requests")
    began_s = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.logs or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        tally = asyncio.run(run(folder, arguments.requests, arguments.faults, arguments.seed))

    for failure in (tally.lost + tally.wrong)[:5]:
        print(failure)
    for (action, role), count in sorted(tally.faults.items()):
        print(f"{count:4} x {action} of {role}")
    print(f"requests in flight at a fault: {min(tally.in_flight)} to {max(tally.in_flight)}")
    print(f"{tally.right} right, {len(tally.wrong)} wrong, {len(tally.lost)} lost")
    print(f"{tally.tokens} tokens, {tally.preemptions} preemptions in the answers' usage")
    print(f"{time.monotonic() - began_s:.0f} s")
    return int(tally.right != arguments.requests or not all(tally.in_flight))


if __name__ == "__main__":
    sys.exit(main())
