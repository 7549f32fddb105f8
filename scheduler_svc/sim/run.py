"""Plays a trace against a simulated cluster."""

from collections.abc import Callable, Sequence
from functools import partial

from baton.config.settings import SettingError
from baton.profile import Profile, load_profile
from baton.workload.rows import Run, TraceRow
from scheduler_svc.core.messages import Role, WorkerSpec
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.cluster import Cluster
from scheduler_svc.sim.settings import ClusterSettings
from scheduler_svc.sim.violation import require
from scheduler_svc.sim.worker import LoopSettings

_PROGRESS_EVERY = 50


def simulate(
    rows: Sequence[TraceRow],
    cluster: ClusterSettings,
    core: CoreSettings,
    progress: Callable[[int], None] | None = None,
) -> Run:
    """`progress` is told how many requests have ended."""
    profile = load_profile(cluster.profile)
    sim = Cluster(core, profile, check=cluster.check)
    loop = LoopSettings(cluster.report_interval_ms, cluster.overlap)
    for role, workers in ((Role.PREFILL, cluster.prefill), (Role.DECODE, cluster.decode)):
        for number in range(workers):
            sim.start_worker(_spec(f"{role}-{number}", role, cluster, profile), loop)
    if not sim.core.ready:
        least = "one worker" if core.lending else "one worker of each role with --no-lending"
        raise SettingError(f"--prefill and --decode must give at least {least}")

    clients = [Client(index, row) for index, row in enumerate(rows)]
    for client in clients:
        sim.clock.at(_submitted_s(client.row, profile), partial(sim.submit, client))
    for goal in [*range(_PROGRESS_EVERY, len(rows), _PROGRESS_EVERY), len(rows)]:
        sim.run(done=partial(_has_ended, sim, goal))
        require(sim.ended >= goal, f"{len(sim.live)} requests never ended")
        if progress:
            progress(sim.ended)
    return Run(
        [client.record for client in clients],
        sim.gaps_ms,
        {name: worker.marks for name, worker in sim.workers.items()},
        sorted(sim.preemptions),
    )


def _submitted_s(row: TraceRow, profile: Profile) -> float:
    """A request's overheads are all spent on its way in, where most of them really are."""
    overhead_ms = (
        profile.overheads.request_ms + profile.overheads.prompt_token_ms * row.input_length
    )
    return row.arrival_s + (profile.message_ms + overhead_ms) / 1e3


def _has_ended(sim: Cluster, requests: int) -> bool:
    return sim.ended >= requests


def _spec(name: str, role: Role, cluster: ClusterSettings, profile: Profile) -> WorkerSpec:
    if cluster.kv_tokens < cluster.block_tokens:
        raise SettingError(f"--kv-tokens must be at least one block, {cluster.block_tokens}")
    block_bytes = cluster.block_tokens * profile.kv_bytes_per_token
    return WorkerSpec(
        name=name,
        role=role,
        weights="simulated",
        context_tokens=profile.context_tokens,
        block_tokens=cluster.block_tokens,
        kv_bytes_per_token=profile.kv_bytes_per_token,
        kv_blocks=cluster.kv_tokens // cluster.block_tokens,
        max_sequences=cluster.max_sequences,
        batch_tokens=cluster.batch_tokens,
        costs=profile.costs,
        batches_in_flight=cluster.batches_in_flight,
        host_blocks=int(profile.host_gib * 2**30) // max(1, block_bytes),
        can_chunk=cluster.chunking,
        can_prefetch=True,
    )
