"""The core's CPU time for a request, today and in the release, on the simulator.

    python -m benchmarks.scaling.request_cost fleet TRACES [--workers 4 64 256]
    python -m benchmarks.scaling.request_cost turn

    fleet   submit, report and plan for the chat suite at 15 requests a second for each worker,
            over the second that follows a ramp
    turn    the same, with hashing, for a turn that adds 1,000 tokens to 100,000 cached, from its
            arrival to the end of an answer of 16 tokens

It exits with 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.goodput import CONVERSATIONS
from benchmarks.scaling import probes
from benchmarks.scaling.trees import TODAY, measure, released_tree

FLEET_TARGET = 1.5
TURN_TARGET = 10
TURNS = 9


def fleet(arguments: argparse.Namespace, trees: dict[str, Path]) -> bool:
    sizes, growth = sorted(arguments.workers), {}
    run = (arguments.ramp_s, arguments.requests, arguments.hashed)
    for name, tree in trees.items():
        costs_s = []
        for workers in sizes:
            costs_s.append(measure(tree, probes.chat_request, str(arguments.traces), workers, *run))
            growth[name] = costs_s[-1] / costs_s[0]
            print(
                f"{name:<9}{workers:5} workers {costs_s[-1] * 1e3:8.3f} ms a request, "
                f"{growth[name]:5.2f} times that with {sizes[0]} (target {FLEET_TARGET})",
                flush=True,
            )
    return growth["today"] <= FLEET_TARGET


def turn(arguments: argparse.Namespace, trees: dict[str, Path]) -> bool:
    costs_s = {}
    for name, tree in trees.items():
        costs_s[name] = measure(tree, probes.cached_turn, arguments.cached_tokens, TURNS)
        print(f"{name:<9}{costs_s[name] * 1e3:8.3f} ms a turn", flush=True)
    if "released" not in costs_s:
        return True
    ratio = costs_s["released"] / costs_s["today"]
    print(f"today takes {ratio:.1f} times less (target {TURN_TARGET})")
    return ratio >= TURN_TARGET


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("part", choices=("fleet", "turn"))
    add("traces", type=Path, nargs="?", help="for fleet, the folder that goodput.py takes")
    add("--no-released", action="store_true", help="measure today's core alone")
    add("--workers", type=int, nargs="+", default=[4, 64, 256])
    add("--ramp-s", type=float, default=4.0, help="15 outlasts every answer, but is slow")
    add("--requests", type=int, default=1000, help="the fewest to measure at each size")
    add("--hashed", action="store_true", help="give the chat suite random tokens to hash")
    add("--cached-tokens", type=int, default=100_000)
    arguments = parser.parse_args()
    traces = arguments.traces
    if arguments.part == "fleet" and not (traces and (traces / CONVERSATIONS).is_file()):
        parser.error(f"fleet needs a folder with {CONVERSATIONS}")
    if any(workers < 2 or workers % 2 for workers in arguments.workers):
        parser.error("--workers must be even numbers from 2")
    if not (0 < arguments.ramp_s <= 1000 and arguments.requests > 0):
        parser.error("--ramp-s must be above 0 and at most 1,000, and --requests above 0")
    if not 0 < arguments.cached_tokens <= 120_000:
        parser.error("--cached-tokens must be from 1 to 120,000, to fit the context")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    part = fleet if arguments.part == "fleet" else turn
    if arguments.no_released:
        return int(not part(arguments, {"today": TODAY}))
    with released_tree() as released:
        return int(not part(arguments, {"today": TODAY, "released": released}))


if __name__ == "__main__":
    sys.exit(main())
