"""What one scheduler's models can be asked for, and whether a key may ask at all."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass

from grpc import StatusCode

from baton.client import AsyncClient, BatonError
from baton.gateway.http.errors import ApiError
from baton.net.protocol import is_name
from baton.v1.scheduler_pb2 import Caller, ModelOffer

FRESH_S = 1.0
MAX_REMEMBERED_KEYS = 4096

_TIMEOUT_S = 5.0
_JOINING_S = 5.0  # a model's first worker is kept waiting while queued prompts are tokenized
_POLL_S = 0.05
_OUTAGES = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED)


@dataclass(slots=True)
class _Lookup:
    """The latest question about one key, and a tenant that it claims."""

    asked_s: float
    task: asyncio.Task[BatonError | None]
    caller: Caller | None  # from the latest answer, which may be to an earlier question


class ModelCatalog:
    """Asks the scheduler once a second for each key in use, and bridges its outages.

    With `needs_keys`, nobody is let through to a scheduler that would let anyone in.
    """

    def __init__(self, client: AsyncClient, needs_keys: bool) -> None:
        self._client = client
        self._needs_keys = needs_keys
        self._has_keys: bool | None = None
        self._offers: dict[str, ModelOffer] = {}  # by every name, of models that have had a worker
        self._joining: set[str] = set()  # names of models whose first worker is on its way in
        self._lookups: dict[tuple[str, str], _Lookup] = {}  # by key and claimed tenant

    async def authenticate(self, key: str) -> bool:
        """Turns a bad key away before its body is read. False: the scheduler did not answer."""
        if self._needs_keys and not await self.scheduler_has_keys():
            if self._has_keys is None:
                raise ApiError(503, "unavailable", "no scheduler has answered yet")
            message = "this port is closed while the scheduler has no keys; see --insecure"
            raise ApiError(403, "keys_needed", message)
        error = await self._refresh(key)
        if error and error.code not in _OUTAGES:
            raise BatonError(error.code, error.message, error.retry_after_s)
        return error is None

    async def caller(self, key: str, tenant: str = "") -> Caller | None:
        """Whose the requests of an authenticated key are, if they claim this tenant.

        None: no scheduler has said. Release 0.1.0 never does.
        """
        caller = self._last_caller(key, "")
        if caller is None or caller.tenant_is_fixed or not tenant:
            return caller
        if is_name(tenant):
            await self._refresh(key, tenant=tenant)
        return self._last_caller(key, tenant)

    async def scheduler_has_keys(self) -> bool | None:
        """As last heard. None: it has never answered."""
        await self._refresh("")
        return self._has_keys

    def find(self, name: str) -> ModelOffer | None:
        """None: it is unknown, or none of its workers has joined. Empty names the only model."""
        return self._offers.get(name)

    def offers(self) -> Collection[ModelOffer]:
        """A model appears once for each of its names."""
        return self._offers.values()

    async def find_fresh(self, key: str, name: str) -> ModelOffer | None:
        """Like `find`, but asks after an unknown model, whose first worker may have just joined."""
        if name not in self._offers and await self._refresh(key) is None:
            await self._refresh(key, fresh_s=0)
        return self.find(name)

    async def find_after_join(self, key: str, name: str) -> ModelOffer | None:
        """Like `find`, for when what was known may have been out of date."""
        deadline_s = time.monotonic() + _JOINING_S
        await self._fetch(key)
        while name in self._joining and time.monotonic() < deadline_s:
            await asyncio.sleep(_POLL_S)
            await self._refresh(key, _POLL_S)
        return self.find(name)

    def _last_caller(self, key: str, tenant: str) -> Caller | None:
        lookup = self._lookups.get((key, tenant))
        return lookup.caller if lookup else None

    async def _refresh(
        self, key: str, fresh_s: float | None = None, tenant: str = ""
    ) -> BatonError | None:
        now_s = time.monotonic()
        fresh_s = FRESH_S if fresh_s is None else fresh_s
        lookup = self._lookups.get((key, tenant))
        if lookup is None or (lookup.task.done() and now_s - lookup.asked_s > fresh_s):
            caller = self._last_caller(key, tenant)
            self._lookups.pop((key, tenant), None)
            if len(self._lookups) >= MAX_REMEMBERED_KEYS:
                del self._lookups[next(iter(self._lookups))]
            task = asyncio.create_task(self._fetch(key, tenant))
            lookup = self._lookups[key, tenant] = _Lookup(now_s, task, caller)
        return await asyncio.shield(lookup.task)  # others may wait for it when this caller has left

    async def _fetch(self, key: str, tenant: str = "") -> BatonError | None:
        try:
            response = await self._client.list_offers(
                tenant=tenant, api_key=key, timeout_s=_TIMEOUT_S
            )
        except BatonError as error:
            self._has_keys = error.code is StatusCode.UNAUTHENTICATED or self._has_keys
            if error.code not in _OUTAGES and (lookup := self._lookups.get((key, tenant))):
                lookup.caller = None  # or a revoked key would be good again in an outage
            return error
        if not key:
            self._has_keys = False
        if lookup := self._lookups.get((key, tenant)):
            lookup.caller = response.caller if response.HasField("caller") else None
        offers = response.models
        joining = [offer for offer in offers if offer.context_tokens and not _is_known(offer)]
        self._joining = {name for offer in joining for name in ("", *names_of(offer))}
        # A scheduler that has just restarted knows less than this does.
        if known := [offer for offer in offers if _is_known(offer)]:
            self._offers = {name: offer for offer in known for name in names_of(offer)}
            if len(meant := meant_by_no_name(known)) == 1:
                self._offers[""] = meant[0]
        return None


def _is_known(offer: ModelOffer) -> bool:
    """A model has a context a moment before it has a worker, and until then offers nothing."""
    return offer.ready or offer.tokens or offer.passthrough or offer.embeddings


def names_of(offer: ModelOffer) -> list[str]:
    return [offer.name, *offer.aliases, *offer.adapters]


def meant_by_no_name(offers: Collection[ModelOffer]) -> list[ModelOffer]:
    """What a request that names no model may mean: the only one, or else each that is ready."""
    by_name = {offer.name: offer for offer in offers}
    if len(by_name) > 1:
        by_name = {offer.name: offer for offer in offers if offer.ready}
    return list(by_name.values())
