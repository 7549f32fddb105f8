from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from baton.cli.flags import Origin
from baton.cli.terminal import one_line
from baton.config.settings import Settings, option
from baton.v1 import scheduler_pb2
from baton_cli.cells import CellsSettings, polling
from baton_cli.views.cache import host_size
from baton_cli.views.output import (
    as_dict,
    headline,
    no_workers,
    open_console,
    print_json,
    role_of,
    table,
)


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    """What `status` shows."""

    max_requests: int = option(20, "Live requests to list a model.", minimum=0, maximum=2**32 - 1)
    json: bool = option(False, "Print JSON.")


def run(connection: CellsSettings, settings: StatusSettings, origin: Origin) -> None:
    with polling(connection, origin, lambda client: client.cluster(settings.max_requests)) as cells:
        answers = cells.poll_all()
    if settings.json:
        print_json(answers.as_json(as_dict))
        return
    console = open_console()
    for cell, cluster in answers.values.items():
        if not cluster.models:
            console.print(no_workers(cell))
        for model in cluster.models:
            _show(model, cell, console)
    for complaint in answers.complaints():
        console.print(complaint)


def _show(model: scheduler_pb2.ModelState, cell: str, console: Console) -> None:
    console.print(headline(model, cell))
    if model.workers:
        headers = ("worker", "role", "health", "sequences", "KV tokens", "cached", "host cache")
        console.print(table(headers, map(_worker_row, model.workers)))
    for worker in model.workers:
        if worker.pinned_sequences:
            console.print(Text(_pinned(worker)))
    if model.requests:
        columns = ("request", "tenant", "priority", "state", "worker", "prompt", "output", "why")
        console.print(table(columns, map(_request_row, model.requests)))


def _worker_row(worker: scheduler_pb2.WorkerState) -> tuple[object, ...]:
    used, blocks, block_tokens = worker.kv_blocks_used, worker.kv_blocks, worker.block_tokens
    return (
        worker.name,
        role_of(worker),
        worker.health,
        f"{worker.sequences} / {worker.max_sequences}",
        f"{used * block_tokens:,} / {blocks * block_tokens:,}",
        f"{worker.cached_blocks * block_tokens:,}",
        host_size([worker]),
    )


def _pinned(worker: scheduler_pb2.WorkerState) -> str:
    tokens = worker.pinned_kv_blocks * worker.block_tokens
    return one_line(
        f"{worker.name} has {worker.pinned_sequences} sequences and {tokens:,} KV tokens pinned, "
        f"which cannot be preempted, because of {'; '.join(worker.pinned_reasons)}"
    )


def _request_row(request: scheduler_pb2.RequestState) -> tuple[object, ...]:
    return (
        request.request_id,
        request.tenant,
        request.priority,
        request.state,
        request.worker,
        request.prompt_tokens,
        request.output_tokens,
        request.reason,
    )
