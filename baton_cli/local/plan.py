"""Shares one machine out among workers."""

from dataclasses import replace

from worker_runtime.settings import WorkerSettings

_MIN_MEMORY_SHARE = 0.01


def share_out(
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
