"""Prompts that are the same in every run, and differ from one another."""

import random

from baton.text import Codec

# Words, because a server may choke on what a model makes of random tokens.
_TEXT = (
    "the runner passed a baton to her friend and they ran round the track in warm evening light "
    "while every small crowd by the river counted one two three laps"
)


def make_prompt(seed: int, tokens: int, codec: Codec | None, vocab_size: int) -> list[int]:
    rng = random.Random(seed)
    if codec:
        encoded = codec.encode(" ".join(rng.choices(_TEXT.split(), k=tokens)))[:tokens]
        if len(encoded) == tokens and max(encoded) < vocab_size:
            return encoded.tolist()
    return [rng.randrange(vocab_size) for _ in range(tokens)]
