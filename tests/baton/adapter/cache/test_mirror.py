import logging
import random
from array import array

import pytest

from baton.adapter.cache import news, prompts
from baton.adapter.cache.mirror import Mirror, Naming
from baton.hashing import block_hashes, first_seed
from tests.support.fakes.kv_events import FORMATS, EngineCache, batch

KV_TOKENS = 1024


def text(name, tokens):
    return random.Random(name).choices(range(50_000), k=tokens)


def hashes_of(token_ids, group=""):
    """As the scheduler names them, in a prompt that goes on."""
    return set(block_hashes(array("i", [*token_ids, 0]), 16, f"group {group}"))


class Rig:
    """A mirror, and what a scheduler has heard from it."""

    def __init__(self, form="vllm", block_tokens=16, max_bytes=2**30):
        self.engine, self.naming = EngineCache(form, block_tokens), Naming(16)
        self.mirror = Mirror(self.naming, KV_TOKENS, max_bytes, form.startswith("vllm"))
        self.mirror.clear(is_engine_empty=True)
        self.heard, self.incomplete = set(), True

    def place(self, token_ids=(), salt="", group=None):
        self.naming.prompts.add(salt, token_ids)
        seed = first_seed(f"group {salt if group is None else group}")
        for each in self.naming.seeds.learn(salt, seed):
            self.mirror.rehash(each)

    def send(self, token_ids, salt="", /, **fields):
        self.place(token_ids, salt)
        return self.publish(self.engine.store(token_ids, salt, **fields))

    def publish(self, events=()):
        self.mirror.apply(batch(*events))
        for each in self.naming.hashes.take_news(not self.mirror.is_complete):
            self.heard = set() if each.cleared else self.heard - set(each.removed)
            self.heard |= set(each.stored)
            self.incomplete = each.incomplete
        return self.heard


