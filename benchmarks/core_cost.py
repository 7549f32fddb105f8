"""Measures the CPU time of Baton's core beside that of vLLM's scheduler, with no model or network.

    build/tools/vllm/bin/python -m benchmarks.core_cost        after `make tools`
    .venv/bin/python -m benchmarks.core_cost --no-vllm

A step is `schedule` and `update_from_output` for vLLM. For Baton it is `report` and `plan`, when a
worker with the default interval would report. What a worker would send is built outside the timed
part. Both cache prefixes, and both get a prompt as
packed integers, as their front ends hand it over. They take turns in short rounds, and each figure
is the median of the rounds' means. It exits with 1 if a target is missed.
"""

import argparse
import gc
import statistics
import sys
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from time import process_time
from typing import Protocol

import numpy as np

from baton.costs import StepCosts, StepShape
from baton.decode_runs import REPORT_INTERVAL_MS, ReportBatcher
from baton.hashing import block_hashes
from scheduler_svc.core import messages
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.plan import Batch, Grants, Place, Plan

BLOCK_TOKENS = 16
BATCH_TOKENS = 8192
DECODE_PROMPT_TOKENS = 512
ADMITTED_TOKENS = 2048
WARM_TOKENS = 16
ROUND_STEPS = 32  # a whole number of blocks and of grant renewals
ROUND_PROMPTS = 20
DECODE_TARGET = 100
ADMISSION_TARGET = 3

# Those of the profile h100-llama3-8b.
COSTS = StepCosts(6.5, 0.0088, 1.6, 0.0216, 0.005, 4.5e-5, 1.55e-6)


class Subject(Protocol):
    """A scheduler and a pretended worker. `cpu_s` grows by the scheduler's own work only."""

    cpu_s: float

    def submit(self, prompt: np.ndarray, max_tokens: int, priority: int) -> None: ...

    def step(self) -> int:
        """Returns how many tokens were sampled."""


class Baton:
    def __init__(self, sequences: int, kv_blocks: int) -> None:
        self.cpu_s = self._now_s = 0.0
        self._ids = count()
        self._core = Scheduler(CoreSettings())
        spec = messages.WorkerSpec(
            name="worker",
            role=messages.Role.MIXED,
            weights="weights",
            context_tokens=8192,
            block_tokens=BLOCK_TOKENS,
            kv_bytes_per_token=2**17,
            kv_blocks=kv_blocks,
            max_sequences=sequences,
            batch_tokens=BATCH_TOKENS,
            costs=COSTS,
        )
        self._worker = self._core.join(spec, self._now_s)
        self._batcher = ReportBatcher(REPORT_INTERVAL_MS / 1e3, CoreSettings().report_steps)
        self._lengths: dict[int, int] = {}  # as the worker has them, which is ahead of the core
        self._placed: dict[int, Request] = {}
        self._granted: dict[int, int] = {}
        self._batches: deque[Batch] = deque()

    def submit(self, prompt: np.ndarray, max_tokens: int, priority: int) -> None:
        token_ids = array("i", prompt.tobytes())
        began_s = process_time()
        request = Request(
            str(next(self._ids)),
            len(token_ids),
            self._now_s,
            priority=priority,
            max_tokens=max_tokens,
            ignore_eos=True,
            hash_blocks=partial(block_hashes, token_ids, salt=""),
        )
        self._core.submit(request, self._now_s)
        plan = self._core.plan(self._now_s)
        self.cpu_s += process_time() - began_s
        self._obey(plan)

    def step(self) -> int:
        tokens, report = self._run_step()
        if report.batch or report.updates or self._batcher.is_due(self._now_s):
            report = report._replace(runs=self._batcher.take(self._now_s))
            began_s = process_time()
            self._core.report(self._worker, report, self._now_s)
            plan = self._core.plan(self._now_s)
            self.cpu_s += process_time() - began_s
            self._obey(plan)
        return tokens

    def _run_step(self) -> tuple[int, messages.Report]:
        """Returns how many tokens it sampled, and its report but for the decodes."""
        placed, lengths = self._placed, self._lengths
        decodes = [
            a for a, r in placed.items() if r.output and lengths[a] <= self._granted.get(a, 0)
        ]
        shape = StepShape(len(decodes), sum(lengths[attempt] for attempt in decodes))
        done, firsts = None, []
        if self._batches:
            chunks = self._batches.popleft().chunks
            done = messages.BatchDone([c.end for c in chunks], [c.end - c.start for c in chunks])
            firsts = [c.attempt for c in chunks if c.end == lengths[c.attempt]]
            for chunk in chunks:
                shape = shape.with_chunk(chunk.start, chunk.end)
        if decodes:
            self._batcher.add(decodes, [7] * len(decodes))
        updates = []
        for attempt in decodes + firsts:
            lengths[attempt] += 1
            if lengths[attempt] == placed[attempt].limit:
                del placed[attempt], lengths[attempt]
                updates.append(messages.Update(attempt, messages.UpdateKind.FINISHED))
        step = messages.Step(shape, COSTS.step_ms(shape))
        self._now_s += step.duration_ms / 1e3
        report = messages.Report(step, done, firsts, [7] * len(firsts), updates)
        return len(decodes) + len(firsts), report

    def _obey(self, plan: Plan) -> None:
        for order in plan.orders.get(self._worker, ()):
            if isinstance(order, Place):
                self._placed[order.attempt] = order.request
                self._lengths[order.attempt] = order.request.length
            elif isinstance(order, Batch):
                self._batches.append(order)
            elif isinstance(order, Grants):
                self._granted.update(zip(order.attempts, order.positions, strict=True))
            else:
                raise RuntimeError(f"with room for everything, the core ordered {order}")


