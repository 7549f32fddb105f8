"""Reads the fields and headers that are for the scheduler: key, tenant, priority and targets."""

import re
from collections.abc import Mapping
from typing import Any

from baton.client import RequestOptions
from baton.gateway.http import fields
from baton.gateway.http.errors import invalid
from baton.gateway.http.fields import Json
from baton.gateway.http.sessions import SESSION_FIELDS, SESSION_HEADERS
from baton.net.keys import parse_bearer
from baton.net.protocol import INT32_MAX

_NUMBER_HEADERS = {
    "priority": "X-Baton-Priority",
    "ttft_slo_ms": "X-Baton-TTFT-SLO-Ms",
    "tpot_slo_ms": "X-Baton-TPOT-SLO-Ms",
}
TENANT_HEADER = "X-Baton-Tenant"
_TEXT_HEADERS = {"tenant": TENANT_HEADER, "request_id": "X-Baton-Request-Id"}
_HEADERS = (*_NUMBER_HEADERS.values(), *_TEXT_HEADERS.values(), *SESSION_HEADERS)
_MAX_KEY_CHARS = 4096
_MAX_ID_CHARS = 200

BATON_FIELDS = frozenset({*_NUMBER_HEADERS, *_TEXT_HEADERS, *SESSION_FIELDS, "service_tier"})


def bearer_key(headers: Mapping[str, str]) -> str:
    return usable_key(parse_bearer(headers.get("Authorization", "")))


def usable_key(key: str) -> str:
    """Empty if it cannot be a key, as a placeholder such as "not needed" cannot."""
    return key if len(key) <= _MAX_KEY_CHARS and re.fullmatch("[!-~]*", key) else ""


def scheduling_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Those that `read_scheduling_options` and `read_session` read, as plain data."""
    return {name: headers[name] for name in _HEADERS if name in headers}


def as_headers(priority: int, request_id: str) -> dict[str, str]:
    """Those that win over whatever a body says of these."""
    return {_NUMBER_HEADERS["priority"]: str(priority), _TEXT_HEADERS["request_id"]: request_id}


def read_scheduling_options(
    body: Json, headers: Mapping[str, str], tiers: Mapping[str, int | None]
) -> RequestOptions:
    """A header wins over the body, so that a proxy can set it, and a priority over a tier."""
    given = {name: body.get(name) for name in BATON_FIELDS} | _from_headers(headers)
    tier = fields.text(given, "service_tier") or "auto"
    if tier not in tiers:
        raise invalid("service_tier", f"must be one of {', '.join(tiers)}")
    priority = fields.integer(given, "priority", -INT32_MAX - 1)
    request_id = fields.text(given, "request_id")
    if len(request_id) > _MAX_ID_CHARS or not re.fullmatch("[!-~]*", request_id):  # a header's
        raise invalid(
            "request_id", f"must be up to {_MAX_ID_CHARS} printable ASCII characters, and no spaces"
        )
    return {
        "priority": tiers[tier] if priority is None else priority,
        "tenant": fields.text(given, "tenant"),
        "ttft_slo_ms": fields.number(given, "ttft_slo_ms"),
        "tpot_slo_ms": fields.number(given, "tpot_slo_ms"),
        "request_id": request_id,
    }


def _from_headers(headers: Mapping[str, str]) -> dict[str, Any]:
    given: dict[str, Any] = {name: headers.get(header) for name, header in _TEXT_HEADERS.items()}
    for name, header in _NUMBER_HEADERS.items():
        if value := headers.get(header):
            try:
                given[name] = float(value)
            except ValueError:
                raise invalid(header, "must be a number") from None
    return {name: value for name, value in given.items() if value not in (None, "")}
