"""The most coding agents that four GPUs carry. Every figure is simulated.

    python benchmarks/agents.py SESSIONS COUNT... [--closed-loop] [--without PART ...] [--seed N]

SESSIONS has one recorded conversation on each line, as a JSON list of turns. A turn is its prompt
tokens, its answer tokens, the seconds since the last answer, an earlier turn, and how many leading
tokens it shares with that one. docs/benchmarks.md says where the recordings come from.
"""

import argparse
import json
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from random import Random
from typing import NamedTuple

from baton.workload.rows import HASH_BLOCK_TOKENS, TraceRow
from baton.workload.script import Played, Script, Turn, open_loop
from baton.workload.summary import summarize
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.run import play
from scheduler_svc.sim.settings import ClusterSettings

DURATION_S, WARM_UP_S = 1200, 480
TTFT_MS, TPOT_MS, MAX_TOKENS = 5000, 50, 4096
LONGEST_THINK_S = 300
SYSTEM_PROMPT_IDS = 8192 // HASH_BLOCK_TOKENS
HOST_GIB = 128
PARTS = ("answer_cache", "host_cache", "prefix_pulls", "sessions")


class Recorded(NamedTuple):
    prompt_tokens: int
    answer_tokens: int
    think_s: float
    like: int
    shared_tokens: int


Recording = Sequence[Recorded]


def turns_of(
    recordings: Sequence[Recording], random: Random, ids: Iterator[int]
) -> Iterator[TraceRow]:
    """One agent's sessions, back to back. A turn is timed as if the last just met its targets."""
    at_s = random.uniform(0, WARM_UP_S / 2)
    # At a random moment, an agent is more likely to be in a long session, and somewhere within it.
    (recording,) = random.choices(recordings, [len(each) for each in recordings])
    first = random.randrange(len(recording))
    while True:
        name = f"s{next(ids)}"
        for number, hash_ids in enumerate(prompts_of(recording, ids)):
            if number < first:
                continue
            turn = recording[number]
            think_s = min(turn.think_s, LONGEST_THINK_S) if number > first else 0.0
            at_s += think_s
            yield TraceRow(
                *(at_s, turn.prompt_tokens, turn.answer_tokens, hash_ids, MAX_TOKENS),
                ttft_slo_ms=TTFT_MS,
                tpot_slo_ms=TPOT_MS,
                session_id=name,
                think_ms=think_s * 1e3,
            )
            at_s += (TTFT_MS + TPOT_MS * turn.answer_tokens) / 1e3
        recording, first = random.choice(recordings), 0
        random.randrange(len(recording))  # so that a seed gives the traces of vLLM's figures


def prompts_of(recording: Recording, ids: Iterator[int]) -> Iterator[list[int]]:
    prompts: list[list[int]] = []
    for turn in recording:
        system = list(range(min(SYSTEM_PROMPT_IDS, turn.prompt_tokens // HASH_BLOCK_TOKENS)))
        shared = turn.shared_tokens // HASH_BLOCK_TOKENS
        head = prompts[turn.like][:shared] if shared > len(system) else system
        new = -(-turn.prompt_tokens // HASH_BLOCK_TOKENS) - len(head)
        prompts.append(head + [next(ids) for _ in range(new)])
        yield prompts[-1]


def run(recordings: Sequence[Recording], agents: int, arguments: argparse.Namespace) -> Played:
    ids = count(SYSTEM_PROMPT_IDS)
    each = [turns_of(recordings, Random(f"{arguments.seed}/{n}"), ids) for n in range(agents)]
    if arguments.closed_loop:
        script = Script([map(Turn, rows) for rows in each], until_s=DURATION_S, warm_up_s=WARM_UP_S)
    else:
        rows = [row for rows in each for row in takewhile(lambda r: r.arrival_s < DURATION_S, rows)]
        script = Script(open_loop(sorted(rows, key=lambda r: r.arrival_s)), warm_up_s=WARM_UP_S)
    settings = replace(CoreSettings(), **dict.fromkeys(arguments.without, False))
    return play(script, ClusterSettings(host_gib=HOST_GIB), settings)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sessions", type=Path)
    parser.add_argument("counts", type=int, nargs="+", metavar="COUNT")
    parser.add_argument("--closed-loop", action="store_true")
    parser.add_argument("--without", choices=PARTS, nargs="+", default=[])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    lines = arguments.sessions.read_text().splitlines()
    recordings = [[Recorded(*turn) for turn in json.loads(line)] for line in lines]
    for agents in arguments.counts:
        began_s = time.process_time()
        rows, result = run(recordings, agents, arguments)
        summary = summarize(rows, result)
        assert not summary.failures, summary.failures
        counted = [r for r in result.records if r.arrival_s >= WARM_UP_S]
        cached = sum(r.cached_tokens for r in counted) / sum(
            rows[r.index].input_length for r in counted
        )
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        on_time = round(summary.attainment * len(counted))
        print(
            f"{agents} agents (simulated): {on_time} of {len(counted)} turns on time "
            f"({summary.attainment:.1%}), {cached:.1%} cached "
            f"({time.process_time() - began_s:.0f} s, {peak_mb:.0f} MB)",
            flush=True,
        )


if __name__ == "__main__":
    main()
