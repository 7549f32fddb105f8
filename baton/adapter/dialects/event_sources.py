"""Where a server publishes its KV events: one source for each of its data-parallel engines."""

import ipaddress
from itertools import zip_longest
from typing import NamedTuple
from urllib.parse import urlsplit

from baton.adapter.http.sse import Json
from baton.adapter.settings import MAX_EVENT_SOURCES, EngineSettings


class EventSource(NamedTuple):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""


def from_flags(settings: EngineSettings) -> list[EventSource]:
    if settings.kv_events == ("none",):
        return []
    return [
        EventSource(*pair) for pair in zip_longest(settings.kv_events, settings.kv_events_replay)
    ]


def from_config(config: Json, server_url: str, rank: int = 0) -> EventSource | None:
    """Takes a --kv-events-config. None if it publishes nothing that can be reached from here."""
    if config.get("publisher") != "zmq":
        return None
    host = urlsplit(server_url).hostname or ""
    endpoint, replay = (
        _seen_from_here(config.get(name) or "", host, rank)
        for name in ("endpoint", "replay_endpoint")
    )
    return EventSource(endpoint, replay, str(config.get("topic") or "")) if endpoint else None


def from_ranks(config: Json, server_url: str, ranks: int) -> list[EventSource]:
    """Each rank adds its number to the endpoints."""
    sources = (from_config(config, server_url, n) for n in range(min(ranks, MAX_EVENT_SOURCES)))
    return list(filter(None, sources))


def _seen_from_here(endpoint: str, server_host: str, rank: int) -> str | None:
    if endpoint.startswith("ipc://"):
        suffix = f"_dp{rank}" if rank else ""
        return endpoint + suffix if _is_own_machine(server_host) else None
    if not endpoint.startswith("tcp://"):
        return None
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if host == "*" or _is_own_machine(host := host.strip("[]")):
        host = server_host
    return f"tcp://{f'[{host}]' if ':' in host else host}:{int(port) + rank}"


def _is_own_machine(host: str) -> bool:
    """Whether it means another machine to each who says it."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