@pytest.mark.parametrize("block_tokens", [1, 12, 16, 64])
@pytest.mark.parametrize("form", FORMATS)
def test_the_scheduler_hears_just_what_the_engine_has_in_any_format_and_size(form, block_tokens):
    rig, chance, chats = Rig(form, block_tokens), random.Random(1), []
    for step in range(40):
        salt, earlier = chance.choice([("", []), ("salt", []), *chats])
        if earlier and chance.random() < 0.3:
            kept = earlier[: chance.randrange(len(earlier) // block_tokens + 1) * block_tokens]
            branch = earlier[: len(kept) + block_tokens]
            for chat in [c for c in chats if c[0] == salt and c[1][: len(branch)] == branch]:
                rig.publish(rig.engine.evict(chat[1], salt, len(kept) // block_tokens))
        else:
            prompt = earlier[: chance.randint(0, 300)] + text(step, chance.randint(64, 100))
            chats.append((salt, prompt))
            rig.send(prompt, salt)
        there = [hashes_of(p[: rig.engine.cached_tokens(p, s)], s) for s, p in chats]
        assert rig.heard == set().union(*there)
    assert not rig.incomplete
    assert rig.publish(rig.engine.clear()) == set()
    assert not rig.incomplete


@pytest.mark.parametrize("form", FORMATS)
def test_one_groups_blocks_never_get_anothers_hashes(form):
    rig, prompt = Rig(form), text(1, 64)
    rig.place(salt="")
    rig.place(salt="theirs")
    assert rig.send(prompt, "ours") == hashes_of(prompt, "ours")
    assert rig.publish(rig.engine.store(prompt, "a caller's own")) == hashes_of(prompt, "ours")


def test_blocks_get_their_hashes_once_a_request_tells_their_salts_seed():
    rig, prompt = Rig(block_tokens=12), text(1, 96)
    assert not rig.publish(rig.engine.store(prompt[:36], "a") + rig.engine.store(prompt, "a"))
    rig.place(salt="a")
    assert rig.publish() == hashes_of(prompt, "a")


def test_a_new_schedulers_seeds_and_salts_replace_the_old_ones():
    rig, prompt = Rig(), text(1, 64)
    rig.send(prompt, "old salt")
    rig.place(salt="old salt", group="new seed")
    assert rig.publish() == hashes_of(prompt, "new seed")
    rig.place(salt="new salt", group="new seed")
    assert rig.publish() == set()


def test_an_adapters_blocks_and_those_from_an_image_on_are_no_hits_for_token_ids():
    rig, prompt = Rig(), text(1, 96)
    assert not rig.send(text(2, 64), lora_name="sql", extra_keys=[["sql"]] * 4)
    keys = [["salt"], None, [["image", 3]], None]
    assert rig.send(prompt[:64], "salt", extra_keys=keys) == hashes_of(prompt[:32], "salt")
    assert rig.send(prompt, "salt") == hashes_of(prompt[:32], "salt")
    assert not rig.send(text(3, 16), extra_keys=[[b"embeddings"]]) & hashes_of(text(3, 16))
    assert not rig.incomplete


@pytest.mark.parametrize(("form", "copies"), [("vllm", 2), ("sglang", 1)])
def test_a_block_that_vllm_stored_twice_is_there_until_both_are_removed(form, copies):
    rig, prompt = Rig(form), text(1, 32)
    rig.send(prompt)
    rig.send(prompt, start=1)
    for _ in range(copies):
        assert rig.heard == hashes_of(prompt)
        rig.publish([rig.engine.removed(rig.engine.hashes(prompt)[1:])])
    assert rig.heard == hashes_of(prompt[:16])


def test_a_hit_that_is_announced_again_is_no_second_copy():
    rig, prompt = Rig(), text(1, 32)
    rig.send(prompt)
    rig.send(prompt, start=0)
    assert not rig.publish(rig.engine.evict(prompt))


@pytest.mark.parametrize("fields", [{}, {"token_ids": [], "block_size": 0}], ids=["full", "bare"])
def test_an_offloaded_block_is_there_until_every_medium_has_removed_it(fields):
    rig, prompt = Rig(), text(1, 32)
    rig.send(prompt)
    rig.send(prompt, start=0, medium="CPU", **fields)
    assert rig.publish(rig.engine.evict(prompt)) == hashes_of(prompt)
    assert not rig.publish([rig.engine.removed(rig.engine.hashes(prompt), medium="CPU")])


def test_a_store_that_all_servers_share_counts_for_none():
    assert not Rig().send(text(1, 32), medium="STORAGE", locality="REMOTE")


def test_only_the_layers_with_full_attention_count():
    rig, prompt = Rig(), text(1, 32)
    assert not rig.send(prompt, group_idx=1, kv_cache_spec_kind="sliding_window")
    assert rig.incomplete
    rig.send(prompt, start=0)
    assert rig.publish(rig.engine.evict(prompt, group_idx=1)) == hashes_of(prompt)
    assert not rig.incomplete


def test_events_that_tell_no_salt_leave_the_scheduler_guessing():
    rig = Rig()
    rig.send(text(1, 32))
    assert not rig.incomplete
    rig.send(text(2, 32), "salt", extra_keys=None)
    assert rig.incomplete


@pytest.mark.parametrize("block_tokens", [1, 16, 24])
def test_after_a_gap_a_prompt_shows_the_prefix_that_was_stored_unseen(block_tokens):
    rig, prompt = Rig(block_tokens=block_tokens), text(1, 240)
    rig.engine.store(prompt[:120], "salt")
    rig.mirror.clear(is_engine_empty=False)
    rig.place(prompt[:200], "salt")  # the rest is its answer
    assert rig.publish(rig.engine.store(prompt, "salt")) == hashes_of(prompt, "salt")
    assert not rig.publish(rig.engine.evict(prompt, "salt"))


def test_blocks_that_could_follow_either_of_two_groups_prefixes_go_to_neither():
    rig, prompt = Rig(), text(1, 128)
    rig.engine.store(prompt[:64], "a")
    rig.place(prompt, "b")
    assert not rig.send(prompt, "a")
    assert rig.incomplete


def test_it_is_sure_again_once_the_engine_has_stored_as_much_as_it_holds():
    rig = Rig()
    rig.mirror.clear(is_engine_empty=False)
    rig.send(text(1, KV_TOKENS - 16))
    assert rig.incomplete
    rig.send(text(2, 16))
    assert not rig.incomplete


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"\xc1",
        batch("secret"),
        batch([]),
        batch([["secret"]]),
        batch({"type": "BlockStored", "block_hashes": "secret"}),
        batch({"type": "BlockStored", "block_hashes": [1], "block_size": 1, "token_ids": [2**40]}),
    ],
    ids=range(7),
)
def test_a_malformed_batch_counts_as_a_gap_and_is_not_quoted(payload, caplog):
    rig = Rig()
    rig.send(text(1, 32))
    with caplog.at_level(logging.WARNING):
        rig.mirror.apply(payload)
        rig.mirror.apply(payload)
    assert not rig.publish() and rig.incomplete
    assert len(caplog.records) == 1 and "secret" not in caplog.text


def test_an_unknown_kind_of_event_is_passed_over():
    rig, prompt = Rig(), text(1, 32)
    rig.send(prompt)
    assert rig.publish([{"type": "BlockPinned"}, ["BlockPinned", 1]]) == hashes_of(prompt)


def test_an_engine_that_removes_nothing_fills_no_more_than_the_limit(caplog):
    rig = Rig(max_bytes=20_000)
    assert max(len(rig.send(text(number, 64))) for number in range(100)) < 40
    assert rig.incomplete and "to follow" in caplog.text


def test_only_the_latest_salts_and_prompts_are_remembered(monkeypatch):
    monkeypatch.setattr(prompts, "MAX_SALTS", 2)
    monkeypatch.setattr(prompts, "MAX_PROMPT_TOKENS", 250)
    rig = Rig()
    for number, salt in enumerate("abac"):
        rig.place(text(number, 100), salt)
    assert [rig.naming.seeds.get(salt) is not None for salt in "abc"] == [True, False, True]
    ends = [array("i", text(number, 100)[48:]).tobytes() for number in range(4)]
    found = [rig.naming.prompts.prefix_before(end, 16) for end in ends]
    assert [each and each.salt for each in found] == [None, None, "a", "c"]


def test_a_new_scheduler_is_told_everything_in_reports_of_limited_size(monkeypatch):
    monkeypatch.setattr(news, "MAX_NEWS_HASHES", 3)
    rig, prompt = Rig(), text(1, 16 * 7)
    rig.send(prompt)
    rig.naming.hashes.retell()
    told = rig.naming.hashes.take_news(False)
    assert [(each.cleared, len(each.stored)) for each in told] == [(1, 3), (0, 3), (0, 1)]
    assert {block for each in told for block in each.stored} == hashes_of(prompt)
