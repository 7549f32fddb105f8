"""What can be set on the scheduler's server."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from baton.config.settings import SettingError, Settings, option
from baton.net.keys import secret_option
from baton.net.protocol import MAX_NAME_CHARS, is_name
from baton.net.security import ListenerSettings
from scheduler_svc.core.settings import CoreSettings


@dataclass(frozen=True, kw_only=True)
class ModelEntry(Settings):
    """A model that is known before any of its workers has joined."""

    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ApiKey(Settings):
    """A key, and whose it is."""

    key: str | None = secret_option("The key itself.")
    key_sha256: str | None = secret_option("Its SHA-256, in hex.")
    key_file: Path | None = option(None, "A file that holds it.")
    key_env: str | None = option(None, "A variable that holds it.")
    role: str = option(
        "tenant", "What it may do.", choices=("tenant", "operator", "worker", "usage")
    )
    tenant: str | None = option(None, "Whose requests it makes.")
    most_urgent_priority: int | None = option(
        None, "The most urgent that it may use. By default, 0.", minimum=-(2**31), maximum=2**31 - 1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if [self.key, self.key_sha256, self.key_file, self.key_env].count(None) != 3:
            raise SettingError("give exactly one of key, key_sha256, key_file and key_env")
        if self.key_sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", self.key_sha256):
            raise SettingError("key_sha256 must be 64 hex digits")
        if self.role != "tenant":
            if self.tenant is not None or self.most_urgent_priority is not None:
                raise SettingError(f"the role {self.role} takes no tenant or most_urgent_priority")
        elif not (self.tenant and is_name(self.tenant)):
            raise SettingError(f"give a tenant of 1 to {MAX_NAME_CHARS} characters, or a role")


@dataclass(frozen=True, kw_only=True)
class ServerSettings(ListenerSettings):
    operator_key: str | None = secret_option("A key that may make any call but a worker's.")
    operator_key_file: Path | None = option(None, "A file that holds that key.")
    usage_key: str | None = secret_option("The key with which gateways collect usage.")
    usage_key_file: Path | None = option(None, "A file that holds that key.")
    batch_secret: str | None = secret_option(
        "Signs the batch tokens of keys that are given as key_sha256. The same in every cell."
    )
    cache_secret: str | None = secret_option(
        "Mixed into the hashes of cached blocks, so that no tenant can compute another's."
    )
    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(
        50051, "gRPC port, for clients and workers. 0 picks a free one.", minimum=0, maximum=65535
    )
    http_port: int = option(
        8000,
        "Port of /healthz, /readyz and /metrics, and under `baton up` of the OpenAI API. "
        "0 picks a free one.",
        minimum=0,
        maximum=65535,
    )
    expect_workers: int = option(
        0, "/readyz answers 503 until this many workers have joined.", minimum=0
    )
    queue_timeout_s: float = option(
        0.0, "A request with no deadline times out if not started by then. 0 is never.", minimum=0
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
    api_keys: tuple[ApiKey, ...] = ()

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

    @property
    def has_keys(self) -> bool:
        keys = (self.operator_key, self.operator_key_file, self.usage_key, self.usage_key_file)
        return super().has_keys or any(key is not None for key in keys) or bool(self.api_keys)

    def key_files(self) -> list[Path]:
        named = (self.worker_key_file, self.operator_key_file, self.usage_key_file)
        return [file for file in (*named, *(key.key_file for key in self.api_keys)) if file]


class Source(NamedTuple):
    """The file that settings came from, and how to get them again. `read` raises SettingError."""

    path: Path
    read: Callable[[], tuple[ServerSettings, CoreSettings]]
