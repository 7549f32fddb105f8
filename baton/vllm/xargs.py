"""What a client tells Baton about a request, through vLLM's `vllm_xargs` and trace headers."""

import re
from collections.abc import Mapping
from math import nan

from baton.net import pairing
from baton.net.protocol import MAX_DURATION_MS, MAX_NAME_CHARS, is_name
from baton.v1 import worker_pb2 as pb

_MAX_HEADER_CHARS = 512
_PREFIX = "baton_"
# These arrive here in observe mode, and when the adapter's lease has ended.
_OF_THE_ADAPTER = (pairing.CONTROL, pairing.SIGNATURE, pairing.TAG)


class XargsError(ValueError):
    """The message is for the client. It quotes nothing that the client sent."""


def from_xargs(xargs: Mapping[str, object] | None) -> pb.OwnRequest:
    """Keys without the prefix belong to others. Raises XargsError."""
    fields = pb.OwnRequest()
    for key, value in (xargs or {}).items():
        if key == "baton_tenant":
            if not (isinstance(value, str | int) and is_name(str(value))):
                limit = f"text of at most {MAX_NAME_CHARS} printable characters"
                raise XargsError(f"vllm_xargs.{key} must be {limit}")
            fields.tenant = str(value)
        elif key in ("baton_ttft_slo_ms", "baton_tpot_slo_ms"):
            setattr(fields, key.removeprefix(_PREFIX), _duration_ms(key, value))
        elif key in ("baton_traceparent", "baton_tracestate"):
            setattr(fields, key.removeprefix(_PREFIX), trace_header(xargs, key))
        elif key.startswith(_PREFIX) and key not in _OF_THE_ADAPTER:
            raise XargsError(
                f"vllm_xargs has an unknown key that begins with {_PREFIX}; the keys are "
                "baton_tenant, baton_ttft_slo_ms, baton_tpot_slo_ms, baton_traceparent and "
                "baton_tracestate"
            )
    return fields


def trace_header(headers: Mapping[str, object] | None, name: str) -> str:
    """Empty if it cannot be valid, as the W3C's rule is to ignore such a header."""
    value = (headers or {}).get(name, "")
    if not isinstance(value, str) or len(value) > _MAX_HEADER_CHARS:
        return ""
    return value if re.fullmatch(r"[ -~]*", value) else ""


def public_id(request_id: str) -> str:
    """The id that the client knows. Within vLLM, eight random hex digits follow it."""
    known = re.sub(r"(?<=.)-[0-9a-f]{8}\Z", "", request_id)[:MAX_NAME_CHARS]
    return known if known.isprintable() else "".join(c if c.isprintable() else "?" for c in known)


def _duration_ms(key: str, value: object) -> float:
    try:
        duration_ms = float(value) if isinstance(value, str | int | float) else nan
    except (ValueError, OverflowError):
        duration_ms = nan
    if not 0 <= duration_ms <= MAX_DURATION_MS:
        raise XargsError(f"vllm_xargs.{key} must be a number from 0 to {MAX_DURATION_MS:,}")
    return duration_ms
