"""The one place that decides who may make a call, whose it is, and how urgent it may be."""

from collections.abc import Callable
from typing import NamedTuple

from grpc import StatusCode

from baton.net.keys import is_batch_token
from scheduler_svc.server import checks
from scheduler_svc.server.auth.batch_tokens import Claims
from scheduler_svc.server.auth.keyring import Keyring, Principal
from scheduler_svc.server.errors import refusal

_CLIENTS = ("tenant", "operator")
_CLIENTS_AND_BATCHES = (*_CLIENTS, "batch")
# A method that is not listed is for operators.
_ROLES = {
    "Attach": ("worker",),
    "CollectUsage": ("usage", "operator"),
    **dict.fromkeys(("Cancel", "SetPriority", "EndSession", "IssueBatchToken", "Check"), _CLIENTS),
    **dict.fromkeys(("Generate", "GenerateMany"), _CLIENTS_AND_BATCHES),
    **dict.fromkeys(("ListModels", "GetTokenizer", "GetLoad"), _CLIENTS_AND_BATCHES),
}
_KEY_FLAGS = {"worker": "--worker-key", "usage": "--usage-key"}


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

    def authorize(
        self, key: str, tenant: str, priority: int | None = None, batch_id: str | None = None
    ) -> Authorization:
        """What a request gets, given what it claims. Only an operator is taken at its word.

        A call that starts no request gives no `batch_id`.
        """
        if (principal := self.tenant_of(key)) is None:
            return Authorization(checks.name("tenant", tenant), priority or 0)
        limit = principal.most_urgent_priority
        if principal.batch_id:
            if batch_id not in (None, principal.batch_id) or priority not in (None, limit):
                message = f"this token is only for batch {principal.batch_id!r} at priority {limit}"
                raise refusal(StatusCode.PERMISSION_DENIED, message)
            priority = limit
        elif priority is None:
            priority = max(0, limit, key=self._urgency)
        elif not self._allows(principal, priority):
            message = f"priority {priority} is more urgent than this key allows, which is {limit}"
            raise refusal(StatusCode.PERMISSION_DENIED, message)
        return Authorization(principal.tenant, priority)

    def issue_batch_token(self, key: str, claims: Claims) -> tuple[str, str]:
        """The token, which is empty if there are no keys, and the tenant that it is bound to."""
        self._principal("IssueBatchToken", key)
        checks.name("batch_id", claims.batch_id, required=True)
        tenant, _ = self.authorize(key, claims.tenant, claims.priority)
        bound = claims._replace(tenant=tenant)
        return self.keyring.issue_token(key, bound) if self.keyring else "", tenant

    def tenant_of(self, key: str) -> Principal | None:
        """None if the caller may claim any tenant."""
        principal = self._principal("Generate", key)
        return principal if principal and principal.role != "operator" else None

    def _allows(self, principal: Principal, priority: int) -> bool:
        return self._urgency(priority) >= self._urgency(principal.most_urgent_priority)

    def _principal(self, method: str, key: str) -> Principal | None:
        if not self.keyring:
            return None
        roles = _ROLES.get(method, ("operator",))
        if not key:
            flag = _KEY_FLAGS.get(roles[0], "--api-key")
            message = f"a key is needed, as {flag} or the metadata `authorization: Bearer KEY`"
            raise refusal(StatusCode.UNAUTHENTICATED, message)
        if (principal := self.keyring.principal(key)) is None:
            if not is_batch_token(key):
                raise refusal(StatusCode.UNAUTHENTICATED, "the key is unknown, or has been revoked")
            principal = self._batch_of(key)
        if principal.role not in roles:
            message = f"{method} needs a key with the role {roles[0]}, not {principal.role}"
            raise refusal(StatusCode.PERMISSION_DENIED, message)
        return principal

    def _batch_of(self, token: str) -> Principal:
        if signed := self.keyring.read_token(token):
            # Whoever has a key can sign with it, so a token is held to what its key may do.
            signer, (batch_id, tenant, priority) = signed
            is_own = signer.role == "tenant" and signer.tenant == tenant
            if signer.role == "operator" or (is_own and self._allows(signer, priority)):
                return Principal("batch", checks.name("tenant", tenant), priority, batch_id)
        message = "the batch's token is not valid, or its key has been revoked or changed"
        raise refusal(StatusCode.UNAUTHENTICATED, message)
