"""A profile says how fast one model runs on one kind of device, for simulation and toy workers."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.costs import StepCosts, StepShape
from baton.errors import StartupError
from baton.fitting import fit_costs

__all__ = [
    "BUILT_IN",
    "Overheads",
    "Profile",
    "ProfileError",
    "fit_costs",
    "load_profile",
    "save_profile",
]

_VERSION = 1
_MAX_FILE_BYTES = 2**20
# Far beyond any real machine. With more, a simulation would overflow or never end.
_MAX_NUMBER = 1e30
_MAX_STEP_MS = 3_600_000
_MAX_MESSAGE_MS = 60_000
_MIN_LINK_GB_S = 1e-6
_FULL_STEP = StepShape(decodes=1, context_tokens=2048).with_chunk(0, 2048)


class ProfileError(StartupError):
    """A profile cannot be read or written. The message is one line that says why."""


@dataclass(frozen=True)
class Overheads:
    """The CPU time and wake-ups that a request waits for, beyond its steps and messages."""

    request_ms: float = 0.0  # before its first token
    prompt_token_ms: float = 0.0  # the same, for each token of its prompt
    transfer_ms: float = 0.0  # for each copy of KV from another worker


@dataclass(frozen=True)
class Profile:
    costs: StepCosts
    kv_bytes_per_token: int
    context_tokens: int
    link_gb_s: float  # KV in and out of a worker, to another worker or to host memory
    host_gib: float  # host memory for swapped-out KV
    message_ms: float  # one way, between the scheduler and a worker
    overheads: Overheads = Overheads()  # a file may leave them out


BUILT_IN = {
    "h100-llama3-8b": Profile(
        costs=StepCosts(
            memory_ms=6.5,
            memory_token_ms=0.0088,
            compute_ms=1.6,
            compute_token_ms=0.0216,
            decode_ms=0.005,
            context_token_ms=4.5e-5,
            pair_ms=1.55e-6,
        ),
        kv_bytes_per_token=128 * 1024,
        context_tokens=131_072,
        link_gb_s=40.0,
        host_gib=64.0,
        message_ms=0.25,
    ),
}


def load_profile(name_or_path: str | Path) -> Profile:
    """A built-in profile, or a file that `save_profile` wrote."""
    if isinstance(name_or_path, str) and name_or_path in BUILT_IN:
        return BUILT_IN[name_or_path]
    try:
        return _parse(_read_json(Path(name_or_path)))
    except ProfileError as error:
        raise ProfileError(f"profile {str(name_or_path)!r}: {error}") from None


def save_profile(profile: Profile, path: str | Path) -> None:
    document = {"version": _VERSION, **dataclasses.asdict(profile)}
    try:
        _parse(document)  # so that what is saved can be loaded
        Path(path).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    except (OSError, ProfileError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ProfileError(f"cannot write profile {str(path)!r}: {cause}") from None


def _read_json(path: Path) -> object:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ProfileError(f"{cause}; give a JSON file or one of {', '.join(BUILT_IN)}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ProfileError("the file is over 1 MiB, so it is no profile")
    try:
        return json.loads(data)  # given bytes, it detects UTF-16 and skips a BOM
    except UnicodeDecodeError:
        raise ProfileError("the file is not text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"the file is not JSON: {error}") from None


def _parse(document: object) -> Profile:
    if isinstance(document, dict) and document.get("version", _VERSION) != _VERSION:
        raise ProfileError(
            f"version is {document['version']!r:.40}, and must be the number {_VERSION}"
        )
    if isinstance(document, dict):
        document = {"overheads": dataclasses.asdict(Overheads()), **document}
    top = _object(document, "the file", ["version", *_field_names(Profile)])
    extra = _object(top["overheads"], "overheads", _field_names(Overheads))
    terms = _object(top["costs"], "costs", _field_names(StepCosts))
    costs = StepCosts(**{key: _number(terms, key) for key in terms})
    if costs == StepCosts():
        raise ProfileError("every cost is 0, so a step would take no time")
    if costs.step_ms(_FULL_STEP) > _MAX_STEP_MS:
        raise ProfileError("by its costs, in ms, a step of 2,048 tokens takes over an hour")
    if _number(top, "link_gb_s") < _MIN_LINK_GB_S:
        raise ProfileError(f"link_gb_s must be above 0, and at least {_MIN_LINK_GB_S:f}")
    return Profile(
        costs=costs,
        kv_bytes_per_token=_count(top, "kv_bytes_per_token"),
        context_tokens=_count(top, "context_tokens"),
        link_gb_s=_number(top, "link_gb_s"),
        host_gib=_number(top, "host_gib"),
        message_ms=_number(top, "message_ms", _MAX_MESSAGE_MS),
        overheads=Overheads(**{key: _number(extra, key, _MAX_MESSAGE_MS) for key in extra}),
    )


def _field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _object(value: object, what: str, keys: Sequence[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ProfileError(f"{what} must be a JSON object with the keys {', '.join(keys)}")
    if unknown := [key for key in value if key not in keys]:
        raise ProfileError(
            f"{what} has the unknown key {unknown[0]!r:.60}; the keys are {', '.join(keys)}"
        )
    if missing := [key for key in keys if key not in value]:
        raise ProfileError(f"{what} lacks {', '.join(missing)}")
    return value


def _number(values: dict[str, Any], key: str, most: float = _MAX_NUMBER) -> float:
    value = values[key]
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= most):
        raise ProfileError(f"{key} must be a finite number from 0 to {most:g}, not {value!r:.40}")
    return float(value)


def _count(values: dict[str, Any], key: str) -> int:
    value = _number(values, key)
    if not (value.is_integer() and 1 <= value < 2**32):
        raise ProfileError(f"{key} must be a whole number from 1 to {2**32 - 1}, not {value:g}")
    return int(value)
