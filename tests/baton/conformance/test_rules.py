"""Each rule passes a sound worker, and tells one with a flaw what the flaw is."""

import re
from pathlib import Path

import pytest

from baton.conformance import RULES, ConformanceSettings, Outcome, check
from tests.support.fakes.constrained_worker import ConstrainedWorker
from tests.support.fakes.flawed_worker import FlawedServer, FlawedWorker
from tests.support.fakes.tiered_worker import TieredWorker

# flaw, the rule that catches it, and words of the message
FLAWS = [
    ("no version", "hello", "protocol_version must be 1, not 0"),
    ("no kv_address", "hello", "kv_address must be HOST:PORT"),
    ("wrong digest", "tokenizer", "Take the SHA-256"),
    ("reports early", "tokenizer", "It sent `report` in place of the Tokenizer"),
    ("no heartbeats", "heartbeats", "in vain for heartbeats"),
    ("slow heartbeats", "heartbeats", "Take the interval from `heartbeat_ms`"),
    ("bare heartbeats", "heartbeats", "whose `report` is set, and empty"),
    ("rounds attempts", "whole-request", "It looks rounded"),
    ("no first token", "whole-request", "gave no token. Sample one"),
    ("leaves the vocabulary", "whole-request", "the token 24, and its vocab_size is 24"),
    ("finishes silently", "whole-request", "did not report FINISHED"),
    ("ends early", "whole-request", "after 11 of 12 tokens, with no stop token"),
    ("understeps", "whole-request", "its newest token has no KV yet"),
    ("releases silently", "release", "in vain for RELEASED"),
    ("runs on when released", "release", "after RELEASED"),
    ("counts from the placing", "max-tokens", "the last of its max_tokens of 5"),
    ("ignores stop tokens", "stop-tokens", "End it there, with FINISHED"),
    ("oversteps", "grant-limit", "to 25 tokens of KV, past its grant of 24"),
    ("waits for longer grants", "lock-step", "to use its grant of 22"),
    ("drops early grants", "early-grant", "keep such a grant"),
    ("ignores a grant of 0", "zero-grant", "after a grant of 0"),
    ("no step samples", "step-samples", "Set `step` in each report"),
    ("sums its samples", "step-samples", "to its last step alone"),
    ("ignores packed tokens", "packed-tokens", "The same request ran with plain tokens"),
    ("unpacks backwards", "packed-tokens", "to packed tokens, and otherwise"),
    ("packs bytes", "grant-limit", "An attempt takes 8 bytes and a token 4"),
    ("miscounts steps", "whole-request", "1 attempts, 4 steps and 3 token_ids"),
    ("repeats attempts", "whole-request", "A run names an attempt twice"),
    ("holds too much", "whole-request", "runs of 11 steps, and Welcome's `report_steps` was 8"),
    ("holds when idle", "held-tokens", "are due once no step follows"),
    ("lets updates overtake", "held-tokens", "An update goes with all the tokens before it"),
    ("packs step by step", "run-order", "sequence by sequence, not step by step"),
    ("sends runs unasked", "no-runs-unasked", "whose `report_steps` was 0"),
    ("newest batch first", "batch-order", "The oldest Batch has 1 chunks"),
    ("drops empty batches", "empty-batch", "even if nothing is left of it"),
    ("computes twice", "chunks", "Leave out any of the range"),
    ("never skips", "skipped-chunk", "Skip such a chunk"),
    ("one at a time", "side-by-side", "advance every sequence that can use its grant"),
    ("computes only the prompt", "recompute", "Compute all of `token_ids`"),
    ("keeps a random state", "seeds", "not from a running state"),
    ("gives logits", "logprobs", "not logits"),
    ("no logprobs for 0", "logprobs", "even to 0"),
    ("no penalties", "penalties", "Apply them before choosing"),
    ("forgets penalties", "penalties", "The answer begins at `prompt_tokens`"),
    ("releases twice", "crossed-orders", "orders that cross it are ignored"),
    ("runs on when paused", "pause", "after pause, which revokes the grant"),
    ("loses KV when paused", "pause", "A paused sequence keeps all of its KV"),
    ("prefills when paused", "pause-in-prefill", "still waiting when the pause came"),
    ("restores too little", "swap", "Restore all of the KV"),
    ("pauses for a swap", "swap", "no order had asked for that"),
    ("shares nothing", "prefix-sharing", "the scheduler counts it once"),
    ("frees shared blocks", "prefix-sharing", "only when its last holder has ended"),
    ("keeps no cache", "prefix-cache", "Keep written blocks that have a hash"),
    ("cuts the last block", "kv-read", "Send whole blocks"),
    ("takes any secret", "kv-secret", "Read with a wrong secret got OK, and must get NOT_FOUND"),
    ("takes no secret", "kv-secret", "Read with no secret got OK"),
    ("serves other weights", "kv-refusals", "must get FAILED_PRECONDITION"),
    ("confirms any version", "kv-confirm", "a version that Locate never gave"),
    ("pulls backwards", "pull", "to its place in the sequence"),
    ("presents no secret", "pull", "must carry the order's source_attempt and source_secret"),
    ("pulls on the model's thread", "slow-pull", "must hold up no step"),
    ("lands after release", "slow-pull", "after RELEASED"),
    ("hides a failed pull", "failed-pull", "in place of PULL_FAILED"),
    ("pulls everything", "pull-what-is-lacking", "it had the first 16 in its cache"),
    ("caches a failed prefetch", "prefetch", "only once the source has sent it"),
    ("new instance", "reattach", "another `name` or `instance`"),
    ("gives up", "reattach", "ended with INVALID_ARGUMENT, it exited with status 0"),
    ("keeps sequences", "new-epoch", "which is of an earlier stream"),
    ("lists no cache", "cache-kept", "list it in `cached_blocks`"),
    ("leaves at once", "leaving", "must obey orders until Drained"),
    ("ignores Drained", "drain", "in vain for the worker to close its stream"),
    ("comes back", "drain", "It attached again after Drained"),
    ("drains with an error", "drain", "It exited with status 3"),
]
SERVER_FLAWS = [
    ("claims chunks", "hello", "abilities.chunk must be unset with self_paced"),
    ("ignores stop tokens", "stop-tokens", "after the stop token"),
    ("runs on when released", "release", "after RELEASED"),
    ("keeps sequences", "new-epoch", "which is of an earlier stream"),
    ("sends runs", "whole-request", "It reported `runs`, and is self-paced"),
    ("repeats the status", "passthrough", "Only the first has those"),
    ("trims the reply", "passthrough", "Relay every byte as it is"),
    ("hides errors", "passthrough-error", "Relay the server's own status"),
    ("speaks at a hand-off", "hand-off", "Compute only its KV"),
    ("never says PULLED", "ticket", "before PULLED"),
    ("runs on when evicted", "own-requests", "grew after STOPPED"),
    ("ignores the seed", "cache-news", "seeded with `hash_seed`"),
]
CONSTRAINT_FLAWS = [
    ("renders with no passthrough", "hello", "abilities.renders needs passthrough"),
    ("ignores grammars", "grammar", "Allow only tokens that fit"),
    ("starts the grammar again", "grammar-resume", "after `prompt_tokens` first"),
    ("takes the blame", "invalid-grammar", "FAILED with `invalid`"),
    ("no biases", "logit-bias", "Add each bias"),
    ("no min_p", "min-p", "is not the likeliest"),
]
TIER_FLAWS = [
    ("shares with no transfer", "hello", "share_blocks needs transfer and prefix_cache"),
    ("a budget with no ability", "hello", "host_cache_blocks needs abilities.host_cache"),
    ("lists too much", "hello", "host_cached_blocks must not outnumber the 16"),
    ("caches no answer", "answer-cache", "After FINISHED it had 2 of the 4 blocks"),
    ("caches no released answer", "answer-cache", "After RELEASED it had 2 of the 4 blocks"),
    ("seeds every block alike", "answer-cache", "it had 3 of the 4 blocks"),
    ("caches the last token", "answer-cache", "which has no KV"),
    ("caches other blocks", "answer-cache", "from a cached answer, and otherwise"),
    ("ignores demotions", "demote", "Evict them before any other"),
    ("demotes the first first", "demote", "Evict from the last"),
    ("skips a gap", "host-save", "Stop at the first block that cannot be had"),
    ("copies again", "host-save", "do not copy them again"),
    ("calls a miss an error", "host-save", "Leave it empty"),
    ("counts tokens", "host-save", "Count blocks, not tokens"),
    ("reports copies twice", "copy-reports", "Each gets one BlocksCopied"),
    ("drops empty copies", "copy-reports", "even if it copied nothing"),
    ("numbers its own copies", "copy-reports", "which this stream never ordered"),
    ("loads backwards", "host-load", "from copied blocks, and otherwise"),
    ("loads unheld blocks", "host-load", "`blocks` 2 and `copied_blocks` 2, in place of 0"),
    ("holds saved blocks", "host-load", "`blocks` 2 and `copied_blocks` 0, in place of 0"),
    ("ignores drops", "host-drop", "`copied_blocks` 0, in place of 2 and 1"),
    ("drops everything", "host-drop", "`copied_blocks` 2, in place of 2 and 1"),
    ("serves across a gap", "share-read", "End with OK at the first block that is gone"),
    ("serves past the share", "share-read", "only the blocks that the order names"),
    ("waits for no share", "early-reader", "Wait a second for an unknown id"),
    ("takes any share's secret", "share-secret", "Read with another share's secret got OK"),
    ("serves by hash", "share-secret", "Read by a cached block's hash got OK"),
    ("says what is cached", "share-secret", "a caller learns what is cached"),
    ("holds shared blocks", "share-evicted", "Evict shared blocks like any others"),
    ("confirms by hash", "share-evicted", "stayed in place throughout"),
    ("confirms no count", "share-evicted", "Locate named 2, and Confirm 0"),
    ("shares only the device", "share-from-host", "in both tiers"),
    ("reads as an attempt", "copy-from-worker", "and set `cached`"),
    ("copies on the model's thread", "copy-from-worker", "must hold up no step"),
    ("claims the whole copy", "stale-source", "Count the blocks that arrived"),
    ("caches what never came", "stale-source", "only once its bytes have arrived"),
    ("hides a dead source", "dead-source", "no `error` for a source that was down"),
    ("quotes a hash", "dead-source", "quotes a block's hash"),
    ("writes to freed blocks", "copy-released", "in blocks that a copy was meant for"),
    ("spills nowhere", "copy-to-host", "a copy from another worker to the host"),
    ("drops only what has arrived", "drop-during-copy", "dropped meanwhile"),
    ("sends news", "no-cache-news", "CacheNews, which needs `abilities.self_paced`"),
    ("empties the host", "host-cache-kept", "list it in `host_cached_blocks`"),
    ("counts in seconds", "share-lifetime", "Read after a share's lifetime got OK"),
    ("keeps shares", "share-lifetime", "Read of an earlier stream's share got OK"),
]
TIER_RULES = {rule for _, rule, _ in TIER_FLAWS} - {"hello"}
# These fail by doing nothing, so their checks last until the patience is gone.
OMISSIONS = {
    "no heartbeats",
    "understeps",
    "holds when idle",
    "releases silently",
    "waits for longer grants",
    "drops early grants",
    "drops empty batches",
    "pulls on the model's thread",
    "ignores Drained",
    "ignores the seed",
    "drops empty copies",
    "copies on the model's thread",
}
# These wait for the patience to run out, or for a share that never comes.
SLOW = {"ignores the seed", "drops empty copies", "copies on the model's thread"} | {
    flaw for flaw, rule, _ in TIER_FLAWS if rule in ("share-secret", "share-lifetime")
}


