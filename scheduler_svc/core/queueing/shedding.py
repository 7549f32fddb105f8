"""Who is refused when a queue is full. The server's queue of untokenized requests uses it too."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.flows import Backlog

T = TypeVar("T")


class QueueFull(Exception):
    """The message names the limit."""


def make_room(
    settings: CoreSettings,
    tokens: int,
    of_tenant: tuple[Backlog, Iterator[T]],
    of_all: tuple[Backlog, Iterator[T]],
    tokens_of: Callable[[T], int],
) -> dict[T, str]:
    """The requests to shed for a newcomer of that size, each with the reason. Raises QueueFull.

    Each backlog comes with its requests that are less urgent than the newcomer, least urgent first.
    """
    shed: dict[T, str] = {}
    tenant_limits = settings.max_tenant_waiting_requests, settings.max_tenant_waiting_tokens
    for (backlog, others), flag, (most_requests, most_tokens) in (
        (of_tenant, "--max-tenant-waiting", tenant_limits),
        (of_all, "--max-waiting", (settings.max_waiting_requests, settings.max_waiting_tokens)),
    ):
        requests = backlog.requests + 1 - len(shed)
        total = backlog.tokens + tokens - sum(map(tokens_of, shed))
        while requests > most_requests or total > most_tokens:
            why = f"{flag}-tokens is {most_tokens}"
            if requests > most_requests:
                why = f"{flag}-requests is {most_requests}"
            other = next((other for other in others if other not in shed), None)
            if other is None or tokens > most_tokens:
                raise QueueFull(f"the queue is full: {why}")
            shed[other] = f"the queue is full, and a more urgent request took its place: {why}"
            requests -= 1
            total -= tokens_of(other)
    return shed
