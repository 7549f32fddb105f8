"""A copy of one engine's tree of cached blocks, which gives them Baton's hashes.

An engine's block may be smaller or larger than Baton's. One of Baton's counts as cached while the
engine has the block in which it ends. Tokens are kept, because a salt's seed is known only once a
request with that salt has come, and another scheduler may have another.
"""

import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec

from baton.adapter.cache import events
from baton.adapter.cache.events import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored
from baton.adapter.cache.news import CachedHashes
from baton.adapter.cache.prompts import TOKEN_BYTES, RecentPrompts, Seeds
from baton.hashing import chain_blocks

log = logging.getLogger(__name__)

MAX_BYTES = 512 * 2**20  # of the mirrors of one server
_BLOCK_BYTES = 450  # what a block takes whatever its size, with its entries in the tables
_BYTES_A_TOKEN = 12  # itself, and its share of a hash of Baton's
_MAX_COPIES = 64


class _Block(msgspec.Struct, gc=False):
    parent: BlockHash | None
    salt: str | None  # None after an image, since no request in token ids can hit it
    tokens: bytes
    copies: tuple[tuple[str, int], ...]  # their locations
    hashes: Sequence[int] = ()  # of Baton's blocks that end in it
    seed: int | None = None  # of the next of Baton's blocks; None while the salt's is unknown
    tail: bytes = b""  # the tokens that the next already has


class Naming(msgspec.Struct):
    """What the mirrors of one server share."""

    block_tokens: int  # Baton's
    hashes: CachedHashes = msgspec.field(default_factory=CachedHashes)
    seeds: Seeds = msgspec.field(default_factory=Seeds)
    prompts: RecentPrompts = msgspec.field(default_factory=RecentPrompts)


