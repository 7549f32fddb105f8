"""Tokens that stand for a key in one batch's requests. docs/security.md says what they promise.

A token is its claims and a MAC, so a scheduler needs no record of it. The MAC's key is never the
key's SHA-256 alone, which a configuration may show to anyone. Where a scheduler has only that hash
and no batch secret, nothing that it holds is secret. The token then carries the key, encrypted
under the hash, and proves itself by yielding the hash's preimage.
"""

import base64
import hashlib
import hmac
import struct
from typing import NamedTuple

from baton.net.keys import BATCH_TOKEN_PREFIX

_HEAD = struct.Struct("<4si")  # the key's hint, and the priority
_SEALED_BLOCK_BYTES = 64  # hides the key's length


class Claims(NamedTuple):
    batch_id: str
    tenant: str
    priority: int


class Signer(NamedTuple):
    """What a scheduler has of one key."""

    digest: bytes
    key: bytes | None  # None: it was given as key_sha256
    rights: bytes  # what it may do, so that a change of that ends its tokens
    batch_secret: bytes | None


class Token(NamedTuple):
    hint: bytes
    claims: Claims
    mac: bytes
    sealed_key: bytes = b""

    def encode(self) -> str:
        parts = (_packed(self.hint, self.claims), self.mac, self.sealed_key)
        encoded = (base64.urlsafe_b64encode(part).rstrip(b"=").decode() for part in parts if part)
        return BATCH_TOKEN_PREFIX + ".".join(encoded)


def key_hint(digest: bytes) -> bytes:
    """Narrows the keys to try. It is too short to stand for one."""
    return hmac.digest(digest, b"baton batch token: hint", "sha256")[:4]


def issue(signer: Signer, presented_key: bytes, claims: Claims) -> str:
    if signer.key is not None:
        return _sign(signer, signer.key, claims).encode()
    if signer.batch_secret is not None:
        return _sign(signer, signer.batch_secret + signer.digest, claims).encode()
    return _seal(signer, presented_key, claims).encode()


def decode(text: str) -> Token | None:
    """None: it is malformed. Nothing in the result is verified."""
    try:
        parts = text.removeprefix(BATCH_TOKEN_PREFIX).split(".", 2)
        packed, mac, *sealed = (base64.urlsafe_b64decode(part + "==") for part in parts)
        hint, priority = _HEAD.unpack_from(packed)
        batch_id, tenant = packed[_HEAD.size :].decode().split("\0")
    except (ValueError, struct.error):
        return None
    token = Token(hint, Claims(batch_id, tenant, priority), mac, *sealed)
    return token if batch_id and token.encode() == text else None


def verify(signer: Signer, token: Token) -> bool:
    if token.sealed_key:
        key = _encrypt(signer, token.mac, token.sealed_key).rstrip(b"\0")
        is_preimage = hmac.compare_digest(hashlib.sha256(key).digest(), signer.digest)
        return _same(token, _seal(signer, key, token.claims)) and is_preimage
    secrets = (signer.key, signer.batch_secret and signer.batch_secret + signer.digest)
    return any(_same(token, _sign(signer, secret, token.claims)) for secret in secrets if secret)


def _same(token: Token, expected: Token) -> bool:
    return hmac.compare_digest(token.encode(), expected.encode())


def _packed(hint: bytes, claims: Claims) -> bytes:
    return _HEAD.pack(hint, claims.priority) + f"{claims.batch_id}\0{claims.tenant}".encode()


def _sign(signer: Signer, secret: bytes, claims: Claims) -> Token:
    # As HMAC's own key, a secret of over 64 bytes would be replaced by its SHA-256.
    mac_key = hmac.digest(b"baton batch token: mac", secret, "sha256")
    hint = key_hint(signer.digest)
    message = hashlib.sha256(signer.rights).digest() + _packed(hint, claims)
    return Token(hint, claims, hmac.digest(mac_key, message, "sha256"))


def _seal(signer: Signer, key: bytes, claims: Claims) -> Token:
    token = _sign(signer, key, claims)
    padded = key + bytes(-len(key) % _SEALED_BLOCK_BYTES)
    return token._replace(sealed_key=_encrypt(signer, token.mac, padded))


def _encrypt(signer: Signer, mac: bytes, data: bytes) -> bytes:
    """It is its own inverse. The MAC is the nonce, as in SIV mode."""
    stream = hashlib.shake_256(b"baton batch token: seal" + signer.digest + mac).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
