"""The part of a fault run that has tiers of cache, and sessions that use them."""

from dataclasses import replace
from functools import partial
from itertools import groupby, takewhile
from random import Random

from baton.workload.rows import TraceRow
from scheduler_svc.core.messages import WorkerSpec
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.cluster import Cluster
from scheduler_svc.sim.violation import require

_ID_TOKENS = 8
_LONGEST_TURN_TOKENS = 190


def vary_settings(settings: CoreSettings, random: Random) -> CoreSettings:
    return replace(
        settings,
        answer_cache=random.random() < 0.9,
        host_cache=random.random() < 0.9,
        prefix_pulls=random.random() < 0.9,
        sessions=random.random() < 0.9,
        max_sessions=random.choice((2, 1000, 1000)),
    )


def with_tiers(spec: WorkerSpec, random: Random) -> WorkerSpec:
    """With KV so small that even these short prompts are quicker to copy than to compute."""
    if not spec.can_cache or random.random() < 0.1:
        return spec
    on_host = random.random() < 0.85
    return replace(
        spec,
        kv_bytes_per_token=random.choice((spec.kv_bytes_per_token, 16_384)),
        can_cache_answers=random.random() < 0.9,
        can_cache_on_host=on_host,
        can_share=spec.can_transfer and random.random() < 0.9,
        host_cache_blocks=on_host * random.choice((0, 150, 400)) // spec.block_tokens,
        max_host_cached_blocks=random.choice((0, 0, 300)) // spec.block_tokens,
    )


def add_sessions(sim: Cluster, random: Random, first_index: int, until_s: float) -> list[Client]:
    """Tenants reuse each other's ids and texts. Turns may overlap, and depart from the last."""
    clients: list[Client] = []
    for _ in range(random.choice((0, 20))):  # as if they had been evicting each other already
        sim.core.state.cache.sessions.note_return(missed=True, now_s=0.0)
    for number in range(random.randint(1, 6)):
        name, tenant = random.choice(("", "s", f"s{number}")), random.choice("aab")
        text = [0, 0, *range(100 * (number % 4) + 1, 100 * (number % 4) + 30)]
        at_s, prompt = random.uniform(0, until_s / 2), random.randint(10, 100)
        priority, target_ms = random.choice((0, 0, 10)), random.choice((0.0, 5.0, 500.0))
        while prompt + (answer := random.randint(1, 24)) < _LONGEST_TURN_TOKENS:
            if random.random() < 0.1:
                text[random.randrange(len(text))] += 1000
            row = TraceRow(
                *(at_s, prompt, answer, tuple(text), answer),
                priority=priority,
                tenant=tenant,
                ttft_slo_ms=target_ms,
                hash_block_tokens=_ID_TOKENS,
                session_id=name,
                ends_session=random.random() < 0.05,
            )
            clients.append(Client(first_index + len(clients), row))
            at_s += random.uniform(0, until_s / 2)
            prompt += answer + random.randint(0, 20)
        if name and random.random() < 0.5:
            sim.clock.at(random.uniform(0, at_s), partial(_end_session, sim, tenant, name))
    return clients


def check_hits(clients: list[Client], settings: CoreSettings) -> None:
    """Nobody found more cached than its own cache group had sent, whatever the tier."""
    for client in clients:
        row, record = client.row, client.record
        request = client.request
        if request is None or request.resumed or _started_twice(request):
            continue  # it may find what it computed itself
        group = settings.cache_salt(row.tenant)
        others = [
            other.row
            for other in clients
            if other is not client and settings.cache_salt(other.row.tenant) == group
        ]
        most = max((_shared_tokens(row, other) for other in others), default=0)
        require(record.cached_tokens <= most, f"{client.name} had a hit from outside its group")


def _started_twice(request: Request) -> bool:
    states = [state for state, _ in groupby(record.state for record in request.history)]
    return states.count(State.QUEUED) > 1


def _shared_tokens(row: TraceRow, other: TraceRow) -> int:
    if row.hash_block_tokens != other.hash_block_tokens:
        return 0
    pairs = zip(row.hash_ids, other.hash_ids, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) * row.hash_block_tokens


def _end_session(sim: Cluster, tenant: str, name: str) -> None:
    sim.notify(sim.core.end_session, tenant, name)