class Mirror:
    def __init__(self, naming: Naming, kv_tokens: int, max_bytes: int, duplicates: bool) -> None:
        """`duplicates`: the device may store a block twice, and then removes it twice."""
        self._naming, self._kv_tokens = naming, kv_tokens
        self._max_bytes, self._duplicates = max_bytes, duplicates
        self._blocks: dict[BlockHash, _Block] = {}
        self._blocks_by_salt: Counter[str | None] = Counter()
        self._bytes = 0
        # Blocks that were stored unseen may be there until this many more tokens are.
        self._doubt_tokens = kv_tokens
        self._has_full_attention = self._tells_salts = self._has_warned = False

    @property
    def is_complete(self) -> bool:
        """Whether a prefix that it lacks is one that the engine lacks."""
        knows_salts = self._tells_salts or not self._naming.seeds.has_salts
        return self._doubt_tokens <= 0 and self._has_full_attention and knows_salts

    def clear(self, *, is_engine_empty: bool) -> None:
        for block in self._blocks.values():
            self._naming.hashes.remove(block.hashes)
        self._blocks, self._blocks_by_salt, self._bytes = {}, Counter(), 0
        self._doubt_tokens = 0 if is_engine_empty else self._kv_tokens

    def apply(self, payload: bytes) -> None:
        try:
            for event in events.decode(payload):
                self._apply(event)
        except (ValueError, OverflowError) as error:
            self._lose_track(f"a batch of KV events is malformed ({error})")

    def rehash(self, salt: str) -> None:
        """Call it when the salt has a new seed."""
        if not self._blocks_by_salt[salt]:
            return
        children: dict[BlockHash | None, list[BlockHash]] = defaultdict(list)
        for key, block in self._blocks.items():
            if block.salt == salt:
                self._naming.hashes.remove(block.hashes)
                block.hashes, block.seed = (), None
                children[block.parent].append(key)
        reached = children.pop(None, [])
        for key in reached:
            self._hash(self._blocks[key])
            reached += children.pop(key, ())

    def _apply(self, event: events.Event) -> None:
        match event:
            case AllBlocksCleared():
                self.clear(is_engine_empty=True)
            case BlockRemoved() if not event.is_remote:
                for key in event.block_hashes:
                    self._remove_copy(key, event.location)
            case BlockStored() if event.is_full_attention:
                self._has_full_attention = True
                if not (event.is_remote or event.has_adapter):
                    self._store(event)
        if self._bytes > self._max_bytes:
            self._lose_track(f"the server's blocks take over {self._max_bytes >> 20} MiB to follow")

    def _lose_track(self, cause: str) -> None:
        level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
        log.log(level, "%s, so the scheduler also guesses what the server has cached", cause)
        self.clear(is_engine_empty=False)

    def _store(self, event: BlockStored) -> None:
        location, blocks = event.location, self._blocks
        known = [blocks[key] for key in event.block_hashes if key in blocks]
        # vLLM can be asked to announce again the prefix that a request hit.
        is_repeat = event.parent_block_hash is None and len(known) == len(event.block_hashes)
        counts_twice = self._duplicates and location[0] == "GPU" and not is_repeat
        for block in known:
            if (counts_twice or location not in block.copies) and len(block.copies) < _MAX_COPIES:
                block.copies += (location,)
        if len(known) < len(event.block_hashes) and event.has_tokens:
            self._add_new_blocks(event)

    def _add_new_blocks(self, event: BlockStored) -> None:
        tokens, copies = event.packed_tokens(), (event.location,)
        parent, size = event.parent_block_hash, event.block_size * TOKEN_BYTES
        if parent is None:
            self._tells_salts |= bool(event.salt)
        elif parent not in self._blocks:
            if not (prefix := self._naming.prompts.prefix_before(tokens, event.block_size)):
                self._doubt_tokens = self._kv_tokens
                return
            # An engine evicts a prefix from its end, so its last block can stand for all of it.
            self._add(parent, _Block(None, prefix.salt, prefix.tokens, copies))
        salt = event.salt if parent is None else self._blocks[parent].salt
        text_blocks = event.text_blocks()
        for index, key in enumerate(event.block_hashes):
            if key not in self._blocks:
                own = tokens[index * size : (index + 1) * size]
                self._add(key, _Block(parent, salt if index < text_blocks else None, own, copies))
                self._doubt_tokens -= event.block_size
            parent = key

    def _add(self, key: BlockHash, block: _Block) -> None:
        self._hash(block)
        self._blocks[key] = block
        self._blocks_by_salt[block.salt] += 1
        self._bytes += _size(block)

    def _remove_copy(self, key: BlockHash, location: tuple[str, int]) -> None:
        block = self._blocks.get(key)
        if block is None or location not in block.copies:
            return
        index = block.copies.index(location)
        block.copies = block.copies[:index] + block.copies[index + 1 :]
        if not block.copies:
            del self._blocks[key]
            self._naming.hashes.remove(block.hashes)
            self._bytes -= _size(block)
            self._blocks_by_salt[block.salt] -= 1
            if not self._blocks_by_salt[block.salt]:
                del self._blocks_by_salt[block.salt]

    def _hash(self, block: _Block) -> None:
        if block.salt is None:
            return
        if block.parent is None:
            seed, tokens = self._naming.seeds.get(block.salt), block.tokens
        else:
            parent = self._blocks[block.parent]
            seed, tokens = parent.seed, parent.tail + block.tokens
        if seed is None:
            return
        block_tokens = self._naming.block_tokens
        if whole := len(tokens) - len(tokens) % (block_tokens * TOKEN_BYTES):
            block.hashes = chain_blocks(array("i", tokens), block_tokens, seed)
            self._naming.hashes.add(block.hashes)
        block.seed, block.tail = block.hashes[-1] if whole else seed, tokens[whole:]


def _size(block: _Block) -> int:
    """A first block may have a salt of its own."""
    salt_bytes = len(block.salt or "") if block.parent is None else 0
    return _BLOCK_BYTES + salt_bytes + len(block.tokens) // TOKEN_BYTES * _BYTES_A_TOKEN
