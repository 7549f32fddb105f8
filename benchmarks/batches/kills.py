"""Runs one batch while gateways, workers, the scheduler and PostgreSQL are killed with SIGKILL.

It exits with 1 unless each line has exactly one result, with the text, finish reason and usage that
the toy model's definition gives. The seed fixes the lines, but not the timing.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

from openai.types import Batch

from baton.gateway.batches.requests import line_seed
from benchmarks.batches.common import ENDS, Batches, write_input
from benchmarks.faults.chaos import undisturbed
from tests.support.cluster import Cluster
from tests.support.databases import PostgresServer
from worker_runtime.toy import reference_answer

VICTIMS = ("gateway", "database", "scheduler", "decode", "prefill")
# What is left when the kills end, so that the last of them still meets lines that run.
_SPARED_SHARE = 0.3


@dataclass
class Tally:
    lines: int
    right: int = 0
    unseeded: int = 0  # of the right ones, those that were sampled with no seed of their own
    problems: list[str] = field(default_factory=list)
    kills: Counter[str] = field(default_factory=Counter)  # while the batch was unfinished
    statuses: Counter[str] = field(default_factory=Counter)  # the batch's, at each kill


def make_body(rng: random.Random) -> dict[str, Any]:
    shared = f"préambule {rng.randrange(4)} " * rng.choice([0, 4])
    body = {"prompt": shared + rng.randbytes(rng.randint(1, 30)).hex()}
    sampling = rng.choice([{"temperature": 0}, {"seed": rng.getrandbits(63)}, {}])
    return body | sampling | {"max_tokens": rng.randint(1, 32)}


class Killer:
    def __init__(self, cluster: Cluster, postgres: PostgresServer | None) -> None:
        self._cluster, self._postgres = cluster, postgres
        self._turns: Counter[str] = Counter()

    def kill(self, victim: str) -> None:
        """And starts it again."""
        cluster = self._cluster
        self._turns[victim] += 1
        if victim == "database":
            assert self._postgres
            self._postgres.kill()
            self._postgres.start()
            return
        parts = (cluster.scheduler, *cluster.gateways, *cluster.workers.values())
        alike = [part for part in parts if part.name.startswith(victim)]
        alike[self._turns[victim] % len(alike)].restart()


def run(folder: Path, lines: int, kills: int, postgres: PostgresServer | None, seed: int) -> Tally:
    """With no `postgres` the gateways share a SQLite file. Logs are left in the folder."""
    rng, tally = random.Random(seed), Tally(lines)
    bodies = [make_body(rng) for _ in range(lines)]
    database = postgres.url if postgres else f"sqlite:///{folder}/baton.db"
    victims = cycle(each for each in VICTIMS if postgres or each != "database")
    with Cluster(folder) as cluster:
        for role in ("prefill", "decode", "decode"):
            cluster.add(role, toy_step_ms=5, max_sequences=32)
        gateways = [cluster.add_gateway(database=database) for _ in range(2)]
        cluster.wait_ready()
        killer = Killer(cluster, postgres)
        with contextlib.closing(Batches(*(gateway.url for gateway in gateways))) as api:
            batch = api.start(write_input(folder / "input.jsonl", bodies))
            for index in range(kills):
                # The first strikes at once, while the file is being validated.
                batch = api.wait(batch, index / kills * lines * (1 - _SPARED_SHARE))
                if (batch := api.retrieve(batch)).status not in ENDS:
                    killer.kill(victim := next(victims))
                    tally.kills[victim] += 1
                    tally.statuses[batch.status] += 1
            batch = api.wait(batch)
            cluster.wait_ready()
            _check(Batches(*(g.url for g in gateways)), batch, bodies, tally)
    return tally


def _check(api: Batches, batch: Batch, bodies: list[dict[str, Any]], tally: Tally) -> None:
    seen: Counter[str] = Counter()
    output_tokens = 0
    for line in api.lines(batch.output_file_id):
        custom_id, reply = line["custom_id"], line["response"]["body"]
        seen[custom_id] += 1
        output_tokens += reply["usage"]["completion_tokens"]
        body, (choice,) = bodies[int(custom_id)], reply["choices"]
        got = (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"])
        if got == (expected := _undisturbed(body, line_seed(batch.id, json.dumps(custom_id)))):
            tally.right += 1
            tally.unseeded += not body.keys() & {"seed", "temperature"}
        else:
            tally.problems.append(f"line {custom_id} got {got}, not {expected}")
    tally.problems += (f"an error: {line}" for line in api.lines(batch.error_file_id))
    counts = ((index, seen[str(index)]) for index in range(len(bodies)))
    tally.problems += (f"line {index} has {count} results" for index, count in counts if count != 1)
    said = (batch.status, batch.request_counts.completed, batch.usage.output_tokens)
    if said != ("completed", len(bodies), output_tokens):
        tally.problems.append(f"the batch does not agree with its file: {batch}")


def _undisturbed(body: dict[str, Any], default_seed: int) -> tuple[str, str, int]:
    sampling = {"temperature": body.get("temperature", 1), "seed": body.get("seed", default_seed)}
    answer = undisturbed(reference_answer(body["prompt"], body["max_tokens"], **sampling), True, ())
    return answer.text, answer.finish_reason, answer.output_tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=50_000)
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--sqlite", action="store_true", help="Use SQLite, which cannot be killed.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="A folder in which to keep the logs.")
    arguments = parser.parse_args()
    began_s = time.monotonic()
    server = contextlib.nullcontext() if arguments.sqlite else PostgresServer()
    with tempfile.TemporaryDirectory() as scratch, server as postgres:
        folder = (arguments.logs or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        tally = run(folder, arguments.lines, arguments.kills, postgres, arguments.seed)

    for problem in tally.problems[:5]:
        print(problem)
    print(f"{tally.kills.total()} kills: {dict(tally.kills)}, while it was {dict(tally.statuses)}")
    print(f"{tally.right} of {tally.lines} right, {tally.unseeded} of them sampled with no seed")
    print(f"{len(tally.problems)} problems, {time.monotonic() - began_s:.0f} s")
    return int(bool(tally.problems) or tally.kills.total() < arguments.kills)


if __name__ == "__main__":
    sys.exit(main())
