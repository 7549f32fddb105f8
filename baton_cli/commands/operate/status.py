from dataclasses import dataclass

from rich.console import Console

from baton.config.settings import Settings, option
from baton.v1 import scheduler_pb2
from baton_cli.connection import ConnectionSettings, connect
from baton_cli.views.output import as_dict, headline, open_console, print_json, role_of, table


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    """What `status` shows."""

    max_requests: int = option(20, "Live requests to list a model.", minimum=0, maximum=2**32 - 1)
    json: bool = option(False, "Print JSON.")


def run(connection: ConnectionSettings, settings: StatusSettings) -> None:
    with connect(connection) as client:
        cluster = client.cluster(settings.max_requests)
    if settings.json:
        print_json(as_dict(cluster))
        return
    console = open_console()
    if not cluster.models:
        console.print("No worker has joined yet.")
    for model in cluster.models:
        _show(model, console)


def _show(model: scheduler_pb2.ModelState, console: Console) -> None:
    console.print(headline(model))
    if model.workers:
        headers = ("worker", "role", "health", "sequences", "KV tokens")
        console.print(table(headers, map(_worker_row, model.workers)))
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
