"""Finds the tokens that llama-server leaves out of a stream.

It sends no event for a token that ends inside a character. The next event has the whole text, the
last token's id, and a count that shows how many were left out.
"""

from collections.abc import Callable


class SkippedTokens:
    def __init__(self, piece: Callable[[int], bytes], vocab_size: int) -> None:
        self._piece = piece
        pieces = ((piece(token_id), token_id) for token_id in range(vocab_size))
        self._ids = {data: token_id for data, token_id in pieces if _may_be_skipped(data)}
        self._longest = max(map(len, self._ids), default=0)

    def restore(self, text: bytes, missing: int, last_id: int) -> list[int]:
        """Tokens that spell `text`. Where it can be split in several ways, the longest go first."""
        last = self._piece(last_id)
        if text.endswith(last) and (found := self._split(text.removesuffix(last), missing)):
            return [*found, last_id]
        # The model wrote bytes that are no UTF-8, and the server has put U+FFFD in their place.
        single_bytes = (text[at : at + 1] for at in range(len(text)))
        return [self._ids[byte] for byte in single_bytes if byte in self._ids]

    def _split(self, text: bytes, count: int) -> list[int] | None:
        spelled: dict[int, list[int]] = {0: []}  # by the number of bytes
        for _ in range(min(count, len(text) + 1)):
            spelled = {
                end: [*token_ids, self._ids[text[start:end]]]
                for start, token_ids in sorted(spelled.items())
                for end in range(start + 1, min(start + self._longest, len(text)) + 1)
                if text[start:end] in self._ids
            }
        return spelled.get(len(text))


def _may_be_skipped(piece: bytes) -> bool:
    """Single bytes are kept too, so that any text can be spelled."""
    return len(piece) == 1 or piece.decode(errors="ignore").encode() != piece
