import dataclasses

import pytest

from baton.profile import Overheads
from baton.workload.live.overheads import Wait, fit_overheads


def test_messages_are_taken_out_and_a_hiccup_does_not_count():
    short = [Wait(10, 7.1, 10.0), Wait(10, 7.1, 10.0), Wait(10, 90.0, 90.0)]
    long = [Wait(1010, 17.1, 50.0)] * 3
    overheads = fit_overheads(short + long, message_ms=0.5)
    assert dataclasses.astuple(overheads) == pytest.approx((5.0, 0.01, 7.0))


def test_noise_makes_no_overhead_negative():
    waits = [Wait(10, 3.0, 1.0), Wait(1000, 1.0, None)]
    assert fit_overheads(waits, message_ms=0.25) == Overheads(request_ms=1.0)
    assert fit_overheads(waits, message_ms=1) == Overheads()


def test_what_was_not_seen_is_left_at_zero():
    assert fit_overheads([], message_ms=0) == Overheads()
    assert fit_overheads([Wait(1, 4.0, None)], message_ms=0) == Overheads(request_ms=4.0)
