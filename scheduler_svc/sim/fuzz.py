"""Fault runs: one seed decides a small cluster, its settings, its load and what goes wrong.

python -m scheduler_svc.sim.fuzz FIRST_SEED [SEEDS]
"""

import argparse
import sys
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from random import Random

from baton.profile import BUILT_IN
from baton.workload.rows import TraceRow
from scheduler_svc.core import policies
from scheduler_svc.core.messages import ORDINARY, Feature, Role, WorkerSpec
from scheduler_svc.core.settings import CoreSettings, TenantSettings
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.sim import cache_invariants, conversations, overloads
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.cluster import Cluster
from scheduler_svc.sim.faults import Faults
from scheduler_svc.sim.server import SimulatedServer
from scheduler_svc.sim.violation import require
from scheduler_svc.sim.worker import LoopSettings

PROFILE = BUILT_IN["h100-llama3-8b"]
_FAULTY_S = 0.8
_SETTLE_S = 120.0
_SERVERS_EVERY = 5  # seeds
_PLAIN_EVERY = 4  # with workers that have no tiers, and no sessions
_SESSIONS_FROM_INDEX = 1000
_OVERLOADS_EVERY = 50
_LARGE_FLEET_EVERY = 7
_SMALLEST_KV_TOKENS = 192
_PASSTHROUGH = frozenset({Feature.PASSTHROUGH})
_RESUMABLE = _PASSTHROUGH | {Feature.RENDERS}


def run_seed(seed: int) -> list[Client]:
    """Raises Violation, or whatever else a bug in the core raises."""
    random = Random(seed)
    settings = random_settings(random)
    caches = Random(f"caches {seed}") if seed % _PLAIN_EVERY else None
    if caches:
        settings = conversations.vary_settings(settings, caches)
    sim = Cluster(settings, PROFILE, check=True)
    specs = random_workers(random)
    if large := seed % _LARGE_FLEET_EVERY == 3:  # so that groups are longer than a short list
        specs = [replace(spec, name=f"{spec.name}{copy}") for spec in specs for copy in "abcd"]
    # Variants draw from their own generator, so a new one leaves the rest of each run as it is.
    variant = Random(f"variant {seed}")
    servers = seed % _SERVERS_EVERY == 0
    loops = Random(f"loops {seed}")
    for spec in specs:
        varied = as_server(spec, variant) if servers else prefetching(spec, variant)
        varied = conversations.with_tiers(varied, caches) if caches else varied
        sim.start_worker(varied, random_loop(loops))
    faults = Faults(sim, random)
    clients = [
        random_client(random, index) for index in range(random.randint(4, 60 if large else 20))
    ]
    if caches:
        clients += conversations.add_sessions(sim, caches, _SESSIONS_FROM_INDEX, _FAULTY_S)
    if servers:
        add_server_traffic(sim, clients, variant)
    for client in clients:
        sim.clock.at(client.row.arrival_s, partial(sim.submit, client))
    for _ in range(random.randint(0, 14)):
        sim.clock.at(random.uniform(0, _FAULTY_S), faults.inject)
    sim.run(until_s=_FAULTY_S)
    settle(sim, faults, clients)
    if seed % _OVERLOADS_EVERY == _OVERLOADS_EVERY - 1:
        clients += overloads.check_urgent_first(seed) + overloads.check_nothing_starves(seed)
    return clients


def settle(sim: Cluster, faults: Faults, clients: list[Client]) -> None:
    """The faults stop. Every request must then end, and for a reason that is its own."""
    faults.stop()
    sim.run(until_s=sim.clock.now_s + _SETTLE_S)
    require(not sim.live, f"these never ended: {[client.request for client in sim.live]}")
    for client in clients:
        row, outcome = client.row, client.record.outcome
        wanted = row.input_length + (row.max_tokens or len(client.received) + 1)
        excuses: dict[str, bool] = {
            Outcome.FINISHED: not client.poison,
            Outcome.CANCELLED: client in faults.cancelled,
            Outcome.TOO_LARGE: wanted > _SMALLEST_KV_TOKENS or client.needs != ORDINARY,
            Outcome.OVERLOADED: len(clients) > sim.settings.max_waiting_requests,
            Outcome.WEIGHTS_GONE: faults.rolled_out,
            Outcome.CUT_OFF: client.needs == _PASSTHROUGH and bool(client.received),
            Outcome.FAILED: client.poison,
        }
        require(excuses[outcome], f"{client.name} ended as {outcome}: {client.record.detail}")
    require(not sim.core.state.requests, f"these never ended: {list(sim.core.state.requests)}")
    for stream in sim.streams.values():
        require(not stream.worker.pool.used, f"{stream.core_worker.name} still holds blocks")
        if stream.core_worker.has_host_cache:
            cache_invariants.check_nothing_leaked(stream.core_worker, stream.worker.host)
    require(not sim.core.state.cache.copies, "a copy of cached blocks never ended")
    conversations.check_hits(clients, sim.settings)


def random_settings(random: Random) -> CoreSettings:
    choose = random.choice
    return CoreSettings(
        policy=choose(list(policies.BUILT_IN)),
        higher_priority_first=choose((False, False, True)),
        preemption_threshold=choose((0, 0, 10)),
        preemption_mode=choose(("auto", "auto", "pause", "swap", "move", "recompute")),
        lending=choose((True, False)),
        lend_after_ms=choose((0.0, 50.0)),
        max_wait_s=choose((0.2, 1.0, 30.0)),
        overdue_share=choose((0.05, 0.5)),
        prefix_cache=choose((True, True, False)),
        share_cache=choose((True, False)),
        grant_tokens=choose((1, 4, 8, 32)),
        reserve_clip_tokens=choose((0, 4096)),
        max_prompt_share=choose((1.0, 0.3)),
        max_partial_prompts=choose((1, 2)),
        max_waiting_requests=choose((8, 1000, 1000, 1000)),
        shortlist=choose((0, 1, 2, 2)),
        pinned_headroom=choose((0.0, 0.2, 0.9)),
        transfer_timeout_s=0.2,
        stall_timeout_s=0.4,
        tenants={"b": TenantSettings(weight=2, kv_quota_tokens=choose((None, 400)))},
    )


