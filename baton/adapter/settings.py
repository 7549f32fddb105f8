"""What can be set on `baton engine`."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from baton.config.chat import ChatSettings
from baton.config.settings import SettingError, option
from baton.decode_runs import REPORT_INTERVAL_MS
from baton.net.keys import secret_option
from baton.net.protocol import INT32_MAX
from baton.net.security import TlsSettings

MAX_EVENT_SOURCES = 64
_ENDPOINT = re.compile(
    r"tcp://([\w.-]+|\[[\da-fA-F:.]+\]):(?P<port>\d{1,5})|ipc://[ -~]{1,107}", re.ASCII
)


@dataclass(frozen=True, kw_only=True)
class EngineSettings(ChatSettings, TlsSettings):
    """A server, and how it takes part in a cluster. The --tls flags are for the scheduler."""

    url: str = option("", "The server, such as http://127.0.0.1:8000.")
    dialect: str = option(
        "auto",
        "What kind of server it is. auto asks it.",
        choices=("auto", "vllm", "sglang", "llama.cpp", "openai"),
    )
    role: str = option(
        "mixed",
        "prefill and decode pair vLLM servers that have a KV connector.",
        choices=("mixed", "prefill", "decode"),
    )
    scheduler: str = option("127.0.0.1:50051", "HOST:PORT of the scheduler.")
    name: str | None = option(None, "Unique in the cluster. By default, ROLE-HOST-PID.")
    server_model: str | None = option(None, "Which of the server's models, if it has several.")
    served_model_name: str | None = option(
        None, "The name that clients ask for. By default, the server's."
    )
    tokenizer: str | None = option(
        None, "A Hugging Face name, a folder, or 'none'. By default, that of the server's model."
    )
    weights: str | None = option(
        None, "Answers move only among equal values. By default, made from the model's name."
    )
    context_tokens: int | None = option(
        None, "The longest sequence. By default, the server's.", minimum=2, maximum=INT32_MAX
    )
    max_sequences: int | None = option(
        None, "Sequences that may run at once. By default, the server's.", minimum=1, maximum=65536
    )
    kv_tokens: int | None = option(
        None, "Tokens of KV that it holds. By default, the server's.", minimum=1, maximum=INT32_MAX
    )
    batch_tokens: int = option(
        8192,
        "No prompt starts while twice this many tokens ahead of it have no output.",
        minimum=1,
        maximum=2**24,
    )
    vocab_size: int | None = option(
        None, "Token ids are below this. By default, the model's.", minimum=1, maximum=INT32_MAX
    )
    eos_token_id: tuple[int, ...] = option(
        (), "A token that ends an answer. May be repeated. By default, the model's."
    )
    adapter: tuple[str, ...] = option(
        (), "A LoRA adapter's name. May be repeated. By default, those that the server lists."
    )
    kv_events: tuple[str, ...] = option(
        (),
        "Where the server publishes KV events, such as tcp://127.0.0.1:5557, or 'none'. "
        "Repeat it for each data-parallel rank. By default, where the server says.",
    )
    kv_events_replay: tuple[str, ...] = option(
        (), "For each --kv-events, where the server repeats events that were missed."
    )
    server_key: str | None = secret_option("The server's API key.")
    server_key_file: Path | None = option(None, "A file that holds that key.")
    server_ca: Path | None = option(
        None, "PEM file of the authorities to trust for an https URL. By default, the system's."
    )
    server_client_cert: Path | None = option(None, "PEM file of a certificate to show the server.")
    server_client_key: Path | None = option(None, "PEM file of that certificate's private key.")
    worker_key: str | None = secret_option("The key that workers present to the scheduler.")
    worker_key_file: Path | None = option(None, "A file that holds that key.")
    report_interval_ms: float = option(
        REPORT_INTERVAL_MS,
        "Output that is neither an answer's first nor its last is reported together, this often.",
        minimum=0,
        maximum=1000,
    )
    health_timeout_s: float = option(
        10.0,
        "The server is down if it answers no check, and nothing else, this long.",
        minimum=0.01,
    )
    silence_timeout_s: float = option(
        120.0, "A stream from the server is given up when it is silent this long.", minimum=0.01
    )
    reply_timeout_s: float = option(
        600.0, "The same, for a pass-through request that is not streamed.", minimum=0.01
    )
    drain_timeout_s: float = option(
        30.0, "How long to wait after SIGTERM for sequences to move or finish.", minimum=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_url(self.url.strip())
        if self.kv_events != ("none",):
            _check_endpoints(self.kv_events, "--kv-events")
        _check_endpoints(self.kv_events_replay, "--kv-events-replay")
        if len(self.kv_events_replay) not in (0, len(self.kv_events)):
            raise SettingError("give one --kv-events-replay for each --kv-events, or none at all")
        if bool(self.server_client_cert) != bool(self.server_client_key):
            raise SettingError("--server-client-cert and --server-client-key go together")
        if (self.server_ca or self.server_client_cert) and not self.is_https:
            raise SettingError("--server-ca and --server-client-cert need an https:// --url")
        if not all(0 <= token <= INT32_MAX for token in self.eos_token_id):
            raise SettingError(f"--eos-token-id must be from 0 to {INT32_MAX}")

    @property
    def base_url(self) -> str:
        """OpenAI's clients take a URL that ends in /v1, so people have that one at hand."""
        return self.url.strip().rstrip("/").removesuffix("/v1")

    @property
    def is_https(self) -> bool:
        return self.base_url.lower().startswith("https:")


def _check_url(url: str) -> None:
    """No message quotes it, as it may hold a password."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or " " in url:
        raise SettingError("--url must be the server's address, such as http://127.0.0.1:8000")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise SettingError("--url takes no password, query or fragment; for a key use --server-key")


def _check_endpoints(endpoints: tuple[str, ...], flag: str) -> None:
    if len(endpoints) > MAX_EVENT_SOURCES:
        raise SettingError(f"{flag} may be given at most {MAX_EVENT_SOURCES} times")
    for endpoint in endpoints:
        match = _ENDPOINT.fullmatch(endpoint)
        if not match or not 0 < int(match["port"] or 1) < 65536:
            raise SettingError(
                f"{flag} must be tcp://HOST:PORT, with the server's host in place of any *, "
                f"or ipc://PATH with at most 107 characters, not {endpoint[:128]!r}"
            )
