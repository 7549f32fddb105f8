"""The keys that the scheduler accepts, and whose each is."""

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from baton.config.settings import SettingError
from baton.net.keys import read_key
from scheduler_svc.server.settings import ApiKey, ServerSettings

_INDEX_KEY = secrets.token_bytes(32)


class Principal(NamedTuple):
    role: str  # tenant, operator or worker
    tenant: str = ""
    most_urgent_priority: int = 0


class Keyring:
    """It keeps only hashes."""

    def __init__(self, settings: ServerSettings) -> None:
        """Reads the files and variables that hold keys. Raises SettingError."""
        self._entries: dict[bytes, tuple[bytes, Principal]] = {}
        names: dict[bytes, str] = {}
        for name, digest, principal in _configured(settings):
            if (first := names.setdefault(digest, name)) != name:
                raise SettingError(f"{first} and {name} are the same key; give each its own")
            self._entries[_index(digest)] = (digest, principal)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyring) and self._entries == other._entries

    @property
    def admits_workers(self) -> bool:
        return any(principal.role == "worker" for _, principal in self._entries.values())

    @property
    def tenants(self) -> set[str]:
        return {
            principal.tenant
            for _, principal in self._entries.values()
            if principal.role == "tenant"
        }

    def principal(self, key: str) -> Principal | None:
        digest = _sha256(key)
        known, principal = self._entries.get(_index(digest), (b"", None))
        return principal if hmac.compare_digest(known, digest) else None


def _sha256(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _index(digest: bytes) -> bytes:
    """Keyed, so that the time of a look-up says nothing about any key, however many there are."""
    return hashlib.blake2b(digest, key=_INDEX_KEY, digest_size=16).digest()


def _configured(settings: ServerSettings) -> Iterator[tuple[str, bytes, Principal]]:
    if key := settings.read_worker_key():
        yield "--worker-key", _sha256(key), Principal("worker")
    if key := read_key(settings.operator_key, settings.operator_key_file, "--operator-key"):
        yield "--operator-key", _sha256(key), Principal("operator")
    for number, entry in enumerate(settings.api_keys, 1):
        name = f"entry {number} of api_keys"
        principal = Principal(entry.role, entry.tenant or "", entry.most_urgent_priority or 0)
        yield name, _digest(entry, name), principal


def _digest(entry: ApiKey, name: str) -> bytes:
    if entry.key_sha256 is not None:
        return bytes.fromhex(entry.key_sha256)
    given = entry.key if entry.key_env is None else os.environ.get(entry.key_env)
    if (key := read_key(given, entry.key_file, name)) is None:
        raise SettingError(f"the variable that key_env names in {name} is not set")
    return _sha256(key)