def random_workers(random: Random) -> list[WorkerSpec]:
    choose = random.choice
    base = WorkerSpec(
        name="",
        role=Role.MIXED,
        weights="old",
        context_tokens=1024,
        block_tokens=(block_tokens := choose((4, 16, 48))),
        kv_bytes_per_token=PROFILE.kv_bytes_per_token,
        kv_blocks=0,
        max_sequences=0,
        batch_tokens=0,
        costs=PROFILE.costs,
        encoder_tokens=24,
    )
    roles = [Role.PREFILL, Role.DECODE, *random.choices(list(Role), k=random.randint(0, 2))]
    return [
        replace(
            base,
            name=f"{role}-{number}",
            role=role,
            kv_blocks=choose((_SMALLEST_KV_TOKENS, 288, 960)) // block_tokens,
            max_sequences=choose((1, 2, 4, 16)),
            batch_tokens=choose((10, 64, 512)),
            batches_in_flight=choose((1, 2, 3)),
            host_blocks=choose((0, 200, 2000)) // block_tokens,
            can_chunk=random.random() < 0.9,
            can_pause=random.random() < 0.9,
            can_cache=random.random() < 0.9,
            can_transfer=role is not Role.MIXED or choose((True, False)),
        )
        for number, role in enumerate(roles)
    ]


def random_loop(random: Random) -> LoopSettings:
    """Some workers send runs, at one interval or another, and some list each step's tokens."""
    return LoopSettings(random.choice((None, None, 0, 10, 25, 100)), random.random() < 0.75)


def prefetching(spec: WorkerSpec, random: Random) -> WorkerSpec:
    """With KV so large that even these short prompts are worth sending ahead."""
    if not (spec.can_cache and spec.can_transfer) or random.random() < 0.5:
        return spec
    return replace(spec, can_prefetch=True, kv_bytes_per_token=8 * spec.kv_bytes_per_token)


def as_server(spec: WorkerSpec, random: Random) -> WorkerSpec:
    """A worker that needs no partner may stay as it is, beside the servers."""
    if spec.role is Role.MIXED and random.random() < 0.3:
        return spec
    passes = spec.role is not Role.MIXED or random.random() < 0.5
    features = ORDINARY | _RESUMABLE if passes else ORDINARY
    spec = replace(spec, can_chunk=False, can_pause=False, can_cache=False, host_blocks=0)
    return replace(spec, self_paced=True, features=features, can_evict=random.random() < 0.5)


def add_server_traffic(sim: Cluster, clients: list[Client], random: Random) -> None:
    """Makes some clients pass through, and gives the servers requests of their own."""

    def add_own_request(name: str, client: Client, running: bool) -> None:
        server = sim.workers[name]
        assert isinstance(server, SimulatedServer)
        server.add_own_request(client, running)

    for client in clients:
        client.poison = False
        if random.random() < 0.4:
            client.needs = random.choice((_PASSTHROUGH, _PASSTHROUGH, _RESUMABLE))
            client.encoder_spans, client.streams = (), random.random() < 0.7
    specs = (worker.spec for worker in sim.workers.values())
    owners = [spec.name for spec in specs if spec.self_paced and spec.role is Role.MIXED]
    for index in range(len(clients), len(clients) + random.randint(0, 16) * bool(owners)):
        own = random_client(random, index)
        sim.clock.at(
            own.row.arrival_s,
            partial(add_own_request, random.choice(owners), own, random.random() < 0.2),
        )


def random_client(random: Random, index: int) -> Client:
    choose = random.choice
    prompt, answer = random.randint(1, choose((20, 120, 200))), random.randint(1, choose((4, 48)))
    ignore_eos, targets = random.random() < 0.3, random.random() < 0.4
    row = TraceRow(
        arrival_s=random.uniform(0, choose((0.1, 0.6))),
        input_length=prompt,
        output_length=answer,
        hash_ids=choose(((), (1,), (1,), (2,))),
        max_tokens=answer if ignore_eos else choose((None, answer, 80)),
        ignore_eos=ignore_eos,
        priority=choose((0, 5, 10, 20)),
        tenant=choose("aab"),
        ttft_slo_ms=choose((30.0, 500.0)) if targets else 0.0,
        tpot_slo_ms=choose((5.0, 9.0, 40.0)) if targets else 0.0,
    )
    has_images = not row.hash_ids and random.random() < 0.5
    spans = [range(start, start + 20) for start in range(3, prompt - 20, 30)] if has_images else []
    client = Client(index, row, encoder_spans=spans)
    client.poison = random.random() < 0.003
    return client


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs the core under seeded faults.")
    parser.add_argument("first_seed", type=int)
    parser.add_argument("seeds", type=int, nargs="?", default=1)
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        try:
            outcomes.update(client.record.outcome for client in run_seed(seed))
        except Exception:
            traceback.print_exc()
            print(f"Seed {seed} failed. Replay it: {replay_command(seed)}", file=sys.stderr)
            return 1
    print(f"{arguments.seeds} seeds, no violation. Requests: {dict(outcomes.most_common())}")
    return 0


def replay_command(seed: int) -> str:
    return f"python -m scheduler_svc.sim.fuzz {seed}"


if __name__ == "__main__":
    sys.exit(main())
