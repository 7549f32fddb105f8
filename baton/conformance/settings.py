"""What can be set on a check."""

from dataclasses import dataclass

from baton.config.settings import Settings, option

_DAY_S = 86_400


@dataclass(frozen=True, kw_only=True)
class ConformanceSettings(Settings):
    """Where `conformance` listens, and what it asks of the worker."""

    host: str = option("127.0.0.1", "Address to listen on.")
    port: int | None = option(
        None,
        "Port to listen on. By default 50051, or a free one if a command is given.",
        minimum=0,
        maximum=65535,
    )
    insecure: bool = option(False, "Allow listening beyond loopback with no credentials.")
    wait_s: float = option(
        120.0, "How long the worker may take to start and attach.", minimum=0.001, maximum=_DAY_S
    )
    patience_s: float = option(
        10.0, "How long the worker may take over one order.", minimum=0.001, maximum=_DAY_S
    )
    exact: bool = option(
        True, "Expect a request's answer to be the same however it is run. Not so in 16 bits."
    )
    rule: tuple[str, ...] = option((), "Check only this rule, and the handshake. May be repeated.")