async def verdict_on(worker, *rules, **settings):
    patience_s = 2 if worker.flaw in OMISSIONS else 60
    return await check(ConformanceSettings(rule=rules, patience_s=patience_s, **settings), worker)


def names(verdict, outcome):
    return {result.rule for result in verdict.having(outcome)}


def cases(worker, rows, prefix=""):
    return [
        pytest.param(worker, *row, id=prefix + row[0], marks=[pytest.mark.slow] * (row[0] in SLOW))
        for row in rows
    ]


@pytest.mark.parametrize(
    ("worker", "flaw", "rule", "words"),
    cases(FlawedWorker, FLAWS)
    + cases(FlawedServer, SERVER_FLAWS, "self-paced, ")
    + cases(ConstrainedWorker, CONSTRAINT_FLAWS)
    + cases(TieredWorker, TIER_FLAWS),
)
async def test_a_flaw_fails_its_rule_with_the_cure(worker, flaw, rule, words):
    verdict = await verdict_on(worker(flaw), rule)
    (failed,) = verdict.having(Outcome.FAILED)
    assert (failed.rule, verdict.conforms) == (rule, False)
    assert words in failed.message


@pytest.mark.parametrize(
    ("flaw", "outcome"), [("silent in steps", Outcome.FAILED), ("slow steps", Outcome.PASSED)]
)
async def test_long_steps_need_heartbeats(flaw, outcome):
    verdict = await verdict_on(FlawedWorker(flaw), "batch-order", "heartbeats-in-steps")
    assert verdict.results[-1].outcome is outcome


