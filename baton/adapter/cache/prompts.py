"""What the scheduler's orders tell about the blocks that a server will store."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

TOKEN_BYTES = 4
MAX_SALTS = 65_536
MAX_PROMPTS = 256
MAX_PROMPT_TOKENS = 2**21  # of them all

# Fewer tokens say too little of where they stand, and a search for each block of an answer
# would cost too much.
_MIN_MATCH_BYTES = 32 * TOKEN_BYTES
_MAX_OCCURRENCES = 8  # of those, in one prompt


class Prefix(NamedTuple):
    salt: str
    tokens: bytes


class Seeds:
    """The `Place.hash_seed` of each cache salt. The least recently used is forgotten."""

    def __init__(self) -> None:
        self._by_salt: OrderedDict[str, int] = OrderedDict()
        self._salts: dict[int, str] = {}
        self.has_salts = False

    def get(self, salt: str) -> int | None:
        return self._by_salt.get(salt)

    def learn(self, salt: str, seed: int) -> list[str]:
        """Returns the salts whose seeds have changed."""
        if self._by_salt.get(salt) == seed:
            self._by_salt.move_to_end(salt)
            return []
        # A new scheduler may give a group another salt, and the old one's blocks are then useless.
        changed = [salt, self._salts[seed]] if seed in self._salts else [salt]
        for each in changed:
            self._forget(each)
        self._by_salt[salt], self._salts[seed] = seed, salt
        self.has_salts |= bool(salt)
        if len(self._by_salt) > MAX_SALTS:
            self._forget(next(iter(self._by_salt)))
        return changed

    def _forget(self, salt: str) -> None:
        if salt in self._by_salt:
            del self._salts[self._by_salt.pop(salt)]


class RecentPrompts:
    """They show what comes before a block whose parent was stored unseen."""

    def __init__(self) -> None:
        self._prompts: deque[Prefix] = deque()
        self._bytes = 0

    def add(self, salt: str, token_ids: Sequence[int]) -> None:
        self._prompts.append(prompt := Prefix(salt, array("i", token_ids).tobytes()))
        self._bytes += len(prompt.tokens)
        while len(self._prompts) > MAX_PROMPTS or self._bytes > MAX_PROMPT_TOKENS * TOKEN_BYTES:
            self._bytes -= len(self._prompts.popleft().tokens)

    def prefix_before(self, tokens: bytes, block_tokens: int) -> Prefix | None:
        """None unless exactly one fits. The tokens may run on into the prompt's answer."""
        if len(tokens) < _MIN_MATCH_BYTES:
            return None
        found: set[Prefix] = set()
        for salt, prompt in self._prompts:
            for count, start in enumerate(_occurrences(tokens[:_MIN_MATCH_BYTES], prompt)):
                is_aligned = start % (block_tokens * TOKEN_BYTES) == 0
                if is_aligned and tokens.startswith(prompt[start : start + len(tokens)]):
                    found.add(Prefix(salt, prompt[:start]))
                if len(found) > 1 or count == _MAX_OCCURRENCES:
                    return None
        return next(iter(found), None)


def _occurrences(part: bytes, whole: bytes) -> Iterator[int]:
    """But for one at the very start, which would have no parent."""
    start = 0
    while (start := whole.find(part, start + 1)) > 0:
        yield start