class Vllm:
    def __init__(self, sequences: int, kv_blocks: int) -> None:
        self.cpu_s = 0.0
        self._ids = count()
        self._vllm = import_module("tests.support.fakes.vllm_config")
        self._scheduler = self._vllm.make_scheduler(
            kv_blocks=kv_blocks, max_num_seqs=sequences, max_num_batched_tokens=BATCH_TOKENS
        )

    def submit(self, prompt: np.ndarray, max_tokens: int, priority: int) -> None:
        request_id, sampling = str(next(self._ids)), self._vllm.make_sampling(max_tokens)
        began_s = process_time()
        request = self._vllm.make_request(request_id, prompt, sampling, priority=priority)
        self._scheduler.add_request(request)
        self.cpu_s += process_time() - began_s

    def step(self) -> int:
        began_s = process_time()
        step = self._scheduler.schedule()
        self.cpu_s += process_time() - began_s
        ids, requests = list(step.num_scheduled_tokens), self._scheduler.requests
        tokens = [[] if requests[each].is_prefill_chunk else [7] for each in ids]
        output = self._vllm.make_output(ids, tokens)
        began_s = process_time()
        self._scheduler.update_from_output(step, output)
        self.cpu_s += process_time() - began_s
        return sum(map(len, tokens))


Kind = Callable[[int, int], Subject]


def prompt_of(tokens: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(32_000, size=tokens, dtype=np.int32)


def decoding(kind: Kind, sequences: int, rounds: int) -> Callable[[], float]:
    """Returns a function that runs one round, and gives the seconds for each token."""
    max_tokens = 2048 + rounds * ROUND_STEPS
    subject = kind(sequences, sequences * (DECODE_PROMPT_TOKENS + max_tokens + 64) // BLOCK_TOKENS)
    for index in range(sequences):  # of unequal lengths, so that their blocks fill in turn
        prompt = prompt_of(DECODE_PROMPT_TOKENS + index % BLOCK_TOKENS, index)
        subject.submit(prompt, max_tokens, index % 3)
    if not any(subject.step() == sequences for _ in range(2000)):
        raise RuntimeError(f"{sequences} sequences never ran at once")
    for _ in range(WARM_TOKENS):
        subject.step()

    def run_round() -> float:
        before_s = subject.cpu_s
        tokens = sum(subject.step() for _ in range(ROUND_STEPS))
        if tokens != sequences * ROUND_STEPS:
            raise RuntimeError(f"{sequences * ROUND_STEPS - tokens} decodes were left out")
        return (subject.cpu_s - before_s) / tokens

    return run_round


def admitting(kind: Kind, rounds: int) -> Callable[[], float]:
    """The same for a new prompt on an idle worker, from its arrival to its first token."""
    subject = kind(64, (rounds + 2) * ROUND_PROMPTS * (ADMITTED_TOKENS // BLOCK_TOKENS + 1))
    seeds = count()

    def admit() -> float:
        before_s = subject.cpu_s
        subject.submit(prompt_of(ADMITTED_TOKENS, next(seeds)), 2, 0)
        first = subject.step()
        spent_s = subject.cpu_s - before_s
        if (first, subject.step()) != (1, 1):
            raise RuntimeError("an answer of two tokens did not take two steps")
        return spent_s

    def run_round() -> float:
        return statistics.mean(admit() for _ in range(ROUND_PROMPTS))

    run_round()
    return run_round


def compare(what: str, runs: Sequence[Callable[[], float]], rounds: int, target: int) -> bool:
    """Prints one line. `runs` has Baton's, and then vLLM's if it is measured."""
    gc.collect()
    gc.freeze()  # as both programs do once they have started
    seconds = zip(*([run() for run in runs] for _ in range(rounds)), strict=True)
    ours_us, *theirs_us = (statistics.median(each) * 1e6 for each in seconds)
    gc.unfreeze()
    line = f"{what:<40} Baton {ours_us:7.2f} us"
    for each_us in theirs_us:
        line += f"   vLLM {each_us:7.2f} us   {each_us / ours_us:5.1f} times less (target {target})"
    print(line, flush=True)
    return all(each_us >= target * ours_us for each_us in theirs_us)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--no-vllm", action="store_true", help="Measure Baton alone.")
    parser.add_argument("--sequences", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    rounds = arguments.rounds
    if not (1 <= rounds <= 100 and all(1 <= n <= 4096 for n in arguments.sequences)):
        parser.error("--rounds must be from 1 to 100, and --sequences from 1 to 4096")
    if not (arguments.no_vllm or find_spec("vllm")):
        parser.error("vLLM is missing: use build/tools/vllm/bin/python, or pass --no-vllm")
    kinds: list[Kind] = [Baton] if arguments.no_vllm else [Baton, Vllm]
    met = []
    for sequences in arguments.sequences:
        runs = [decoding(kind, sequences, rounds) for kind in kinds]
        met.append(compare(f"a decoded token, {sequences} sequences", runs, rounds, DECODE_TARGET))
    runs = [admitting(kind, rounds) for kind in kinds]
    met.append(compare(f"admitting {ADMITTED_TOKENS} tokens", runs, rounds, ADMISSION_TARGET))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
