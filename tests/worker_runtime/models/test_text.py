"""Tokens and text against transformers', for tokenizers as checkpoints store them."""

import base64
import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from baton.text import Codec, Message
from baton.v1 import worker_pb2
from baton.v1.common_pb2 import SamplingDefaults
from tests.support.models.checkpoints import SMOLLM2
from worker_runtime.models.checkpoint.files import Checkpoint
from worker_runtime.models.checkpoint.text import read_text_config

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ boi_token }}{{ m.content }}{{ eos_token }}"
    "{% endfor %}the"
)
TEXTS = ["the a", " the", "a  1 €", "<s>the</s> a<img>the<tool> a", "\n\n😀\ufffd", "a <pad> é"]
MERGES = [("t", "h"), ("th", "e")]


def sentencepiece(prepend_normalizer=False):
    merges = [*MERGES, ("▁", "the"), ("▁", "a")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *"▁athe"]
    vocab = {token: i for i, token in enumerate([*tokens, *(a + b for a, b in merges)])}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if prepend_normalizer:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def llama(tokenizer=None, **config):
    usual = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    return {
        "config.json": {"model_type": "llama"},
        "tokenizer.json": (tokenizer or sentencepiece()).to_str(),
        "tokenizer_config.json": usual | {"chat_template": TEMPLATE} | config,
    }


def gpt2(**config):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the", "<|endoftext|>"]
    return {
        "config.json": {"model_type": "gpt2"},
        "vocab.json": {token: i for i, token in enumerate(tokens)},
        "merges.txt": "#version: 0.2\nt h\nth e\n",
        "tokenizer_config.json": {"chat_template": TEMPLATE} | config,
    }


def truncating():
    tokenizer = sentencepiece()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=40)
    return tokenizer


TOOL = {"268": {"content": "<tool>", "special": False, "lstrip": True}}
CHECKPOINTS = {
    "legacy": llama(legacy=True),
    "not legacy": llama(legacy=False),
    "prepend normalizer, legacy": llama(sentencepiece(True), legacy=True),
    "prepend normalizer, not legacy": llama(sentencepiece(True), legacy=False),
    "generic class": llama(sentencepiece(True), tokenizer_class="PreTrainedTokenizerFast"),
    "no prefix space": llama(add_prefix_space=False),
    "bos and eos flags": llama(add_bos_token=False, add_eos_token=True),
    "named extra tokens": llama(extra_special_tokens={"boi_token": "<img>"}),
    "listed extra tokens": llama(additional_special_tokens=["<img>"], pad_token="<pad>"),
    "added_tokens_decoder": llama(added_tokens_decoder=TOOL),
    "added_tokens.json": llama() | {"added_tokens.json": {"<tool>": 268}},
    "special_tokens_map.json": llama() | {"special_tokens_map.json": {"eos_token": "<img>"}},
    "truncation and padding": llama(truncating()),
    "unknown architecture": llama() | {"config.json": {"model_type": "acme"}},
    "vocab and merges": gpt2(),
    "vocab and merges, with flags": gpt2(add_prefix_space=True, add_bos_token=True),
}


def write(folder, files, **how):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, **{"encoding": "utf-8"} | how)
    return folder


def read(model):
    checkpoint = Checkpoint(str(model), lambda _: None)
    return read_text_config(checkpoint, checkpoint.json("config.json"))


def assert_as_in_transformers(model):
    from transformers import AutoTokenizer

    reference, text_config = AutoTokenizer.from_pretrained(model), read(model)
    codec = Codec(text_config.tokenizer)
    assert reference.eos_token_id in text_config.eos_token_ids

    def decode(ids):
        return reference.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    for text in TEXTS:
        ids = reference.encode(text)
        assert codec.encode(text).tolist() == ids
        for cut in range(len(ids)):
            if not b"\x80" <= codec.piece(ids[cut]) < b"\xc0":  # not inside a character
                decoder = codec.decoder(ids[:cut])
                answer = "".join([*map(decoder.push, ids[cut:]), decoder.flush()])
                assert decode(ids[:cut]) + answer == decode(ids)
        if reference.chat_template:
            chat = [{"role": "user", "content": text}]
            ids = reference.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            assert codec.encode_chat([Message("user", text)]).tolist() == ids


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_tokens_and_text_are_those_of_transformers(tmp_path, kind):
    assert_as_in_transformers(write(tmp_path, CHECKPOINTS[kind]))


