import json

import pytest

from baton.v1 import worker_pb2
from baton.v1.common_pb2 import Grammar
from baton.worker import InvalidRequest
from worker_runtime.backend import ModelCard
from worker_runtime.grammar import matchers
from worker_runtime.grammar.matchers import Matcher, MatcherCache
from worker_runtime.grammar.vocabulary import byte_vocabulary, load_vocabulary

BYTES = byte_vocabulary(257, [256])
AB, XY = Grammar(regex="ab"), Grammar(regex="xy")


def allowed(matcher):
    bits = int.from_bytes(matcher.next_mask(), "little")
    return {token_id for token_id in range(257) if bits >> token_id & 1}


def test_a_matcher_serves_one_sequence_at_a_time_and_comes_back_at_its_start():
    cache = MatcherCache(BYTES)
    first = cache.take(AB)
    assert cache.take(AB) is not first
    for token_id in (*b"ab", 256):
        first.consume(token_id)
    cache.give_back(first)
    assert cache.take(XY) is not first
    assert cache.take(AB) is first
    assert allowed(first) == {ord("a")}


def test_one_that_failed_is_not_kept():
    cache = MatcherCache(BYTES)
    broken = cache.take(AB)
    with pytest.raises(InvalidRequest):
        broken.consume(ord("z"))
    cache.give_back(broken)
    assert allowed(cache.take(AB)) == {ord("a")}


@pytest.mark.parametrize(("most", "cpu_s"), [(2, 0), (99, matchers.CACHED_CPU_S * 0.4)])
def test_the_cache_is_bounded_in_number_and_in_cost(monkeypatch, most, cpu_s):
    monkeypatch.setattr(matchers, "CACHED_MATCHERS", most)
    cache, grammars = MatcherCache(BYTES), [Grammar(regex=letter) for letter in "abc"]
    used = [cache.take(grammar) for grammar in grammars]
    for matcher in used:
        matcher.cpu_s = cpu_s
        cache.give_back(matcher)
    assert [cache.take(grammar) in used for grammar in grammars] == [False, True, True]


def test_a_costly_matcher_follows_its_grammar_as_a_quick_one_does(monkeypatch):
    monkeypatch.setattr(matchers, "_QUICK_MASK_S", -1)
    matcher = Matcher(BYTES, AB)
    assert allowed(matcher) == {ord("a")}
    matcher.consume(ord("a"))
    assert allowed(matcher) == {ord("b")}
    with pytest.raises(InvalidRequest, match="does not fit"):
        matcher.consume(ord("a"))


def test_json_cannot_be_padded_without_end():
    matcher = Matcher(BYTES, Grammar(json_schema='{"type": "object"}'))
    for byte in b'{"a": ':
        matcher.consume(byte)
    assert allowed(matcher).isdisjoint(b" \t\r\n")


@pytest.mark.parametrize(
    ("eos_token_ids", "tokenizer"),
    [
        ((256,), None),
        ((), worker_pb2.Tokenizer()),
        (
            (0,),
            worker_pb2.Tokenizer(
                tokenizer_json=json.dumps(
                    {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}
                )
            ),
        ),
    ],
    ids=["no tokenizer", "no end token", "tokens that are not bytes"],
)
def test_a_model_that_can_have_no_grammar_still_loads(caplog, eos_token_ids, tokenizer):
    assert load_vocabulary(ModelCard("w", 100, 257, eos_token_ids, tokenizer)) is None
    assert "serving without grammars" in caplog.text
