"""What the core calls for a request's block hashes, once it needs them."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from baton.hashing import block_hashes, chain_blocks, first_seed
from scheduler_svc.server.requests.params import Passthrough

_PROMPT_KEY = re.compile(rb'"(?:messages|prompt)"\s*:')
_KEY_SEARCH_BYTES = 2**20


@dataclass(slots=True, repr=False)
class PromptHasher:
    token_ids: "array[int]"
    salt: str
    encoder_spans: Sequence[tuple[int, int, bytes]]

    def __call__(self, block_tokens: int) -> Sequence[int]:
        return block_hashes(self.token_ids, block_tokens, self.salt, self.encoder_spans)

    def seed_after(self, hashes: Sequence[int]) -> int:
        return hashes[-1] if hashes else first_seed(self.salt)

    def answer(
        self, block_tokens: int, hashes: Sequence[int], output: "array[int]"
    ) -> Sequence[int]:
        """The hashes of the blocks after the prompt's own."""
        rest = self.token_ids[len(hashes) * block_tokens :] + output
        return chain_blocks(rest, block_tokens, self.seed_after(hashes))


@dataclass(slots=True, repr=False)
class BodyHasher:
    """A passthrough has no tokens here, so each four bytes from its messages on stand for one.

    A client writes the earlier turns of a conversation the same way each time, and a wrong guess
    only picks another server.
    """

    passthrough: Passthrough
    salt: str

    def __call__(self, block_tokens: int) -> Sequence[int]:
        body = self.passthrough.body
        if (key := _PROMPT_KEY.search(body, 0, _KEY_SEARCH_BYTES)) is None:
            return ()
        tokens = min(self.passthrough.prompt_tokens, (len(body) - key.end()) // 4)
        words = array("i", body[key.end() : key.end() + 4 * tokens])
        return block_hashes(words, block_tokens, self.salt) if words else ()
