"""The core's CPU time where one caller's input could cost everyone, beside an ordinary case.

    python -m benchmarks.scaling.worst_cases [CASE ...] [--released]

    quotas    a submit and a plan while 1,000 tenants with quotas wait, beside the same with none
    death     the longest call when 100 answers restart on 256 workers, beside that on 4
    logprobs  the longest call for a request for logprobs on 1,024 workers, beside that on 4
    refusal   a refusal by a full queue of 20,000 priorities, beside that with three

It runs on the simulator, and exits with 1 if a target is missed.
"""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

from benchmarks.scaling import probes
from benchmarks.scaling.trees import TODAY, measure, released_tree

MOST_TIMES = 2
LONGEST_CALL_MS = 50


def within_times(what: str, case_s: float, baseline_s: float) -> bool:
    ratio = case_s / baseline_s
    _show(what, case_s, baseline_s, f"{ratio:.2f} times (target {MOST_TIMES})")
    return ratio <= MOST_TIMES


def within_limit(what: str, case_s: float, baseline_s: float) -> bool:
    _show(what, case_s, baseline_s, f"(target {LONGEST_CALL_MS} ms)")
    return case_s * 1e3 < LONGEST_CALL_MS


def _show(what: str, case_s: float, baseline_s: float, verdict: str) -> None:
    print(f"{what:<16}{case_s * 1e3:9.3f} ms, beside {baseline_s * 1e3:7.3f} ms  {verdict}")


def quotas(tree: Path) -> bool:
    case, baseline = (measure(tree, probes.waiting_tenants, 1000, each) for each in (True, False))
    return all([*map(within_times, ("quotas: submit", "quotas: plan"), case, baseline)])


def death(tree: Path) -> bool:
    times_s = (measure(tree, probes.restart_after_death, workers, 100) for workers in (256, 4))
    return within_limit("death", *times_s)


def logprobs(tree: Path) -> bool:
    times_s = (measure(tree, probes.logprobs_request, workers) for workers in (1024, 4))
    return within_limit("logprobs", *times_s)


def refusal(tree: Path) -> bool:
    times_s = (measure(tree, probes.refusal, 20_000, priorities) for priorities in (20_000, 3))
    return within_times("refusal", *times_s)


def main() -> int:
    cases = {case.__name__: case for case in (quotas, death, logprobs, refusal)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=[*cases], metavar="CASE")
    parser.add_argument("--released", action="store_true", help="measure the release's core")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"no case is called {unknown.pop()}: choose from {', '.join(cases)}")
    with released_tree() if arguments.released else nullcontext(TODAY) as tree:
        met = [cases[name](tree) for name in arguments.cases]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
