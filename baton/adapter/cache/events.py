"""The KV events of vLLM and SGLang, which are nearly alike.

A batch is the msgpack array [time, events, rank]. An event is a map with a `type`, or in older
releases an array that begins with it.
"""

from array import array
from typing import Any

import msgspec

BlockHash = int | bytes  # the engine's own, which is only ever compared

# The layers that need all of a prefix. Those with a window or a state cache only parts of it.
_FULL_ATTENTION = (None, "full_attention", "mla_attention", "sink_full_attention")
_ARRAY_FIELDS = {
    "BlockStored": (
        *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id"),
        *("medium", "lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind"),
    ),
    "BlockRemoved": ("type", "block_hashes", "medium", "group_idx"),
    "AllBlocksCleared": ("type",),
}


class _BlockEvent(msgspec.Struct, tag=True, kw_only=True):
    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None

    @property
    def location(self) -> tuple[str, int]:
        """Each medium, and each group of layers, stores and removes its own copy of a block."""
        return self.medium or "GPU", self.group_idx or 0

    @property
    def is_remote(self) -> bool:
        """What is in a store that all servers share speaks for none of them."""
        return self.locality == "REMOTE" or self.medium == "EXTERNAL"


class BlockRemoved(_BlockEvent):
    pass


class BlockStored(_BlockEvent):
    parent_block_hash: BlockHash | None = None
    token_ids: list[int | tuple[int, int]] = []  # SGLang with EAGLE pairs each with the next
    block_size: int = 0
    lora_id: int | None = None
    lora_name: str | None = None
    kv_cache_spec_kind: str | None = None
    cache_salt: str | None = None  # SGLang's
    # vLLM's, for each block: its images and embeddings, and for a prompt's first block the salt.
    extra_keys: list[list[Any] | None] | None = None

    @property
    def has_adapter(self) -> bool:
        return bool(self.lora_name) or self.lora_id is not None

    @property
    def is_full_attention(self) -> bool:
        return self.kv_cache_spec_kind in _FULL_ATTENTION

    @property
    def has_tokens(self) -> bool:
        """An offloaded copy may come with its hash alone."""
        return 0 < len(self.token_ids) == self.block_size * len(self.block_hashes)

    @property
    def salt(self) -> str:
        """Only for an event with no parent and no adapter."""
        keys = (self.extra_keys and self.extra_keys[0]) or ()
        return self.cache_salt or next((key for key in keys if isinstance(key, str)), "")

    def text_blocks(self) -> int:
        """How many leading blocks depend on nothing but tokens and the salt."""
        for index, keys in enumerate(self.extra_keys or ()):
            if not all(isinstance(key, str) for key in keys or ()):
                return index
        return len(self.block_hashes)

    def packed_tokens(self) -> bytes:
        """Raises OverflowError."""
        return array("i", [t if isinstance(t, int) else t[0] for t in self.token_ids]).tobytes()


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class _Batch(msgspec.Struct, array_like=True):
    ts: float
    events: list[dict[str, Any] | list[Any]]


def decode(payload: bytes) -> list[Event]:
    """Leaves out kinds of event that it does not know. Raises ValueError."""
    try:
        events = msgspec.msgpack.decode(payload, type=_Batch).events
        maps = [each if isinstance(each, dict) else _as_map(each) for each in events]
        known = [each for each in maps if each.get("type") in _ARRAY_FIELDS]
        return msgspec.convert(known, list[Event], builtin_types=[bytes])
    except (msgspec.DecodeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(type(error).__name__) from None  # its message may quote a prompt


def _as_map(values: list[Any]) -> dict[str, Any]:
    event = dict(zip(_ARRAY_FIELDS.get(values[0], ()), values, strict=False))
    if isinstance(event.get("lora_name"), dict):  # there SGLang has {"cache_salt": ...}
        event["cache_salt"] = event.pop("lora_name").get("cache_salt")
    return event
