"""Policies that order prompts so that cached prefixes are used before they are evicted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from math import inf

from scheduler_svc.core.policies.base import Outlook, Policy
from scheduler_svc.core.request import Key, Request


class LongestPrefix(Policy):
    name = "lpm"
    needs_cache = True

    def key(self, request: Request, outlook: Outlook) -> Key:
        return (-outlook.cached_tokens(request),)

    def review(self, requests: Sequence[Request], outlook: Outlook) -> Sequence[Key]:
        return [self.key(request, outlook) for request in requests]


_UNRANKED = (inf,)
_Prompt = tuple[Sequence[int], Request]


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
        by_arrival = sorted(requests, key=lambda request: request.serial)
        walk = _walk([(outlook.block_hashes(request), request) for request in by_arrival], 0)
        places = {request: place for place, request in enumerate(walk)}
        return [(places[request],) for request in requests]


def _walk(prompts: list[_Prompt], depth: int) -> Iterator[Request]:
    """The prompts agree on their first `depth` blocks."""
    if len(prompts) == 1:
        yield prompts[0][1]
        return
    levels = zip(*(hashes[depth:] for hashes, _ in prompts), strict=False)
    depth += sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, levels))
    branches: defaultdict[object, list[_Prompt]] = defaultdict(list)
    for hashes, request in prompts:
        branches[hashes[depth] if depth < len(hashes) else request].append((hashes, request))
    for branch in sorted(branches.values(), key=len, reverse=True):
        yield from _walk(branch, depth + 1)
