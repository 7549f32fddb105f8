"""The one place that decides who may make a call, whose it is, and how urgent it may be."""

from collections.abc import Callable
from typing import NamedTuple

from grpc import StatusCode

from scheduler_svc.server import checks
from scheduler_svc.server.auth.keyring import Keyring, Principal
from scheduler_svc.server.errors import refusal

_CLIENTS = ("tenant", "operator")
# A method that is not listed is for operators.
_ROLES = {
    "Attach": ("worker",),
    **dict.fromkeys(("Generate", "GenerateMany", "Cancel", "SetPriority"), _CLIENTS),
    **dict.fromkeys(("ListModels", "GetTokenizer", "GetLoad", "Check"), _CLIENTS),
}


class Authorization(NamedTuple):
    tenant: str
    priority: int


class Access:
    """With no keys, everyone may do anything. Each method raises Refusal."""

    def __init__(self, keyring: Keyring, urgency: Callable[[int], int]) -> None:
        self.keyring = keyring  # a reload replaces it
        self._urgency = urgency

    def admit(self, method: str, key: str) -> None:
        # Each request of a GenerateMany call may bring a key, so the call needs none.
        if key or method != "GenerateMany":
            self._principal(method, key)

    def authorize(self, key: str, tenant: str, priority: int | None = None) -> Authorization:
        """What a request gets, given what it claims. Only a tenant is not taken at its word."""
        if (principal := self.tenant_of(key)) is None:
            return Authorization(checks.name("tenant", tenant), priority or 0)
        limit = principal.most_urgent_priority
        if priority is None:
            priority = max(0, limit, key=self._urgency)
        elif self._urgency(priority) < self._urgency(limit):
            message = f"priority {priority} is more urgent than this key allows, which is {limit}"
            raise refusal(StatusCode.PERMISSION_DENIED, message)
        return Authorization(principal.tenant, priority)

    def tenant_of(self, key: str) -> Principal | None:
        """None if the caller may claim any tenant."""
        principal = self._principal("Generate", key)
        return principal if principal and principal.role == "tenant" else None

    def _principal(self, method: str, key: str) -> Principal | None:
        if not self.keyring:
            return None
        roles = _ROLES.get(method, ("operator",))
        if not key:
            flag = "--worker-key" if "worker" in roles else "--api-key"
            message = f"a key is needed, as {flag} or the metadata `authorization: Bearer KEY`"
            raise refusal(StatusCode.UNAUTHENTICATED, message)
        if (principal := self.keyring.principal(key)) is None:
            raise refusal(StatusCode.UNAUTHENTICATED, "the key is unknown, or has been revoked")
        if principal.role not in roles:
            message = f"{method} needs a key with the role {roles[0]}, not {principal.role}"
            raise refusal(StatusCode.PERMISSION_DENIED, message)
        return principal
