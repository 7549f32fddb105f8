"""Policies that order prompts so that cached prefixes are used before they are evicted."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from math import inf

from scheduler_svc.core.policies.base import Outlook, Policy
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.request import Key


class LongestPrefix(Policy):
    name = "lpm"
    needs_cache = True

    def key(self, request: Request, outlook: Outlook) -> Key:
        return (-outlook.cached_tokens(request),)

    def review(self, requests: Sequence[Request], outlook: Outlook) -> Sequence[Key]:
        return [self.key(request, outlook) for request in requests]


_UNRANKED = (inf,)
_Prompt = tuple[list[int], Request]


class HeaviestBranch(Policy):
    """Walks the tree of the prompts' prefixes depth first, into the fullest branch first."""

    name = "dfs-weight"
    needs_cache = True

    def key(self, request: Request, outlook: Outlook) -> Key:
        return _UNRANKED

    def review(self, requests: Sequence[Request], outlook: Outlook) -> Sequence[Key]:
        # A branch gets lighter as it is served. Walking again only for newcomers finishes it.
        if all(request.key != _UNRANKED for request in requests):
            return [request.key for request in requests]
        walk = _walk([(list(outlook.block_hashes(request)), request) for request in requests])
        places = {request: place for place, request in enumerate(walk)}
        return [(places[request],) for request in requests]


def _walk(prompts: list[_Prompt]) -> Iterator[Request]:
    """Once the prompts are sorted by their hashes, every branch of the tree is a run of them."""
    prompts.sort(key=lambda prompt: prompt[0])
    serials = [request.serial for _, request in prompts]
    stack = [range(len(prompts))]
    while stack:
        run = stack.pop()
        if len(run) == 1:
            yield prompts[run.start][1]
        else:  # the heaviest, then the oldest, goes on top
            branches = _branches(prompts, run)
            stack += sorted(branches, key=lambda b: (len(b), -min(serials[b.start : b.stop])))


def _branches(prompts: list[_Prompt], run: range) -> Iterator[range]:
    first, last = prompts[run.start][0], prompts[run.stop - 1][0]
    depths = range(min(len(first), len(last)))
    depth = bisect_left(depths, True, key=lambda depth: first[depth] != last[depth])

    def fork(prompt: _Prompt) -> list[int]:
        return prompt[0][depth : depth + 1]

    start = run.start
    while start < run.stop:
        taken = fork(prompts[start])  # empty for a prompt that ends here
        stop = bisect_right(prompts, taken, start, run.stop, key=fork) if taken else start + 1
        yield range(start, stop)
        start = stop
