"""Measures the CPU time to tokenize a turn that adds 1,000 tokens to a conversation of 100,000.

The text is this repository's docs. Each turn is checked against tokenizing it whole.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from baton.text import ChatTemplate, Codec, Message
from baton.text.cache import SegmentCache
from baton.v1.worker_pb2 import Tokenizer

OLD_TOKENS, NEW_TOKENS, TURNS = 100_000, 1_000, 9


def load(model: str) -> Tokenizer:
    def read(name: str) -> str:
        return Path(hf_hub_download(model, name)).read_text()

    template = json.loads(read("tokenizer_config.json"))["chat_template"]
    return Tokenizer(tokenizer_json=read("tokenizer.json"), chat_template=template)


def cpu_ms(work: Callable[[], object]) -> float:
    start_s = time.process_time()
    work()
    return (time.process_time() - start_s) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    message = load(parser.parse_args().model)
    codec, template, rng = Codec(message), ChatTemplate(message.chat_template, {}), random.Random(0)
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    words = " ".join(page.read_text() for page in pages).split(" ")
    words_per_token = len(words) / len(codec.encode(" ".join(words)))

    def turns(tokens: int, each: int) -> list[Message]:
        texts = (rng.choices(words, k=int(each * words_per_token)) for _ in range(tokens // each))
        return [Message(("user", "assistant")[i % 2], " ".join(t)) for i, t in enumerate(texts)]

    def as_text(chat: list[Message]) -> str:
        return " ".join(content for _, content in chat)

    print("median ms of CPU            whole  cached  of which the template  the new text alone")
    for name, each in [("messages of 500 tokens", 500), ("messages of 50", 50), ("plain", 500)]:
        is_chat = name != "plain"
        encode, shape = (codec.encode_chat, list) if is_chat else (codec.encode, as_text)
        chat, cache, rows = turns(OLD_TOKENS, each), SegmentCache().of(""), []
        encode(shape(chat), cache=cache)
        for _ in range(TURNS):
            chat += (new := turns(NEW_TOKENS, each))
            whole, cached = (partial(encode, shape(chat), cache=c) for c in (None, cache))
            render = partial(template.render, chat if is_chat else [])
            alone = partial(codec.encode, as_text(new))
            rows.append([cpu_ms(work) for work in (whole, cached, render, alone)])
            if whole() != cached():
                raise RuntimeError("the cache changed the token ids")
        medians = map(statistics.median, zip(*rows, strict=True))
        print(f"{name:25}" + "{:8.1f}{:8.1f}{:23.1f}{:20.1f}".format(*medians))


if __name__ == "__main__":
    main()