def test_mistrals_tekken_file_is_a_tokenizer(tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    tekken = {
        "config": {"pattern": r" ?\w+|\W", "default_num_special_tokens": 3},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [
            {"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    files = {
        "config.json": {"model_type": "mistral3"},
        "tekken.json": tekken,
        "tokenizer_config.json": {"eos_token": "</s>"},
    }
    assert_as_in_transformers(write(tmp_path, files))


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2", "google-t5/t5-small"])
def test_published_tokenizers_are_those_of_transformers(name):
    assert_as_in_transformers(name)


@pytest.mark.parametrize("kind", [kind for kind in CHECKPOINTS if "vocab" not in kind])
def test_the_result_can_serve_beside_a_worker_that_sends_the_file_as_it_is(tmp_path, kind):
    stored = worker_pb2.Tokenizer(tokenizer_json=CHECKPOINTS[kind]["tokenizer.json"])
    assert Codec(read(write(tmp_path, CHECKPOINTS[kind])).tokenizer).same_tokens(Codec(stored))


@pytest.mark.parametrize("kind", ["named extra tokens", "vocab and merges"])
def test_a_bom_and_crlf_change_nothing(tmp_path, kind):
    saved = write(tmp_path / "saved", CHECKPOINTS[kind], encoding="utf-8-sig", newline="\r\n")
    assert read(saved) == read(write(tmp_path / "clean", CHECKPOINTS[kind]))


def test_end_tokens_come_from_every_file_but_only_those_that_the_model_can_write(tmp_path):
    config = {"eos_token_id": 7, "text_config": {"eos_token_id": [8], "vocab_size": 268}}
    files = {"config.json": config, "generation_config.json": {"eos_token_id": 6}}
    assert read(write(tmp_path, llama() | files)).eos_token_ids == (6, 7, 8, 2)
    assert read(write(tmp_path, llama(eos_token="<new>") | files)).eos_token_ids == (6, 7, 8)


def test_a_processors_template_serves_if_the_tokenizer_has_none_and_gets_its_parts(tmp_path):
    parts = "{% for p in messages[0].content | selectattr('type', 'eq', 'text') %}{{ p.text }}"
    files = {"chat_template.json": {"chat_template": parts + "{% endfor %}"}}
    assert read(write(tmp_path, llama() | files)).tokenizer.chat_template == TEMPLATE
    codec = Codec(read(write(tmp_path, llama(chat_template=None) | files)).tokenizer)
    assert codec.encode_chat([Message("user", "the a")]) == codec.encode("the a")[1:]


def test_a_template_for_tools_is_read_from_the_config_or_from_its_file(tmp_path):
    named = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]
    tokenizer = read(write(tmp_path, llama(chat_template=named))).tokenizer
    assert (tokenizer.chat_template, tokenizer.tool_template) == ("a", "b")
    assert read(write(tmp_path, {"chat_template.jinja": "c"})).tokenizer.tool_template == ""
    (tmp_path / "additional_chat_templates").mkdir()
    tokenizer = read(write(tmp_path, {"additional_chat_templates/tool_use.jinja": "d"})).tokenizer
    assert (tokenizer.chat_template, tokenizer.tool_template) == ("c", "d")


def test_a_tokenizer_that_needs_its_own_code_is_used_as_stored(tmp_path, caplog):
    files = llama(tokenizer_class="Acme", auto_map={"AutoTokenizer": ["acme.Acme", None]})
    files |= {"config.json": {"model_type": "acme"}, "acme.py": "raise SystemExit"}
    assert read(write(tmp_path, files)).tokenizer.tokenizer_json == files["tokenizer.json"]
    assert "tokenizer.json is used as it is" in caplog.text


def test_a_vocabulary_that_cannot_be_read_is_no_tokenizer_and_the_log_says_so(tmp_path, caplog):
    files = {"config.json": {"model_type": "llama"}, "tokenizer.model": "nonsense"}
    assert read(write(tmp_path, files)).tokenizer is None
    assert "it has no tokenizer" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("missing", "tokens"), [("torch", 269), ("transformers", 268)])
def test_baton_engine_reads_a_tokenizer_without(tmp_path, missing, tokens):
    code = (
        f"import sys; sys.modules[{missing!r}] = None\n"
        "from baton_cli.commands.services.engine import load_vocabulary\n"
        "found = load_vocabulary(sys.argv[1])\n"
        "print(found.size, found.tokenizer.special_tokens['boi_token'])"
    )
    folder = write(tmp_path, CHECKPOINTS["named extra tokens"])
    assert subprocess.check_output([sys.executable, "-c", code, folder]).split() == [
        str(tokens).encode(),
        b"<img>",
    ]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"do_sample": False, "top_p": None}, None),
        ({"do_sample": False, "temperature": 0.6, "top_k": 1}, {"temperature": 0.6, "top_k": 1}),
        ({"temperature": 0, "top_k": -1}, {"temperature": 0, "top_k": 0}),
        ({"top_k": 20.0, "repetition_penalty": 1.1}, {"top_k": 20, "repetition_penalty": 1.1}),
        ({"top_p": 0.9, "temperature": "hot", "top_k": 10**400}, {"top_p": 0.9}),
        ({"top_p": 0, "temperature": 10**400, "top_k": 0.5, "repetition_penalty": -1}, None),
    ],
)
def test_sampling_defaults_are_the_valid_values_of_the_generation_config(
    tmp_path, stored, expected
):
    found = read(write(tmp_path, {"generation_config.json": stored})).sampling_defaults
    assert found == (expected and SamplingDefaults(**expected))
