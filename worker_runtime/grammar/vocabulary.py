"""A model's tokens, as llguidance needs them."""

import logging
from types import SimpleNamespace

from llguidance import LLTokenizer, TokenizerWrapper

from worker_runtime.backend import ModelCard

log = logging.getLogger(__name__)


def load_vocabulary(card: ModelCard) -> LLTokenizer | None:
    """None: the model can have no grammar, and the log says why. It takes up to a second."""
    eos_token_ids = [token_id for token_id in card.eos_token_ids if token_id < card.vocab_size]
    try:
        if card.tokenizer is None or not eos_token_ids:
            raise ValueError("the model has no tokenizer, or no token that ends an answer")
        if source := card.tokenizer.tokenizer_json.lstrip("\ufeff \t\r\n"):
            return LLTokenizer(source, eos_token=eos_token_ids)
        return byte_vocabulary(card.vocab_size, eos_token_ids)
    except ValueError as error:
        log.warning("serving without grammars: %s", str(error).partition("\n")[0][:200])
        return None


class _ByteTokenizer(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def byte_vocabulary(vocab_size: int, eos_token_ids: list[int]) -> LLTokenizer:
    """Tokens 0 to 255 are bytes, and the rest have no text."""
    tokens = [bytes([byte]) if byte < 0xFF else b"" for byte in range(vocab_size)]  # not in UTF-8
    for token_id in eos_token_ids:
        tokens[token_id] = b"\xff<eos>"  # how llguidance marks a special token
    plain = _ByteTokenizer(tokens=tokens, eos_token_id=eos_token_ids[0], bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(plain), eos_token=eos_token_ids)
