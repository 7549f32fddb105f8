"""Checks fast paths in turn, each on top of those that passed, so a clash is the later one's."""

import logging
from collections.abc import Callable, Iterator

from worker_runtime.fast_paths import NEEDS, FastPath, FastPaths
from worker_runtime.models.checks.verdict import Outcome, Verdict

log = logging.getLogger(__name__)

# Takes a path and those that have passed. Says how near plain torch it came, or raises.
Check = Callable[[FastPath, FastPaths], str]


def check_paths(paths: FastPaths, check: Check) -> Iterator[tuple[FastPath, Verdict]]:
    passed: FastPaths = frozenset()
    for path in filter(paths.__contains__, FastPath):
        if path in NEEDS and NEEDS[path] not in passed:
            yield path, Verdict(Outcome.NOT_APPLICABLE, f"it needs {NEEDS[path]}")
            continue
        log.info("checking fast path %s", path)
        try:
            verdict = Verdict(Outcome.OK, check(path, passed))
            passed |= {path}
        except Exception as error:  # what Triton and CUDA's libraries raise has no common base
            verdict = Verdict.of(error)
        yield path, verdict
