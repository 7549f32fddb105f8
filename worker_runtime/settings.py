"""What can be set on a worker."""

import importlib.util
import os
from dataclasses import dataclass, fields
from enum import Flag, auto
from typing import Self

from baton.config.chat import ChatSettings
from baton.config.settings import SettingError, Settings, option
from baton.decode_runs import REPORT_INTERVAL_MS
from baton.net.security import ListenerSettings, is_loopback
from worker_runtime.fast_paths import parse_fast_paths


class Phase(Flag):
    PREFILL = auto()
    DECODE = auto()


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """What to load and how much room to give it."""

    model: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A Hugging Face name, a folder, 'toy', or with --random-weights 'llama3-8b'.",
    )
    model_impl: str = option(
        "auto",
        "Whose forward pass runs the model. auto is Baton's own where it has one.",
        choices=("auto", "baton", "transformers"),
    )
    random_weights: bool = option(False, "Use seeded random weights and download none.")
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    dtype: str = option(
        "auto",
        "Number type. auto is bfloat16 on a GPU and float32 on a CPU.",
        choices=("auto", "float32", "float16", "bfloat16"),
    )
    kv_tokens: int | None = option(
        None, "Tokens of KV to hold. By default, sized from free memory.", minimum=1
    )
    memory_share: float = option(
        1.0, "This worker's share of its device's memory.", minimum=0.01, maximum=1
    )
    block_tokens: int = option(16, "Tokens in a KV block.", minimum=1, maximum=4096)
    max_sequences: int = option(256, "Sequences that may run at once.", minimum=1, maximum=65536)
    batch_tokens: int = option(2048, "Prompt tokens in one step.", minimum=1, maximum=2**24)
    threads: int | None = option(None, "CPU threads for the model. By default, all.", minimum=1)
    fast_paths: str = option(
        "auto",
        "The fast paths to try, with commas between them: auto, none, or names that "
        "`baton doctor` lists. A name after a minus is left out, as in auto,-graphs.",
    )
    fast_path_timeout_s: float = option(
        120.0,
        "A fast path has hung when its check makes no progress for this long.",
        minimum=0.1,
        maximum=86_400,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_fast_paths(self.fast_paths)

    @property
    def phases(self) -> Phase:
        """What start-up prepares for. A step of another phase still runs, only more slowly."""
        return Phase.PREFILL | Phase.DECODE


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ListenerSettings, ChatSettings, ModelSettings):
    """A model, and how its worker takes part in a cluster."""

    scheduler: str = option("127.0.0.1:50051", "HOST:PORT of the scheduler.")
    name: str | None = option(None, "Unique in the cluster. By default, ROLE-HOST-PID.")
    served_model_name: str | None = option(
        None, "The name that clients ask for. By default, --model."
    )
    lending: bool = option(
        True,
        "Let the scheduler lend a worker to the other phase. Without that, it prepares for one.",
    )
    kv_host: str = option("127.0.0.1", "Address on which other workers fetch KV.")
    kv_port: int = option(0, "Port for that. 0 picks a free one.", minimum=0, maximum=65535)
    kv_advertise: str | None = option(
        None, "HOST or HOST:PORT at which other workers reach this one. By default, --kv-host."
    )
    kv_server_name: str | None = option(
        None, "The name to expect in other workers' certificates. By default, --tls-server-name."
    )
    kv_transport: str = option(
        "auto",
        "How KV is fetched. auto is local when the source's memory can be mapped, else grpc. "
        "nixl must be set on the source too.",
        choices=("auto", "local", "grpc", "nixl"),
    )
    kv_timeout_s: float = option(
        10.0, "A KV transfer fails when it makes no progress for this long.", minimum=0.01
    )
    host_swap_gib: float = option(
        4.0, "Host memory that swapped-out KV may take. 0 turns swapping off.", minimum=0
    )
    host_cache_gib: float | None = option(
        None,
        "Host memory for cached KV, beside what it borrows of --host-swap-gib. 0 turns the host "
        "cache off. By default, sized from free memory.",
        minimum=0,
    )
    overlap: bool = option(
        True, "Launch each step while the one before still runs, on a GPU or toy."
    )
    report_interval_ms: float = option(
        REPORT_INTERVAL_MS,
        "Steps that only decode are reported together, this often. 0 reports each.",
        minimum=0,
        maximum=1000,
    )
    chunking: bool = option(True, "Let the scheduler split a prompt over several steps.")
    batches_in_flight: int = option(
        2, "Prefill batches that may be ordered ahead.", minimum=1, maximum=64
    )
    encoder_tokens: int = option(
        2048, "Encoder tokens in one step, if the model has an encoder.", minimum=0, maximum=2**24
    )
    grammar_timeout_s: float = option(
        5.0,
        "A request fails when its grammar takes this long to compile, or for one token. "
        "Keep it well below the scheduler's --stall-timeout-s.",
        minimum=0.01,
        maximum=86_400,
    )
    toy_step_ms: float = option(
        2.0, "How long a step of the toy model lasts.", minimum=0, maximum=600_000
    )
    profile: str | None = option(
        None, "A profile's name or file. Toy steps last what it says, in place of --toy-step-ms."
    )
    toy_weights: str = option("", "Any text. Each gives the toy model other weights and answers.")
    toy_context_tokens: int = option(
        32_768,
        "The toy model's context. A token is a byte, so a coding agent needs 262,144.",
        minimum=1024,
        maximum=2**22,
    )
    drain_timeout_s: float = option(
        30.0, "How long to wait after SIGTERM for sequences to move or finish.", minimum=0
    )

    @classmethod
    def of(cls, given: "WorkerSettings") -> Self:
        """The same values as a role's settings, with its defaults for those that only it has."""
        shared = (field.name for field in fields(cls) if hasattr(given, field.name))
        return cls(**{name: getattr(given, name) for name in shared})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_transport == "nixl":
            self._check_nixl()

    def _check_nixl(self) -> None:
        stays_here = is_loopback(self.kv_host) and os.environ.get("UCX_NET_DEVICES", "lo") == "lo"
        if not (stays_here or self.insecure):
            raise SettingError(
                "nixl has neither TLS nor keys, so whoever reaches its ports can get at the KV: "
                "keep --kv-host and UCX_NET_DEVICES on loopback, or pass --insecure on a network "
                "that you trust"
            )
        if importlib.util.find_spec("nixl") is None:
            raise SettingError(
                "--kv-transport nixl needs the nixl package: install Baton with its `nixl` extra, "
                "or use --kv-transport grpc"
            )
