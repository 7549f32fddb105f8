"""Tokenizing by segments gives exactly the ids of the whole text, and repeats little work."""

import random
from itertools import product

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from baton.text import Codec, Message, segments
from baton.text.cache import SegmentCache
from baton.v1 import worker_pb2

# Each can match across, before or inside another, or beside a gap between words.
ADDED = [
    "<s>",
    "</s>",
    "<|a|>",
    "<|a|>b",
    "[I]",
    "<<S>>",
    "<S>",
    ">[",
    "a<",
    "|>",
    "the",
    "\n",
    "  ",
]
FLAGS = ("lstrip", "rstrip", "single_word", "normalized")
SPANNING = ["e a", " a", " "]
WORDS = [
    "the",
    "a",
    "b",
    "He",
    "it's",
    "12345",
    "e\u0301",
    "\u0301",
    "世界",
    "😀",
    "_",
    ".",
    "<",
    "▁",
]
PARTS = [*ADDED, *WORDS * 2, *[" the", " a", " b"] * 6, " ", " ", "\t", "\r\n", "\u00a0"]


def _split(pattern):
    words = pre.Split(Regex(pattern), "isolated")
    return pre.Sequence([words, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


_LLAMA_2 = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
KINDS = {
    "gpt-2": (None, pre.ByteLevel(add_prefix_space=False)),
    "prefix space": (None, pre.ByteLevel(add_prefix_space=True)),
    "smollm": (None, pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=True)])),
    "llama 3": (None, _split(segments.LLAMA_3_WORDS)),
    "qwen 2": (normalizers.NFC(), _split(segments.QWEN_2_WORDS)),
    "o200k": (None, _split(segments.O200K_WORDS)),
    "unknown words": (None, _split(r"\S+ \S+|.")),
    "no words": (None, pre.ByteLevel(add_prefix_space=True, use_regex=False)),
    "llama 2": (_LLAMA_2, None),
    "stripping": (normalizers.Strip(), pre.ByteLevel(add_prefix_space=False)),
    "bert": (normalizers.BertNormalizer(), pre.BertPreTokenizer()),
} | {
    f"metaspace {scheme} {split}": (None, pre.Metaspace(prepend_scheme=scheme, split=split))
    for scheme, split in product(("first", "always", "never"), (True, False))
}


def text_of(rng, parts):
    return "".join(rng.choices(PARTS, k=parts))


def trained(kind):
    """Its merges cross every place where the tokenizer does not split."""
    tokenizer = Tokenizer(models.BPE(unk_token="?", fuse_unk=True))
    normalizer, pre_tokenizer = KINDS[kind]
    if normalizer:
        tokenizer.normalizer = normalizer
    if pre_tokenizer:
        tokenizer.pre_tokenizer = pre_tokenizer
    rng = random.Random(0)
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator([text_of(rng, 20) for _ in range(100)], trainer)
    return tokenizer.to_str()


def varied(source, rng):
    tokenizer = Tokenizer.from_str(source)
    for content in rng.sample(ADDED, rng.randint(1, 8)) + rng.sample(SPANNING, rng.random() < 0.2):
        flags = {name: rng.random() < 0.2 for name in FLAGS}
        if content.isspace():  # the library panics where such a token strips, or is stripped
            strips = isinstance(tokenizer.normalizer, normalizers.Strip)
            flags = {"normalized": flags["normalized"] and not strips}
        tokenizer.add_tokens([AddedToken(content, **flags)])
    if single := rng.choice([None, "? $A", "? ? $A ?", "$A ? $A"]):
        tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=[("?", 0)])
    return tokenizer


def codec_of(tokenizer, template):
    return Codec(worker_pb2.Tokenizer(tokenizer_json=tokenizer.to_str(), chat_template=template))


@pytest.mark.parametrize("tokenizers", [12, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_text_that_grows_and_changes_has_the_ids_of_the_whole(kind, tokenizers, monkeypatch):
    monkeypatch.setattr(segments, "MIN_CHARS", 1)
    monkeypatch.setattr(segments, "WINDOW_CHARS", 7)
    source, cache = trained(kind), SegmentCache()
    for seed in range(tokenizers):
        rng = random.Random(f"{kind} {seed}")
        tokenizer = varied(source, rng)
        codec = codec_of(tokenizer, "{{ messages[0].content }}{# " + "".join(ADDED) + " #}")
        text = ""
        for _ in range(4):
            at = rng.choice([len(text), rng.randint(0, len(text))])
            text = text[:at] + text_of(rng, 60) + text[at:]
            plain = codec.encode(text, cache=cache.of("t"))
            chat = codec.encode_chat([Message("user", text)], cache=cache.of("t"))
            assert plain.tolist() == tokenizer.encode(text).ids, (seed, text)
            assert chat.tolist() == tokenizer.encode(text, add_special_tokens=False).ids, seed
    assert cache.size_bytes, "no text was cut"


def counting(codec, monkeypatch):
    """The lengths of the texts that reach the tokenizer."""
    lengths, encode = [], codec._encode_whole

    def counted(text, add_special_tokens):
        lengths.append(len(text))
        return encode(text, add_special_tokens)

    monkeypatch.setattr(codec, "_encode_whole", counted)
    return lengths


@pytest.mark.parametrize("kind", ["qwen 2", "llama 2", "metaspace first False"])
def test_a_next_turn_costs_what_is_new_though_the_template_rewrites_the_last(kind, monkeypatch):
    tokenizer = Tokenizer.from_str(trained(kind))
    tokenizer.add_special_tokens(["<s>"])
    template = (
        "{% for m in messages %}<s>{{ m.role }}{{ ' (latest)' if loop.last }}:{{ m.content }}"
        "{% endfor %}"
    )
    codec, cache, rng = codec_of(tokenizer, template), SegmentCache(), random.Random(0)
    chat = [Message("user", " ".join(rng.choices(WORDS, k=300))) for _ in range(41)]
    whole = codec.encode_chat(chat)
    codec.encode_chat(chat[:-1], cache=cache.of("acme"))
    lengths = counting(codec, monkeypatch)
    assert codec.encode_chat(chat, cache=cache.of("acme")) == whole
    assert len(lengths) == 2
    lengths.clear()
    codec.encode_chat(chat, cache=cache.of("globex"))
    assert len(lengths) == len(chat)


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama 3", "o200k", "metaspace first True"])
def test_a_plain_prompt_that_grows_costs_what_is_new(kind, monkeypatch):
    codec, cache = codec_of(Tokenizer.from_str(trained(kind)), ""), SegmentCache().of("t")
    text = " ".join(random.Random(0).choices(WORDS, k=10_000))
    codec.encode(text[:-500], cache=cache)
    lengths = counting(codec, monkeypatch)
    codec.encode(text, cache=cache)
    assert sum(lengths) < 500 + 2 * segments.WINDOW_CHARS < len(text) / 5
