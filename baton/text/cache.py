"""The token ids of segments of text that were tokenized lately. See segments.py."""

import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedKeyList

CAPACITY_BYTES = 128 * 2**20
IDLE_S = 600.0  # after which a tenant is forgotten

_ENTRY_BYTES = 256  # beside its text and its ids
_TENANT_BYTES = 1024

#: What stands for a tokenizer, and a segment of text.
Key = tuple[object, str]


@dataclass(slots=True, eq=False)
class _Tenant:
    name: str
    used_s: float = 0.0
    size_bytes: int = _TENANT_BYTES
    entries: OrderedDict[Key, bytes] = field(default_factory=OrderedDict)  # the stalest first


class SegmentCache:
    """Safe to call from any thread.

    A tenant finds only what it stored itself, so the time that a prompt takes says nothing of
    others' prompts. Room is taken from whoever holds the most, so a flood evicts its own entries.
    """

    def __init__(
        self, capacity_bytes: int = CAPACITY_BYTES, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.size_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._clock = clock
        self._lock = threading.Lock()
        self._tenants: OrderedDict[str, _Tenant] = OrderedDict()  # the longest idle first
        self._by_size = SortedKeyList[_Tenant, tuple[int, str]](
            key=lambda tenant: (tenant.size_bytes, tenant.name)
        )

    def of(self, tenant: str) -> "TenantCache":
        return TenantCache(self, tenant)

    def find(self, name: str, keys: Sequence[Key]) -> list[bytes | None]:
        with self._lock:
            if (tenant := self._touch(name)) is None:
                return [None] * len(keys)
            found = [*map(tenant.entries.get, keys)]
            for key, packed in zip(keys, found, strict=True):
                if packed is not None:
                    tenant.entries.move_to_end(key)
            return found

    def store(self, name: str, key: Key, packed: bytes) -> None:
        size_bytes = _size_bytes(key, packed)
        with self._lock:
            tenant = self._touch(name) or self._add(name)
            if key not in tenant.entries and size_bytes < self._capacity_bytes // 2:
                tenant.entries[key] = packed
                self._resize(tenant, size_bytes)
            while self.size_bytes > self._capacity_bytes:
                self._evict_from(self._by_size[-1])

    def _touch(self, name: str) -> _Tenant | None:
        now_s, tenants = self._clock(), self._tenants
        while tenants and now_s - (idlest := next(iter(tenants.values()))).used_s > IDLE_S:
            self._forget(idlest)
        if tenant := tenants.get(name):
            tenant.used_s = now_s
            tenants.move_to_end(name)
        return tenant

    def _add(self, name: str) -> _Tenant:
        tenant = self._tenants[name] = _Tenant(name, self._clock())
        self._by_size.add(tenant)
        self.size_bytes += tenant.size_bytes
        return tenant

    def _evict_from(self, tenant: _Tenant) -> None:
        if len(tenant.entries) > 1:
            self._resize(tenant, -_size_bytes(*tenant.entries.popitem(last=False)))
        else:
            self._forget(tenant)

    def _forget(self, tenant: _Tenant) -> None:
        self._by_size.remove(self._tenants.pop(tenant.name))
        self.size_bytes -= tenant.size_bytes

    def _resize(self, tenant: _Tenant, more_bytes: int) -> None:
        self._by_size.remove(tenant)
        tenant.size_bytes += more_bytes
        self._by_size.add(tenant)
        self.size_bytes += more_bytes


class TenantCache(NamedTuple):
    """One tenant's part of a cache."""

    cache: SegmentCache
    tenant: str

    def get_or_make(self, keys: Sequence[Key], make: Callable[[str], bytes]) -> list[bytes]:
        results = []
        for key, packed in zip(keys, self.cache.find(self.tenant, keys), strict=True):
            if packed is None:
                self.cache.store(self.tenant, key, packed := make(key[1]))
            results.append(packed)
        return results


def _size_bytes(key: Key, packed: bytes) -> int:
    return sys.getsizeof(key[1]) + len(packed) + _ENTRY_BYTES
