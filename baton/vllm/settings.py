"""What can be set on the plug-in, by BATON_* variables or in vLLM's --additional-config."""

import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.config.parsing import parse_text, without_none
from baton.config.settings import SettingError, option
from baton.net.channels import check_address
from baton.net.keys import rotating_key, secret_option
from baton.net.protocol import MAX_NAME_CHARS, is_name
from baton.net.security import TlsSettings
from baton.worker.connection import SchedulerEndpoint


@dataclass(frozen=True, kw_only=True)
class PluginSettings(TlsSettings):
    scheduler: str = option("127.0.0.1:50051", "HOST:PORT of the scheduler.")
    name: str | None = option(None, "Unique in the cluster. By default, vllm-HOST-PID.")
    served_model_name: str | None = option(None, "The model's name in Baton. By default, vLLM's.")
    tenant: str = option("", "The tenant of requests that name none.")
    observe: bool = option(False, "Record Baton's decisions, and leave vLLM to schedule.")
    worker_key: str | None = secret_option("The key that workers present to the scheduler.")
    worker_key_file: Path | None = option(None, "A file that holds that key.")
    silence_timeout_s: float = option(
        2.0, "Baton counts as gone when it takes this long to answer.", minimum=0.05
    )
    idle_hold_s: float = option(
        60.0, "Held requests start unasked once vLLM has been idle for this long.", minimum=0.05
    )
    kv_overcommit: float = option(
        1.0, "Baton is told of this many times the KV that vLLM has.", minimum=0.1, maximum=100
    )
    allow_untested: bool = option(False, "Run with an untested version or feature of vLLM.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_address(self.scheduler, "--scheduler")
        for name in ("name", "served_model_name", "tenant"):
            if not is_name(getattr(self, name) or ""):
                raise SettingError(
                    f"--{name} must be at most {MAX_NAME_CHARS} printable characters"
                )
        self.target()

    def target(self) -> SchedulerEndpoint:
        key = rotating_key(self.worker_key, self.worker_key_file, "--worker-key")
        return SchedulerEndpoint.of(self.scheduler, self.tls_files(), key)


def read_settings(environment: Mapping[str, str], additional_config: object) -> PluginSettings:
    """The section "baton" of the additional config wins. Raises SettingError."""
    hints = typing.get_type_hints(PluginSettings)
    texts = {name: environment.get(_variable(name), "") for name in hints}
    texts |= _section(additional_config, list(hints))
    values: dict[str, Any] = {
        name: parse_text(without_none(hints[name]), text.strip(), _variable(name))
        for name, text in texts.items()
        if text.strip()
    }
    try:
        return PluginSettings(**values)
    except SettingError as error:
        raise SettingError(in_variables(str(error))) from None


def in_variables(message: str) -> str:
    """Baton's errors name flags, which vLLM does not have."""

    def rename(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return _variable(name) if name in PluginSettings.__dataclass_fields__ else flag[0]

    return re.sub(r"--([a-z_-]+)", rename, message)


def _variable(name: str) -> str:
    return f"BATON_{name.upper()}"


def _section(additional_config: object, known: list[str]) -> dict[str, str]:
    section = additional_config.get("baton", {}) if isinstance(additional_config, dict) else {}
    place = '"baton" in --additional-config'
    if not isinstance(section, dict):
        raise SettingError(f'{place} must be an object, such as {{"observe": true}}')
    texts = {}
    for key, value in section.items():
        name = str(key).replace("-", "_")
        if name == "worker_key":
            raise SettingError(
                "vLLM logs its --additional-config, so give the key in BATON_WORKER_KEY, "
                "or its file in worker_key_file"
            )
        if name not in known:
            raise SettingError(f"{place} has the unknown key {key!r}; it takes {', '.join(known)}")
        if isinstance(value, dict | list):
            raise SettingError(f"{name} of {place} must be one value")
        texts[name] = "" if value is None else str(value)
    return texts
