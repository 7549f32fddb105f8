import json
from collections.abc import Iterable
from dataclasses import dataclass

from google.protobuf.json_format import MessageToDict
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.settings import Settings, option
from baton.v1 import common_pb2, scheduler_pb2
from baton_cli.connection import ConnectionSettings, connect
from baton_cli.terminal import one_line


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    """What `status` shows."""

    max_requests: int = option(20, "Live requests to list a model.", minimum=0, maximum=2**32 - 1)
    json: bool = option(False, "Print JSON.")


def run(connection: ConnectionSettings, settings: StatusSettings) -> None:
    with connect(connection) as client:
        cluster = client.cluster(settings.max_requests)
    if settings.json:
        state = MessageToDict(
            cluster, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        print(json.dumps(state, indent=2))
        return
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # so that a row stays one line
    if not cluster.models:
        console.print("No worker has joined yet.")
    for model in cluster.models:
        _show(model, console)


def _show(model: scheduler_pb2.ModelState, console: Console) -> None:
    summary = (
        f": {'ready' if model.ready else 'not ready'}, {model.running} running, "
        f"{model.waiting} waiting, {model.preemptions} preemptions, policy {model.policy}"
    )
    console.print(Text.assemble((one_line(model.name), "bold"), one_line(summary)))
    if model.workers:
        headers = ("worker", "role", "health", "sequences", "KV tokens")
        console.print(_table(headers, map(_worker_row, model.workers)))
    if model.requests:
        columns = ("request", "tenant", "priority", "state", "worker", "prompt", "output", "why")
        console.print(_table(columns, map(_request_row, model.requests)))


def _worker_row(worker: scheduler_pb2.WorkerState) -> tuple[object, ...]:
    used, blocks, block_tokens = worker.kv_blocks_used, worker.kv_blocks, worker.block_tokens
    return (
        worker.name,
        common_pb2.Role.Name(worker.role).removeprefix("ROLE_").lower(),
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


def _table(headers: Iterable[str], rows: Iterable[tuple[object, ...]]) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2))
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(one_line(str(cell))) for cell in row))
    return table
