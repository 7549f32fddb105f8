import dataclasses
import shlex
import statistics
from dataclasses import dataclass
from pathlib import Path

import typer

from baton.cli.terminal import one_line
from baton.config.settings import SettingError, Settings, option
from baton.profile import Overheads, Profile, fit_costs, save_profile
from baton.v1.scheduler_pb2 import ModelState, WorkerState
from baton.workload.live.client import CountingClient
from baton.workload.live.engine_profiler import EngineProfiler, reports_steps
from baton.workload.live.load_generator import pick_model
from baton.workload.live.overheads import fit_overheads, measure_waits
from baton.workload.live.profiler import Profiler, message_ms, plan, typical_steps
from baton.workload.tables import count
from baton_cli.connection import ConnectionSettings
from baton_cli.runs.live import with_client
from baton_cli.runs.outputs import check_paths
from baton_cli.runs.progress import note, progress
from baton_cli.views.output import print_json

_POOR_FIT = 0.15
_STEPS_SHARE = 0.8  # of the budget. The rest is for the overheads.


@dataclass(frozen=True, kw_only=True)
class ProfileSettings(Settings):
    """What `profile` measures, and the facts that it cannot."""

    output: Path = option(Path("baton-profile.json"), "The file to write.")
    model: str | None = option(None, "The model's name. Not needed when there is only one.")
    worker: str | None = option(None, "Fit only this worker's steps. By default, all the model's.")
    budget_s: float = option(60.0, "Stop measuring after this long.", minimum=0.1, maximum=86_400)
    link_gb_s: float = option(40.0, "Speed of KV in and out of a worker.", minimum=1e-6)
    host_gib: float = option(64.0, "A worker's host memory for swapped-out KV.", minimum=0)
    json: bool = option(False, "Print JSON.")


@dataclass(frozen=True)
class Fit:
    profile: Profile
    workers: list[str]
    steps: int
    shapes: int
    mean_error: float
    worst_error: float
    kv_tokens: int
    max_sequences: int
    batch_tokens: int


def run(connection: ConnectionSettings, settings: ProfileSettings, config: Path | None) -> None:
    check_paths({"--output": settings.output}, {"--config": config})
    fit = with_client(connection, lambda client: _measure(client, settings))
    save_profile(fit.profile, settings.output.expanduser())
    if fit.mean_error > _POOR_FIT:
        note("The fit is poor. Profile an idle machine, and one kind of device at a time.")
    if settings.json:
        print_json(dataclasses.asdict(fit))
    else:
        _print(fit, settings.output)


async def _measure(client: CountingClient, settings: ProfileSettings) -> Fit:
    model = pick_model(await client.cluster(), settings.model)
    workers = _workers(model, settings.worker)
    delay_ms = await message_ms(client)
    profiler, sweeps = await _profiler(client, model, workers), plan(model)
    probes = sum(map(len, sweeps))
    with progress("Probes", probes) as advance:
        await profiler.run(sweeps, settings.budget_s * _STEPS_SHARE, advance)
    shapes = [shape for shape, _ in profiler.samples]
    if not (any(s.decodes for s in shapes) and any(s.chunk_tokens for s in shapes)):
        advice = ", or leave out --worker, or run that worker alone" if settings.worker else ""
        raise typer.TyperException(
            "a profile needs both prefill and decode steps, and only one kind or none was seen; "
            f"raise --budget-s{advice}"
        )
    if profiler.probes_run < probes:
        note(f"{profiler.probes_run} of {probes} probes fitted in --budget-s; the largest did not.")
    if isinstance(profiler, EngineProfiler):
        overheads = profiler.take_overheads(delay_ms)
    else:
        overheads = await _overheads(client, model, settings, delay_ms)
    typical = typical_steps(profiler.samples)
    costs = fit_costs(typical)
    errors = [abs(costs.step_ms(shape) / ms - 1) for shape, ms in typical]
    first = workers[0]
    profile = Profile(
        costs=costs,
        kv_bytes_per_token=max(1, first.kv_bytes_per_token),
        context_tokens=model.context_tokens,
        link_gb_s=settings.link_gb_s,
        host_gib=settings.host_gib,
        message_ms=round(delay_ms, 3),
        overheads=overheads,
    )
    return Fit(
        profile,
        workers=[worker.name for worker in workers],
        steps=len(profiler.samples),
        shapes=len(typical),
        mean_error=statistics.fmean(errors),
        worst_error=max(errors),
        kv_tokens=first.kv_blocks * first.block_tokens,
        max_sequences=first.max_sequences,
        batch_tokens=first.batch_tokens,
    )


async def _profiler(
    client: CountingClient, model: ModelState, workers: list[WorkerState]
) -> Profiler:
    if not any(offer.tokens for offer in await client.list_models() if offer.name == model.name):
        raise typer.TyperException(
            f"a profile sends token ids, and no worker of {model.name!r} takes them; "
            "attach a vLLM, SGLang or llama.cpp server that writes text, with a --tokenizer"
        )
    if await reports_steps(client, model):
        return Profiler(client, model, workers)
    if len(workers) < len(model.workers):
        raise SettingError(
            "engines are timed from outside, so --worker cannot pick one of several; "
            "leave it out, or attach that engine alone"
        )
    note(
        "An engine reports no steps, so its answers are timed instead. It does not tell the size "
        "of its KV: set kv_bytes_per_token in the file before you simulate hand-offs or swaps."
    )
    return EngineProfiler(client, model, workers)


async def _overheads(
    client: CountingClient, model: ModelState, settings: ProfileSettings, delay_ms: float
) -> Overheads:
    waits = await measure_waits(client, model, settings.budget_s * (1 - _STEPS_SHARE))
    if not waits:
        note("No request ran alone within --budget-s, so the overheads are left at 0.")
    return fit_overheads(waits, delay_ms)


def _workers(model: ModelState, name: str | None) -> list[WorkerState]:
    workers = [worker for worker in model.workers if name in (None, worker.name)]
    if not workers:
        names = ", ".join(worker.name for worker in model.workers)
        raise SettingError(f"--worker must be one of {names}, not {name!r}")
    return workers


def _print(fit: Fit, path: Path) -> None:
    profile, workers = fit.profile, one_line(", ".join(fit.workers))
    print(f"Fitted {count(fit.steps, 'step')} of {count(fit.shapes, 'shape')} from {workers}.")
    print(f"Error: mean {fit.mean_error:.1%}, worst {fit.worst_error:.1%}.\n")
    delays = {"message_ms": profile.message_ms} | dataclasses.asdict(profile.overheads)
    for name, value in (dataclasses.asdict(profile.costs) | delays).items():
        print(f"  {name:<18}{value:.4g}")
    print(f"\nNot measured: --link-gb-s {profile.link_gb_s:g}, --host-gib {profile.host_gib:g}.")
    print(
        f"Saved. Try: baton simulate --profile {one_line(shlex.quote(str(path)))} "
        f"--kv-tokens {fit.kv_tokens} --max-sequences {fit.max_sequences} "
        f"--batch-tokens {fit.batch_tokens}"
    )
