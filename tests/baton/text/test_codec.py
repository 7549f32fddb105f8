"""Encoding and incremental decoding, against the tokenizers library's own whole results."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from baton.text import Codec, Message, TokenizerError, TooManyTokens
from baton.v1 import worker_pb2

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)
texts = st.text(" \nabthe.é€😀\ufffd", max_size=20)


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("Ã", "©"), ("â", "Ĥ"), ("¬", "a")]
    vocab = {token: i for i, token in enumerate([*alphabet, *(a + b for a, b in merges)])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens(["<think>", "two wörds"])
    return tokenizer


def sentencepiece(decoder):
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "a"), ("▁", "▁")]
    tokens = [*(f"<0x{b:02X}>" for b in range(256)), *"▁abthe.é", *(a + b for a, b in merges)]
    vocab = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<s>"])
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return tokenizer


def codec_of(tokenizer, **more):
    return Codec(worker_pb2.Tokenizer(tokenizer_json=tokenizer.to_str(), **more))


def piece_by_piece(codec, token_ids):
    decoder = codec.decoder()
    return [*map(decoder.push, token_ids), decoder.flush()]


_LLAMA_2 = [
    decoders.Replace("▁", " "),
    decoders.ByteFallback(),
    decoders.Fuse(),
    decoders.Strip(" ", left=1),
]
TOKENIZERS = {
    "byte level": byte_level(),
    "byte fallback": sentencepiece(decoders.Sequence(_LLAMA_2)),
    "metaspace": sentencepiece(decoders.Metaspace()),
}
CODECS = {name: codec_of(tokenizer) for name, tokenizer in TOKENIZERS.items()}


@pytest.mark.parametrize("kind", TOKENIZERS)
@quick
@given(parts=st.lists(texts, min_size=1, max_size=3))
def test_the_pieces_of_any_text_add_up_to_its_whole_decoding(kind, parts):
    tokenizer, text = TOKENIZERS[kind], "<s>".join(parts)
    token_ids = CODECS[kind].encode(text).tolist()
    assert token_ids == tokenizer.encode(text).ids
    assert "".join(piece_by_piece(CODECS[kind], token_ids)) == tokenizer.decode(token_ids)


@pytest.mark.parametrize(
    ("kind", "lowest"), [("byte level", 0), ("metaspace", 0), ("byte fallback", 256)]
)
@quick
@given(data=st.data())
def test_the_pieces_of_any_tokens_add_up_to_their_whole_decoding(kind, lowest, data):
    ids = st.integers(lowest, 275) | st.integers(256, 275)  # the last few are unknown
    token_ids = data.draw(st.lists(ids, max_size=20))
    assert "".join(piece_by_piece(CODECS[kind], token_ids)) == TOKENIZERS[kind].decode(token_ids)


@quick
@given(st.lists(st.integers(0, 258) | st.sampled_from("é€😀".encode()), max_size=20))
def test_without_a_file_tokens_are_bytes_and_higher_ids_are_silent(token_ids):
    whole = bytes(token for token in token_ids if token < 256).decode(errors="replace")
    assert "".join(piece_by_piece(Codec(worker_pb2.Tokenizer()), token_ids)) == whole


def test_a_character_is_given_as_soon_as_it_is_whole():
    codec = CODECS["byte fallback"]
    pieces = piece_by_piece(codec, codec.encode("the €\n a"))
    assert pieces == ["", "the", " ", "", "", "€", "\n", " a", ""]


def test_invalid_fallback_bytes_spoil_no_character_before_them_and_hold_nothing_for_ever():
    codec = CODECS["byte fallback"]
    assert piece_by_piece(codec, [0x0A, 0xE2]) == ["\n", "", "\ufffd"]
    pieces = piece_by_piece(codec, [0xFF] * 100)
    assert "".join(pieces) == "\ufffd" * 100
    assert len(pieces[-1]) < 32


def test_truncation_and_padding_in_the_file_are_ignored_and_so_is_a_bom():
    tokenizer = byte_level()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    codec = Codec(worker_pb2.Tokenizer(tokenizer_json="\ufeff" + tokenizer.to_str()))
    assert (len(codec.encode("a")), len(codec.encode("abababab"))) == (1, 8)


def test_a_chat_gets_one_bos_which_is_the_templates():
    tokenizer = TOKENIZERS["byte fallback"]
    template = "{{ bos_token }}{{ messages[0].content }}"
    codec = codec_of(tokenizer, chat_template=template, special_tokens={"bos_token": "<s>"})
    token_ids = codec.encode_chat([Message("user", "the")])
    assert [tokenizer.id_to_token(token) for token in token_ids] == ["<s>", "▁the"]


def test_a_text_far_over_the_limit_is_not_encoded_whole_but_a_dense_one_that_fits_is():
    with pytest.raises(TooManyTokens):
        CODECS["byte level"].encode("a" * 10_000_000, most_tokens=100)
    assert len(CODECS["byte level"].encode("two wörds" * 5000, most_tokens=5000)) == 5000


def test_a_broken_file_is_a_tokenizer_error():
    with pytest.raises(TokenizerError, match="line 1"):
        Codec(worker_pb2.Tokenizer(tokenizer_json='{"model": 3}'))
