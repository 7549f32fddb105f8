import pytest

from baton.workload.rows import RequestRecord, Run, TraceRow
from baton.workload.summary import Failure, SessionSummary, meets_targets, summarize
from baton.workload.tables import percent

CHAT = TraceRow(0, 100, 11, ttft_slo_ms=300, tpot_slo_ms=20)


def record(first_s, finish_s, tokens=11, outcome="finished", index=0, **more):
    return RequestRecord(index, 1.0, outcome, "", first_s, finish_s, tokens, **more)


@pytest.mark.parametrize(
    ("seen", "met"),
    [
        (record(1.3, 1.5), True),
        (record(1.301, 1.4), False),
        (record(1.1, 1.301), False),
        (record(1.1, 1.1, tokens=1), True),
        (record(1.1, 1.2, outcome="failed"), False),
    ],
)
def test_a_request_must_finish_within_both_targets(seen, met):
    assert meets_targets(CHAT, seen) is met


def test_figures_are_by_class_and_attainment_is_the_worst():
    rows = [CHAT, CHAT._replace(priority=10), CHAT._replace(priority=10), TraceRow(0, 100, 11)]
    rows[3] = rows[3]._replace(priority=20)
    records = [
        record(1.1, 1.2, cached_tokens=64),
        record(1.2, 1.3),
        record(1.6, 1.9, preemptions=2),
        record(3.0, 5.0),
    ]
    summary = summarize(rows, Run(records, gaps_ms=[10, 10, 40]))
    assert [group.attainment for group in summary.classes] == [1, 0.5, None]
    assert summary.attainment == 0.5
    assert summary.classes[1].ttft_ms.p50 == pytest.approx(400)
    assert summary.classes[1].tpot_ms.max == pytest.approx(30)
    assert (summary.all_done_s, summary.output_tokens_per_s) == (4, 11)
    assert (summary.cached_tokens, summary.preemptions, summary.gap_ms.p50) == (64, 2, 10)
    assert summary.sustains(0.5) and not summary.sustains(0.51)


def test_tenants_are_classes_when_asked():
    rows = [CHAT._replace(tenant="b"), CHAT._replace(tenant="a")]
    run = Run([record(1.1, 1.2), record(2.0, 2.1)])
    assert [group.name for group in summarize(rows, run).classes] == ["priority 0"]
    assert [(c.name, c.met) for c in summarize(rows, run, by_tenant=True).classes] == [
        ("priority 0, a", 0),
        ("priority 0, b", 1),
    ]


@pytest.mark.parametrize(("outcome", "sustained"), [("too_large", True), ("overloaded", False)])
def test_only_a_request_that_can_never_fit_may_go_unfinished(outcome, sustained):
    records = [record(1.1, 1.2)] * 19 + [RequestRecord(19, 1.0, outcome, "why")]
    summary = summarize([CHAT] * 20, Run(records))
    assert (summary.attainment, summary.failures) == (0.95, [Failure(outcome, 1, 19, "why")])
    assert summary.sustains(0.9) is sustained


def test_a_near_miss_is_never_shown_as_a_hit():
    assert [percent(share) for share in (0.89999, 0.9, 0.99999)] == ["89.9%", "90.0%", "99.9%"]


def test_a_session_belongs_to_its_tenant_and_its_first_turn_is_no_miss_of_the_cache():
    def turn(at_s, tenant, session_id, cached_tokens, ttft_s=0.1):
        row = TraceRow(at_s, 100, 1, tenant=tenant, ttft_slo_ms=200, session_id=session_id)
        end_s = at_s + ttft_s
        return row, RequestRecord(0, at_s, "finished", "", end_s, end_s, 1, cached_tokens)

    rows, records = zip(
        turn(7, "a", "s", 60),
        turn(0, "a", "s", 0, ttft_s=3),
        turn(6, "b", "s", 0, ttft_s=3),
        turn(12, "b", "s", 90),
        turn(8, "b", "", 0),
        strict=True,
    )
    summary = summarize(rows, Run(list(records), warm_up_s=5))
    assert summary.sessions == SessionSummary(2, 3, always_met=1, later_turns_hit_rate=0.75)
