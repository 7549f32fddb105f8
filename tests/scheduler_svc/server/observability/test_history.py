"""The history is bounded, and so is the log."""

import logging
import re
from pathlib import Path

from grpc import StatusCode

from scheduler_svc.server.errors import CANCELLED, TIMED_OUT, Status
from scheduler_svc.server.observability import limits
from scheduler_svc.server.observability.history import History
from scheduler_svc.server.observability.request_log import RequestLogger
from tests.support.observability import snapshot


def kept(*snapshots):
    history = History()
    for each in snapshots:
        history.add(each)
    return "".join(each.request_id for each in history.snapshots())


def test_missed_targets_outlast_the_rest(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SNAPSHOTS", 2)
    late = snapshot(request_id="L", ttft_ms=9, ttft_slo_ms=5)
    slow = snapshot(request_id="S", ttft_ms=1, tpot_ms=9, tpot_slo_ms=5)
    never = snapshot(request_id="N", ttft_slo_ms=5, status=TIMED_OUT)
    met = [snapshot(request_id=name, ttft_ms=1, ttft_slo_ms=5) for name in "abcd"]
    assert kept(late, slow, *met) == "LScd"
    assert kept(late, slow, never, *met) == "SNcd"


def test_long_stories_take_the_room_of_many(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SNAPSHOT_RECORDS", 100)
    assert kept(*(snapshot(request_id=name, history=[None] * 40) for name in "abcd")) == "cd"


def test_callers_with_no_key_leave_no_story():
    assert kept(snapshot(status=Status(StatusCode.UNAUTHENTICATED, "a key is needed"))) == ""


def test_failures_are_logged_with_their_ids_and_a_flood_is_counted(caplog):
    caplog.set_level(logging.INFO)
    logger, most = RequestLogger(), limits.MAX_FAILURE_LINES_PER_S
    for each in [
        snapshot(),
        snapshot(status=CANCELLED),
        *[snapshot(status=TIMED_OUT)] * (most + 7),
    ]:
        logger.write(each)
    logger.tick()
    logger.write(snapshot(status=Status(StatusCode.INVALID_ARGUMENT, "secret", quotes_prompt=True)))
    assert caplog.messages == [
        *["request failed: the request's deadline passed"] * most,
        "7 more requests failed in the last second",
        "request failed: the prompt was refused",
    ]
    assert (caplog.records[0].request_id, caplog.records[0].trace_id) == ("r", f"{1:032x}")


def test_every_end_is_logged_at_debug_level(caplog):
    caplog.set_level(logging.DEBUG)
    RequestLogger().write(snapshot(output_tokens=3))
    assert [(r.message, r.status, r.output_tokens) for r in caplog.records] == [
        ("request ended", "length", 3)
    ]


def test_the_docs_list_every_limit():
    page = (Path(__file__).parents[4] / "docs/operating.md").read_text()
    rows = re.findall(r"\| ([\d,]+) \| `(MAX_\w+)` \|", page)
    constants = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert {name: int(value.replace(",", "")) for value, name in rows} == constants