def test_every_rule_can_fail():
    caught = {rule for _, rule, _ in FLAWS + SERVER_FLAWS + CONSTRAINT_FLAWS + TIER_FLAWS}
    assert caught | {"heartbeats-in-steps"} == {rule.name for rule in RULES}


async def test_every_rule_can_pass():
    stepped, self_paced = await verdict_on(FlawedWorker()), await verdict_on(FlawedServer())
    assert stepped.having(Outcome.FAILED) == self_paced.having(Outcome.FAILED) == []
    passed = names(stepped, Outcome.PASSED) | names(self_paced, Outcome.PASSED)
    constrained = await verdict_on(ConstrainedWorker(), *(row[1] for row in CONSTRAINT_FLAWS))
    passed |= names(constrained, Outcome.PASSED)
    assert TIER_RULES - names(stepped, Outcome.NOT_APPLICABLE) == {"no-cache-news"}
    tiered = await verdict_on(TieredWorker(), *TIER_RULES)
    assert tiered.having(Outcome.FAILED) == []
    passed |= names(tiered, Outcome.PASSED)
    assert passed | {"heartbeats-in-steps"} == {rule.name for rule in RULES}


async def test_a_worker_that_knows_neither_runs_nor_packed_tokens_conforms():
    rules = ("packed-tokens", "step-samples", "held-tokens", "run-order", "no-runs-unasked")
    verdict = await verdict_on(FlawedWorker("old"), *rules)
    assert verdict.conforms
    assert names(verdict, Outcome.NOT_APPLICABLE) == {"packed-tokens"}


