"""Measures vLLM's real engine loop with and without Baton's plug-in, on a pretended device.

    build/tools/vllm/bin/python -m benchmarks.vllm_plugin        after `make tools`

Baton's scheduler is a process of its own, and a step lasts 10 ms. Two things are measured:

- The steps that a request of priority 0 waits while priority 10 has all slots, or all KV. It
  arrives just before a step is scheduled, which is the worst moment for the plug-in.
- The CPU time of vLLM's scheduler for a step of 256 sequences. With the plug-in, that of all other
  threads is added, so gRPC counts too. The two take turns in short rounds, and the figure is the
  median over pairs of rounds.

It exits with 1 if a target is missed.
"""

import argparse
import gc
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from time import process_time, thread_time
from typing import Any, NamedTuple

from tests.support.cluster import Cluster
from tests.support.fakes.vllm_engine import Replica

MOST_STEPS = 3
MOST_ADDED = 0.10
BACKGROUND, BACKGROUND_TOKENS = 8, 200
SEQUENCES, PROMPT_TOKENS, ROUND_STEPS = 256, 512, 20

_ids = count()


class Crowd(NamedTuple):
    slots: int
    kv_blocks: int
    prompt_tokens: int
    urgent_tokens: int


CROWDS = {
    "all slots taken": Crowd(BACKGROUND, 4096, 256, 512),
    "all KV taken": Crowd(64, BACKGROUND * 80, 1024, 2048),
}


@contextmanager
def replica_of(address: str | None, **options: Any) -> Iterator[Replica]:
    name = f"replica-{next(_ids)}"
    # Baton is watched as by default, as that costs CPU too.
    settings = {"name": name, "served_model_name": name, "silence_timeout_s": 2}
    replica = Replica(address, baton=settings, context_tokens=4096, **options)
    with closing(replica):
        if address:
            replica.wait_attached()
        yield replica


def step_until(replica: Replica, condition: Callable[[], object]) -> None:
    for _ in range(5000):
        if condition():
            return
        replica.step()
    raise RuntimeError("the engine made no progress")


def steps_to_start(replica: Replica, crowd: Crowd) -> int:
    *names, urgent = (f"request-{next(_ids)}" for _ in range(BACKGROUND + 1))
    lows = [replica.submit(n, crowd.prompt_tokens, BACKGROUND_TOKENS, priority=10) for n in names]
    step_until(replica, lambda: all(low.token_ids for low in lows))
    if any(low.finish_reason for low in lows):
        raise RuntimeError("the background requests did not all run at once")
    answer = replica.submit(urgent, crowd.urgent_tokens, 1, priority=0)
    step_until(replica, lambda: answer.finish_reason)
    replica.engine.abort_requests(names)
    step_until(replica, lambda: not replica.engine.has_work())
    return replica.steps_waited(urgent)


def compare_waits(address: str, what: str, crowd: Crowd, trials: int, step_ms: float) -> bool:
    options = {"max_num_seqs": crowd.slots, "kv_blocks": crowd.kv_blocks, "step_ms": step_ms}
    with replica_of(None, **options) as plain, replica_of(address, **options) as plugged:
        plain.device.step_s = 0  # it waits for the same steps at any pace, and each time
        alone = steps_to_start(plain, crowd)
        waits = [steps_to_start(plugged, crowd) for _ in range(trials)]
    print(
        f"{what}: priority 0 waits {alone} steps without the plug-in, and with it "
        f"{statistics.median(waits):g} (median) and {max(waits)} (most of {trials}); "
        f"target {MOST_STEPS}"
    )
    return max(waits) <= MOST_STEPS


class Load:
    """Keeps all slots busy with answers of a given length, and times the scheduler's calls."""

    def __init__(self, replica: Replica, answer_tokens: int) -> None:
        self._replica, self._answer_tokens = replica, answer_tokens
        self._scheduler_s = 0.0
        for name in ("add_request", "schedule", "update_from_output"):
            setattr(replica.scheduler, name, self._timed(getattr(replica.scheduler, name)))
        # The first answers differ in length, so that they end in turn, and not before all run.
        shortest = answer_tokens - SEQUENCES + ROUND_STEPS
        self._live = [self._submit(shortest + index) for index in range(SEQUENCES)]
        step_until(replica, lambda: all(answer.token_ids for answer in self._live))

    def run_round(self) -> tuple[float, float]:
        """CPU seconds for a step: in the scheduler, and on other threads."""
        self._scheduler_s, others_s = 0.0, process_time() - thread_time()
        for _ in range(ROUND_STEPS):
            self._replica.step()
            self._live = [
                self._submit(self._answer_tokens) if answer.finish_reason else answer
                for answer in self._live
            ]
        others_s = process_time() - thread_time() - others_s
        return self._scheduler_s / ROUND_STEPS, others_s / ROUND_STEPS

    def _submit(self, max_tokens: int) -> Any:
        serial = next(_ids)
        return self._replica.submit(f"request-{serial}", PROMPT_TOKENS + serial % 16, max_tokens)

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            began_s = thread_time()
            result = function(*arguments)
            self._scheduler_s += thread_time() - began_s
            return result

        return timed


def compare_costs(
    address: str, what: str, answer_tokens: int, rounds: int, step_ms: float
) -> float:
    """Returns the share that the plug-in adds."""
    options = {"max_num_seqs": SEQUENCES, "kv_blocks": SEQUENCES * 256, "step_ms": step_ms}
    with replica_of(None, **options) as plain, replica_of(address, **options) as plugged:
        loads = Load(plain, answer_tokens), Load(plugged, answer_tokens)
        for load in loads:
            load.run_round()
        gc.freeze()
        pairs = [(loads[0].run_round()[0], *loads[1].run_round()) for _ in range(rounds)]
        if not plugged.scheduler.network.epoch:
            raise RuntimeError("the plug-in lost Baton")
    added = statistics.median((own + others) / alone for alone, own, others in pairs) - 1
    alone_ms, own_ms, others_ms = (statistics.median(s) * 1e3 for s in zip(*pairs, strict=True))
    print(
        f"{what}: {alone_ms:.2f} ms a step without the plug-in, and with it {own_ms:.2f} ms and "
        f"{others_ms:.2f} ms on other threads: {added:+.1%}"
    )
    return added


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=15, help="Urgent requests in each case.")
    parser.add_argument("--rounds", type=int, default=12, help="Pairs of rounds in each case.")
    parser.add_argument("--step-ms", type=float, default=10)
    arguments = parser.parse_args()
    trials, rounds, step_ms = arguments.trials, arguments.rounds, arguments.step_ms
    if not (trials >= 1 and 1 <= rounds <= 60 and 0 <= step_ms <= 1000):
        parser.error("--trials must be at least 1, --rounds 1 to 60, and --step-ms 0 to 1000")
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        cluster.wait_ready()
        address = cluster.address
        met = [compare_waits(address, *case, trials, step_ms) for case in CROWDS.items()]
        steady = f"{SEQUENCES} sequences (target under {MOST_ADDED:.0%})"
        met.append(compare_costs(address, steady, 3000, rounds, step_ms) < MOST_ADDED)
        compare_costs(address, "the same, one replaced in each step", SEQUENCES, rounds, step_ms)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
