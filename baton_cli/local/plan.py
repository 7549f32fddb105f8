"""Shares one machine out among workers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.config.settings import Settings, option
from worker_runtime.settings import WorkerSettings

_MIN_MEMORY_SHARE = 0.01


@dataclass(frozen=True, kw_only=True)
class UpSettings(Settings):
    """The size of a cluster on one machine."""

    prefill: int = option(
        1, "Prefill workers. With 0, the decode workers do both.", minimum=0, maximum=64
    )
    decode: int = option(1, "Decode workers.", minimum=1, maximum=64)
    one_gpu: str = option(
        "mixed",
        "What runs when one prefill and one decode worker would share a GPU: one worker that does "
        "both; `baton pair`, which splits the GPU; or two processes, each with its own weights.",
        choices=("mixed", "split", "processes"),
    )


class ProcessSpec(NamedTuple):
    """`baton ARGUMENTS`, which joins as this many workers."""

    name: str
    arguments: list[str]
    settings: WorkerSettings
    workers: int = 1


def plan_processes(
    settings: WorkerSettings, size: UpSettings, *, gpus: int, cores: int
) -> list[ProcessSpec]:
    roles = {f"decode-{index}": "decode" for index in range(size.decode)}
    roles |= {f"prefill-{index}": "prefill" for index in range(size.prefill)}
    shares = divide_resources(settings, list(roles), gpus=gpus, cores=cores)
    two_on_one_gpu = (
        gpus and size.prefill == size.decode == 1 and shares[0].device == shares[1].device
    )
    if two_on_one_gpu and size.one_gpu == "mixed":
        return plan_processes(settings, replace(size, prefill=0), gpus=gpus, cores=cores)
    if two_on_one_gpu and size.one_gpu == "split":
        (whole,) = divide_resources(settings, ["pair"], gpus=gpus, cores=cores)
        # With no name, it joins as prefill-0 and decode-0.
        return [ProcessSpec("pair", ["pair"], replace(whole, name=None), workers=2)]
    mixed = [] if size.prefill else ["--mixed"]
    return [
        ProcessSpec(name, [role, "--name", name, *mixed], share)
        for (name, role), share in zip(roles.items(), shares, strict=True)
    ]


def divide_resources(
    settings: WorkerSettings, names: list[str], *, gpus: int, cores: int
) -> list[WorkerSettings]:
    """Each worker's own settings. Those named first get any cores that are left over.

    A worker is pointed at its GPU by index and still sees the others, as CUDA IPC needs.
    """
    spread = gpus > 0 and settings.device in ("auto", "cuda")
    devices = [f"cuda:{i % gpus}" if spread else settings.device for i in range(len(names))]
    threads, spare = divmod(cores, len(names))
    return [
        replace(
            settings,
            name=name,
            device=device,
            memory_share=max(settings.memory_share / devices.count(device), _MIN_MEMORY_SHARE),
            threads=settings.threads or max(threads + (index < spare), 1),
        )
        for index, (name, device) in enumerate(zip(names, devices, strict=True))
    ]
