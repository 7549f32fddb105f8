"""The one place that decides whose a call is, and how urgent it may be."""

from typing import NamedTuple

from scheduler_svc.server import checks


class Standing(NamedTuple):
    tenant: str
    priority: int


def standing(tenant: str, priority: int = 0) -> Standing:
    """Callers are taken at their word. Raises Refusal."""
    return Standing(checks.name("tenant", tenant), priority)
