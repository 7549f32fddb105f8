"""What can be set on the scheduler's server."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.settings import SettingError, Settings, option


@dataclass(frozen=True, kw_only=True)
class ModelEntry(Settings):
    """A model that is known before any of its workers has joined."""

    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(
        50051, "gRPC port, for clients and workers. 0 picks a free one.", minimum=0, maximum=65535
    )
    http_port: int = option(
        8000, "Port of /healthz and /readyz. 0 picks a free one.", minimum=0, maximum=65535
    )
    expect_workers: int = option(
        0, "/readyz answers 503 until this many workers have joined.", minimum=0
    )
    queue_timeout_s: float = option(
        0.0, "A request that has not started by then times out. 0 is never.", minimum=0
    )
    worker_timeout_s: float = option(
        3.0, "A worker that is silent for this long is disconnected.", minimum=0.05
    )
    rejoin_wait_s: float = option(
        10.0, "How long a resumed or early request waits for its model to be known.", minimum=0
    )
    record_trace: str | None = option(
        None, "File to append each request's lengths and timing to, for `baton simulate`."
    )
    models: Mapping[str, ModelEntry] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        taken = set(self.models)
        for name, entry in self.models.items():
            if not name:
                raise SettingError("models: a model's name must not be empty")
            for alias in entry.aliases:
                if not alias or alias in taken:
                    raise SettingError(f"models.{name}.aliases: {alias!r} is empty or in use")
                taken.add(alias)
