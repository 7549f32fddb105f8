"""The arithmetic of rate limits, and the bounds on what is remembered for them."""

import random
from array import array

import pytest

from scheduler_svc.core.settings import TenantSettings
from scheduler_svc.server import limits
from scheduler_svc.server.errors import Refusal
from scheduler_svc.server.rates.accounts import Account
from scheduler_svc.server.rates.charge import Charge
from scheduler_svc.server.rates.receipts import Receipt, Receipts
from scheduler_svc.server.rates.turns import BatchTurns, Cost

LIMIT = 1000


def account_of(tokens_per_minute):
    account = Account("acme")
    account.set_limits(TenantSettings(tokens_per_minute=tokens_per_minute), 0)
    return account


def wait_s(account, tokens, is_batch, now_s):
    """Admits it if that is 0."""
    try:
        Charge(account, "b" * is_batch, 0, now_s, None).admit(tokens, 0, now_s)
    except Refusal as refused:
        return refused.status.retry_after_ms / 1000
    return 0


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_changes_nothing_for_other_requests_and_adds_nothing_to_the_rate(seed):
    rng, shared, alone = random.Random(seed), account_of(LIMIT), account_of(LIMIT)
    now_s, total = 0.0, 0
    for _ in range(2000):
        now_s += rng.expovariate(0.3)
        tokens, is_batch = rng.randint(1, 300), rng.random() < 0.7
        waits_s = wait_s(shared, tokens, is_batch, now_s)
        assert is_batch or waits_s == wait_s(alone, tokens, False, now_s)
        total += 0 if waits_s else tokens
        assert total <= LIMIT * (2 + now_s / 60)
    assert total > 0.95 * LIMIT * now_s / 60


@pytest.mark.parametrize("limit", [1, 7, 1000, 10**9 + 7])
def test_the_hint_is_just_long_enough(limit):
    rng, account, now_s = random.Random(limit), account_of(limit), 10.0**6
    for _ in range(200):
        tokens = rng.randint(1, limit)
        if hint_s := wait_s(account, tokens, False, now_s):
            assert wait_s(account, tokens, False, now_s + hint_s - 0.002)
            now_s += hint_s
            assert not wait_s(account, tokens, False, now_s)


@pytest.mark.parametrize(("used", "minutes"), [(900_000, 1), (3_000_000, 3)])
def test_a_lower_limit_does_not_turn_a_minutes_use_into_hours(used, minutes):
    account = account_of(10**6)
    account.add(Cost(1, used), False, 0)
    account.set_limits(TenantSettings(tokens_per_minute=LIMIT), 0)
    assert account.report(False, 0).tokens.reset_ms == minutes * 60_000


def test_a_limit_too_high_for_the_protocol_is_still_served():
    assert not wait_s(account_of(10**400), 5, False, 0)


def test_receipts_are_bounded_in_number_size_and_age(monkeypatch):
    def kept():
        return [name for name in "abcde" if receipts.find(("acme", name), 0, array("i"))]

    monkeypatch.setattr(limits, "MAX_RECEIPTS", 3)
    monkeypatch.setattr(limits, "MAX_RECEIPT_TOKENS", 100)
    receipts = Receipts()
    for now_s, name in enumerate("abcd"):
        receipts.keep(("acme", name), Receipt(0, array("i", [1] * 10), 10, 0), now_s)
    assert kept() == ["b", "c", "d"]
    receipts.keep(("acme", "e"), Receipt(0, array("i", [1] * 90), 90, 0), 4)
    assert kept() == ["d", "e"]
    receipts.expire(limits.KEEP_RECEIPT_S + 4)
    assert kept() == ["e"]


def test_refused_batches_keep_their_turns_in_bounded_number_and_only_while_they_come_back():
    turns = BatchTurns()
    for number in range(limits.MAX_WAITING_BATCHES + 10):
        turns.wait(str(number), Cost(1, 10), LIMIT, retry_at_s=number)
    turns.wait("0", Cost(1, 15), LIMIT, retry_at_s=0)
    assert turns.ahead_of("2", 0) == Cost(2, 25)
    assert turns.ahead_of("new", 0).requests == limits.MAX_WAITING_BATCHES
    assert turns.ahead_of("2", limits.KEEP_TURN_S + 0.5) == Cost(1, 10)


def test_a_batch_that_waits_for_its_own_lines_holds_up_no_other():
    account = account_of(LIMIT)
    stalled = [Charge(account, "stalled", 0, 0, None) for _ in range(3)]
    for line in stalled:
        line.admit(10, 250, 0)
    with pytest.raises(Refusal):
        Charge(account, "stalled", 0, 60, None).admit(200, 250, 60)
    assert not wait_s(account, 200, True, 60)
    for line in stalled:
        line.reserve(0)
    assert not account.turns._reserved


def test_batches_that_were_refused_and_cancelled_hold_up_the_next_only_briefly():
    account, now_s = account_of(LIMIT), 0
    account.add(Cost(1, LIMIT), False, now_s)
    for number in range(20):
        with pytest.raises(Refusal):
            Charge(account, str(number), 0, now_s, None).admit(500, 0, now_s)
    while hint_s := wait_s(account, 10, True, now_s):
        now_s += hint_s
    assert now_s == 2 * limits.MAX_BATCH_RETRY_S