async def test_a_transcript_shows_runs_as_numbers():
    verdict = await verdict_on(FlawedWorker("holds too much"), "whole-request")
    numbers = r"runs \{ attempts: \[\d+\] steps: 11 token_ids: \[[\d, ]+\] \}"
    assert re.search(numbers, verdict.results[-1].transcript[-1])


async def test_an_engine_with_only_its_own_requests_is_given_none():
    worker = FlawedServer(own_only=True)
    worker.place = lambda place: pytest.fail("it takes no Place")
    verdict = await verdict_on(worker)
    assert verdict.conforms
    passed = {"hello", "tokenizer", "heartbeats", "own-requests", "reattach", "drain"}
    assert names(verdict, Outcome.PASSED) == passed


async def test_a_small_worker_is_never_ordered_past_its_budgets():
    class Strict(FlawedWorker):
        def place(self, place):
            assert not self.sequences
            super().place(place)

        def batch(self, batch):
            assert sum(chunk.end - chunk.start for chunk in batch.chunks) <= 5
            super().batch(batch)

    rules = ("chunks", "skipped-chunk", "empty-batch", "side-by-side", "prefix-cache", "pull")
    verdict = await verdict_on(Strict(max_sequences=1, batch_tokens=5), *rules)
    assert verdict.conforms
    (skipped,) = verdict.having(Outcome.NOT_APPLICABLE)
    assert (skipped.rule, skipped.message) == (
        "side-by-side",
        "it needs budgets.max_sequences of 2",
    )


@pytest.mark.parametrize(
    ("budgets", "rule", "words"),
    [
        ({"kv_blocks": 8193}, "host-load", "at most 65,536 tokens"),
        ({"kv_blocks": 12}, "demote", "budgets.kv_blocks of 16"),
        ({"host_cache_blocks": 1}, "host-drop", "a host cache of 2 blocks"),
    ],
)
async def test_a_rule_about_the_cache_says_what_size_it_needs(budgets, rule, words):
    *_, result = (await verdict_on(TieredWorker(**budgets), rule)).results
    assert result.outcome is Outcome.NOT_APPLICABLE
    assert words in result.message


async def test_later_rules_start_afresh_after_a_failure():
    verdict = await verdict_on(FlawedWorker("runs on when paused"), "pause", "swap")
    *_, pause, swap = verdict.results
    assert (pause.outcome, swap.outcome) == (Outcome.FAILED, Outcome.PASSED)
    assert any(line.startswith("scheduler: ") and "pause: " in line for line in pause.transcript)


async def test_nothing_is_built_on_a_failed_foundation():
    verdict = await verdict_on(FlawedWorker("ends early"), "whole-request", "swap")
    (swap,) = verdict.having(Outcome.NOT_RUN)
    assert (swap.rule, swap.message) == ("swap", "it builds on whole-request")


async def test_no_exact_forgives_another_answer_and_nothing_else():
    assert (await verdict_on(FlawedWorker("restores too little"), "swap", exact=False)).conforms
    assert not (await verdict_on(FlawedWorker("pauses for a swap"), "swap", exact=False)).conforms


async def test_a_worker_that_just_stops_on_sigterm_is_started_again():
    verdict = await verdict_on(FlawedWorker("stops on SIGTERM"), "leaving", "drain")
    *_, leaving, drain = verdict.results
    assert (leaving.outcome, drain.outcome) == (Outcome.NOT_APPLICABLE, Outcome.PASSED)


def test_the_manual_states_every_rule():
    page = (Path(__file__).parents[3] / "docs/conformance.md").read_text()
    rows = re.findall(r"^\| `([a-z-]+)` \| [^|]* \| (.*) \|$", page, re.MULTILINE)
    assert rows == [(rule.name, rule.statement) for rule in RULES]
