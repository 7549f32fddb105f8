"""What can be set on a gateway."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from baton.config.settings import SettingError, Settings, option
from baton.net.channels import check_address, check_cells
from baton.net.keys import rotating_key, secret_option
from baton.net.security import TlsSettings

_TIER_STEP = 10
_ORIGIN = re.compile(r"\*|[A-Za-z][A-Za-z0-9+.-]*://[A-Za-z0-9._:\[\]-]+/?")

NO_DATABASE = "none"
DATABASE_FORMS = (
    "postgresql://USER:PASSWORD@HOST:PORT/NAME (with %40 for an @ in the password), "
    f"sqlite:///PATH or {NO_DATABASE}"
)
# With a second @, a part of the password would be taken for the host, and be shown as that.
_DATABASE = re.compile(
    rf"|{NO_DATABASE}|sqlite(\+pysqlite)?://.*|postgres(ql)?(\+psycopg2?)?://[^@\n]*@?[^@\n]*"
)
_DAY_S = 86_400


@dataclass(frozen=True, kw_only=True)
class ApiSettings(Settings):
    """How the HTTP APIs behave, in a gateway or under `baton up`."""

    fast_priority: int | None = option(
        None,
        "The priority of the service tiers 'priority' and 'fast'. By default, urgent by 10.",
        minimum=-(2**31),
        maximum=2**31 - 1,
    )
    flex_priority: int | None = option(
        None,
        "The priority of the service tier 'flex'. By default, less urgent than 0 by 10.",
        minimum=-(2**31),
        maximum=2**31 - 1,
    )
    higher_priority_first: bool = option(False, "Treat a higher priority value as more urgent.")
    # The scheduler takes no larger prompt or passthrough.
    max_body_mib: int = option(32, "The largest body of an HTTP request.", minimum=1, maximum=32)
    max_open_requests: int = option(
        16_384, "HTTP requests that may be open at once. More get 429.", minimum=1
    )
    resume_timeout_s: float = option(
        60.0, "How long an HTTP request waits for a scheduler that went away.", minimum=0
    )
    cors_origin: tuple[str, ...] = option(
        (), "An origin whose pages may call the API from a browser, or '*' for any. Repeatable."
    )
    pass_tools: bool = option(
        False, "Leave chats with tools to an attached server's own template and parser."
    )
    database: str | None = secret_option(
        "Where files, batches, responses and usage are kept: a postgresql:// or sqlite:/// URL, or "
        "none. By default, a SQLite file for this cluster in the user's data folder.",
    )
    max_file_mib: int = option(200, "The largest file that may be uploaded.", minimum=1)
    max_files: int = option(1000, "Files that a tenant may have.", minimum=1)
    max_files_mib: int = option(10_240, "The total size of a tenant's files.", minimum=1)
    file_retention_days: float = option(
        30.0, "How long a file is kept, unless it asks for less.", minimum=0, maximum=36_500
    )
    max_responses: int = option(
        100_000, "Stored responses that a tenant may have. The oldest make room.", minimum=1
    )
    max_responses_mib: int = option(
        1024, "The total size of a tenant's stored responses. The oldest make room.", minimum=1
    )
    response_retention_days: float = option(
        30.0, "How long a stored response is kept.", minimum=0, maximum=36_500
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _DATABASE.fullmatch(self.database or ""):  # not quoted: it may have a password
            raise SettingError(f"--database must be {DATABASE_FORMS}")
        for kind in ("file", "response"):
            if not getattr(self, f"{kind}_retention_days"):  # which may be meant as "for ever"
                raise SettingError(f"--{kind}-retention-days must be over 0, or nothing is kept")
        for origin in self.cors_origin:
            if not _ORIGIN.fullmatch(origin):
                raise SettingError(
                    "--cors-origin must be '*' or a scheme and a host with no path, such as "
                    f"https://chat.example.com or http://localhost:3000, not {origin!r}"
                )

    @property
    def file_retention_s(self) -> float:
        return self.file_retention_days * _DAY_S

    @property
    def response_retention_s(self) -> float:
        return self.response_retention_days * _DAY_S

    def urgency(self, priority: int) -> int:
        """Lower is more urgent, whichever way priorities run."""
        return -priority if self.higher_priority_first else priority

    def tier_priorities(self) -> dict[str, int | None]:
        """By `service_tier`. None leaves the priority to the scheduler."""
        urgent = _TIER_STEP if self.higher_priority_first else -_TIER_STEP
        fast = urgent if self.fast_priority is None else self.fast_priority
        flex = -urgent if self.flex_priority is None else self.flex_priority
        default = dict.fromkeys(("auto", "default", "scale"))
        return {**default, "flex": flex, "priority": fast, "fast": fast}


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(TlsSettings):
    """Where a gateway listens, and which schedulers it calls. The --tls flags are for those."""

    scheduler: str = option("127.0.0.1:50051", "HOST:PORT of the scheduler.")
    cell: tuple[str, ...] = option(
        (), "HOST:PORT of a cell's scheduler, in place of --scheduler. Repeat it for each cell."
    )
    host: str = option("127.0.0.1", "Address to listen on.")
    http_port: int = option(
        8080,
        "Port of the OpenAI API, /healthz and /readyz. 0 picks a free one.",
        minimum=0,
        maximum=65535,
    )
    https_cert: Path | None = option(None, "PEM file of the certificate to serve HTTPS with.")
    https_key: Path | None = option(None, "PEM file of that certificate's private key.")
    insecure: bool = option(
        False, "Allow listening beyond loopback when the scheduler has no keys."
    )
    drain_timeout_s: float = option(
        30.0, "How long to wait after SIGTERM for open requests to finish.", minimum=0
    )
    usage_key: str | None = secret_option("The key with which gateways collect usage.")
    usage_key_file: Path | None = option(None, "A file that holds that key.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_address(self.scheduler, "--scheduler")
        check_cells(self.cell)
        if bool(self.https_cert) != bool(self.https_key):
            raise SettingError("--https-cert and --https-key go together")

    def usage_key_reader(self) -> Callable[[], str | None]:
        """It follows the key's file. Raises SettingError."""
        return rotating_key(self.usage_key, self.usage_key_file, "--usage-key")

    @property
    def addresses(self) -> tuple[str, ...]:
        """Of the cells. A lone scheduler is one."""
        return self.cell or (self.scheduler,)


class CellSource(NamedTuple):
    """The file that lists the cells, and what reads them again. That raises SettingError."""

    path: Path
    read: Callable[[], tuple[str, ...]]
