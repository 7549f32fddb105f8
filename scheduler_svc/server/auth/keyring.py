"""The keys that the scheduler accepts, and whose each is."""

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from baton.config.settings import SettingError
from baton.net.keys import read_key
from scheduler_svc.server.auth import batch_tokens
from scheduler_svc.server.auth.batch_tokens import Claims, Signer
from scheduler_svc.server.limits import MAX_BATCH_TOKEN_CHARS
from scheduler_svc.server.settings import ApiKey, ServerSettings

_INDEX_KEY = secrets.token_bytes(32)


class Principal(NamedTuple):
    role: str  # tenant, operator, worker or usage, or batch for a batch's token
    tenant: str = ""
    most_urgent_priority: int = 0  # of a batch, its only one
    batch_id: str = ""


class _Entry(NamedTuple):
    principal: Principal
    signer: Signer


class Keyring:
    def __init__(self, settings: ServerSettings) -> None:
        """Reads the files and variables that hold keys. Raises SettingError."""
        self._entries: dict[bytes, _Entry] = {}
        self._by_hint: dict[bytes, list[_Entry]] = {}
        secret = read_key(settings.batch_secret, None, "--batch-secret")
        names: dict[bytes, str] = {}
        for name, digest, key, principal in _configured(settings):
            if (first := names.setdefault(digest, name)) != name:
                raise SettingError(f"{first} and {name} are the same key; give each its own")
            rights = f"{principal.role} {principal.most_urgent_priority} {principal.tenant}"
            signer = Signer(digest, key, rights.encode(), secret.encode() if secret else None)
            entry = self._entries[_index(digest)] = _Entry(principal, signer)
            self._by_hint.setdefault(batch_tokens.key_hint(digest), []).append(entry)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyring) and self._entries == other._entries

    @property
    def admits_workers(self) -> bool:
        return any(principal.role == "worker" for principal, _ in self._entries.values())

    @property
    def tenants(self) -> set[str]:
        return {
            principal.tenant
            for principal, _ in self._entries.values()
            if principal.role == "tenant"
        }

    def principal(self, key: str) -> Principal | None:
        digest = _sha256(key)
        entry = self._entries.get(_index(digest))
        if entry and hmac.compare_digest(entry.signer.digest, digest):
            return entry.principal
        return None

    def issue_token(self, key: str, claims: Claims) -> str:
        """The key must be known."""
        return batch_tokens.issue(self._entries[_index(_sha256(key))].signer, key.encode(), claims)

    def read_token(self, text: str) -> tuple[Principal, Claims] | None:
        """Whose key signed it, and what it claims. None: no key here did."""
        if len(text) <= MAX_BATCH_TOKEN_CHARS and (token := batch_tokens.decode(text)):
            for principal, signer in self._by_hint.get(token.hint, ()):
                if batch_tokens.verify(signer, token):
                    return principal, token.claims
        return None


def _sha256(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _index(digest: bytes) -> bytes:
    """Keyed, so that the time of a look-up says nothing about any key, however many there are."""
    return hashlib.blake2b(digest, key=_INDEX_KEY, digest_size=16).digest()


def _configured(settings: ServerSettings) -> Iterator[tuple[str, bytes, bytes | None, Principal]]:
    """For each key: what an error calls it, its hash, itself if it is given, and whose it is."""
    for role, given, file in (
        ("worker", settings.worker_key, settings.worker_key_file),
        ("operator", settings.operator_key, settings.operator_key_file),
        ("usage", settings.usage_key, settings.usage_key_file),
    ):
        if key := read_key(given, file, name := f"--{role}-key"):
            yield name, _sha256(key), key.encode(), Principal(role)
    for number, entry in enumerate(settings.api_keys, 1):
        name = f"entry {number} of api_keys"
        principal = Principal(entry.role, entry.tenant or "", entry.most_urgent_priority or 0)
        if entry.key_sha256 is not None:
            yield name, bytes.fromhex(entry.key_sha256), None, principal
        else:
            key = _read(entry, name)
            yield name, _sha256(key), key.encode(), principal


def _read(entry: ApiKey, name: str) -> str:
    given = entry.key if entry.key_env is None else os.environ.get(entry.key_env)
    if (key := read_key(given, entry.key_file, name)) is None:
        raise SettingError(f"the variable that key_env names in {name} is not set")
    return key
