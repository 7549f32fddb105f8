"""The quickest way for a worker to get a prompt's prefix: to load it, pull it or compute it."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.messages import Tier
from scheduler_svc.core.prediction.timing import Rate
from scheduler_svc.core.state.entities import Health, Request, Worker
from scheduler_svc.core.state.view import ClusterView


class Source(NamedTuple):
    worker: Worker
    tier: Tier
    blocks: int  # from the prompt's start

    def rate(self, target: Worker) -> Rate:
        return target.timing.copy_rate(self.worker is not target, self.tier is Tier.HOST)


class Fetch(NamedTuple):
    source: Source
    ms: float


def holders(view: ClusterView, request: Request, hashes: Sequence[int]) -> Iterable[Worker]:
    """The workers that are worth asking for a prefix."""
    fleet = view.fleet
    if len(fleet) <= tuning.WORKERS_ASKED:
        return fleet
    found = dict.fromkeys(fleet.prefixes.holders(hashes)[: 2 * tuning.WORKERS_ASKED])  # two tiers
    if turn := request.turn:  # the index may overlook the end of a prefix, or a short one
        places = (view.cache.last_on.get(turn.session), view.cache.kept_on.get(turn.session))
        found.update(dict.fromkeys(filter(None, places)))
    return found


def sources(view: ClusterView, request: Request, target: Worker, have: int) -> Iterator[Source]:
    """Those with enough more than that many blocks, its own host memory first."""
    hashes = target.hashes_of(request)
    have += tuning.LEAST_LOAD_BLOCKS - 1
    if have >= len(hashes):
        return
    if target.has_host_cache and (blocks := target.host.kv.cached(hashes)) > have:
        yield Source(target, Tier.HOST, blocks)
    for worker in holders(view, request, hashes) if target.shares else ():
        if worker is not target and is_peer(worker, target, view.now_s):
            if (on_device := worker.kv.cached(hashes)) > have:
                yield Source(worker, Tier.DEVICE, on_device)
            if (on_host := worker.host.kv.cached(hashes)) > max(have, on_device):
                yield Source(worker, Tier.HOST, on_host)


def is_peer(worker: Worker, other: Worker, now_s: float) -> bool:
    """Whether it can be asked to copy cached blocks to or from the other."""
    able = worker.shares and other.shares and worker.link == other.link
    stalled = Health.STALLED in (worker.health, other.health)
    return able and not (stalled or worker.drained or now_s < worker.avoided_until_s)


def cheapest(
    target: Worker, found: Sequence[Source], have: int, now_s: float, barred: Container[Worker] = ()
) -> list[Fetch]:
    """The loads, in turn, that save the most time over computing. There are at most two."""
    size, best, best_saved_ms = target.spec.block_tokens, list[Fetch](), -tuning.COPY_PREFERENCE_MS

    def load(source: Source, start: int) -> Fetch:
        tokens = (source.blocks - start) * size
        return Fetch(
            source, target.load_wait_ms(source.worker, now_s) + source.rate(target).ms(tokens)
        )

    found = [source for source in found if source.worker not in barred]
    ways = [[load(source, have)] for source in found]
    if ways and (own := found[0]).worker is target:
        longer = [each for each in found if each.blocks >= own.blocks + tuning.LEAST_LOAD_BLOCKS]
        ways += [[*ways[0], load(each, own.blocks)] for each in longer]
    for way in ways:
        compute_ms = target.timing.prefill_ms(have * size, way[-1].source.blocks * size)
        if (saved_ms := compute_ms - sum([each.ms for each in way])) > best_saved_ms:
            best, best_saved_ms = way, saved_ms
    return best


def expected_prefix(view: ClusterView, request: Request, target: Worker) -> tuple[int, float]:
    """The tokens that would need no computing there, and the time to load those that it lacks."""
    tokens = target.reusable_tokens(request)
    if request.hash_blocks is None or not (target.has_host_cache or target.shares):
        return tokens, 0.0
    have = tokens // target.spec.block_tokens
    found = list(sources(view, request, target, have))
    if not (found and (loads := cheapest(target, found, have, view.now_s))):
        return tokens, 0.0
    return loads[-1].source.blocks * target.spec.block_tokens, sum([each.ms for each in loads])
