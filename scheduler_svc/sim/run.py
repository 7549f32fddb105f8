"""Plays a trace against a simulated cluster."""

from collections.abc import Sequence
from functools import partial

from baton.config.settings import SettingError
from baton.profile import Profile
from baton.workload.rows import Run, TraceRow
from baton.workload.script import Played, Progress, Script, open_loop
from baton.workload.summary import counted
from scheduler_svc.core.messages import Role, WorkerSpec
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.sim.cache_meter import CacheMeter
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.cluster import Cluster
from scheduler_svc.sim.settings import ClusterSettings
from scheduler_svc.sim.violation import require
from scheduler_svc.sim.worker import LoopSettings

_PROGRESS_EVERY = 50


def simulate(rows: Sequence[TraceRow], cluster: ClusterSettings, core: CoreSettings) -> Run:
    """Sends each row at its timestamp."""
    return play(Script(open_loop(rows)), cluster, core).run


def play(
    script: Script,
    cluster: ClusterSettings,
    core: CoreSettings,
    progress: Progress = lambda ended, now_s: None,
) -> Played:
    profile = cluster.load_profile()
    sim = _start(cluster, core, profile)
    clients: list[Client] = []
    meter = CacheMeter(sim)

    def send(place: int) -> None:
        clients.append(client := Client(place, script.rows[place]))
        sim.clock.at(_submitted_s(client.row, profile), partial(sim.submit, client))

    def on_plan(plan: Plan) -> None:
        meter.on_plan(plan)
        for request in plan.ended:
            record = request.payload.record
            if (place := script.follow(record.index, record.finish_s)) is not None:
                send(place)

    def end_warm_up() -> None:
        del sim.gaps_ms[:]
        meter.restart()

    sim.on_plan = on_plan
    sim.clock.at(script.warm_up_s, end_warm_up)
    for place in range(len(script.rows)):
        send(place)
    _run_to_the_end(sim, clients, progress)
    steps = {name: worker.marks for name, worker in sim.workers.items()}
    records = [client.record for client in clients]
    rows, run = script.played(Run(records, sim.gaps_ms, steps, sorted(sim.preemptions)))
    run.cache = meter.finish(zip(*counted(rows, run), strict=True))
    return Played(rows, run)


def _run_to_the_end(sim: Cluster, clients: list[Client], progress: Progress) -> None:
    """`clients` grows as turns end."""
    while sim.ended < len(clients):
        done = partial(_has_ended, sim, sim.ended + _PROGRESS_EVERY, clients)
        sim.run(done=done)
        require(done(), f"{len(sim.live)} requests never ended")
        progress(sim.ended, sim.clock.now_s)


def _start(cluster: ClusterSettings, core: CoreSettings, profile: Profile) -> Cluster:
    sim = Cluster(core, profile, check=cluster.check)
    loop = LoopSettings(cluster.report_interval_ms, cluster.overlap)
    for role, workers in ((Role.PREFILL, cluster.prefill), (Role.DECODE, cluster.decode)):
        for number in range(workers):
            sim.start_worker(_spec(f"{role}-{number}", role, cluster, profile), loop)
    if not sim.core.ready:
        least = "one worker" if core.lending else "one worker of each role with --no-lending"
        raise SettingError(f"--prefill and --decode must give at least {least}")
    return sim


def _submitted_s(row: TraceRow, profile: Profile) -> float:
    """A request's overheads are all spent on its way in, where most of them really are."""
    overhead_ms = (
        profile.overheads.request_ms + profile.overheads.prompt_token_ms * row.input_length
    )
    return row.arrival_s + (profile.message_ms + overhead_ms) / 1e3


def _has_ended(sim: Cluster, goal: int, clients: list[Client]) -> bool:
    return sim.ended >= min(goal, len(clients))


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
        can_cache_answers=True,
        can_cache_on_host=True,
        can_share=True,
    )
