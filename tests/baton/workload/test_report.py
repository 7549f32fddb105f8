import re
from collections import Counter
from html.parser import HTMLParser

from baton.workload.report import render_report
from baton.workload.results import Point, PolicyResult, Result
from baton.workload.rows import PreemptionMark, RequestRecord, Run, StepMark, TraceRow
from baton.workload.summary import summarize


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def report(rows, run, name="deadline"):
    summary = summarize(rows, run, by_tenant=True)
    policy = PolicyResult(name, summary, 1, 1, [Point(1, summary), Point(2, summary)], finding=name)
    return render_report(Result(True, {"Workload": name}, rows, run, summary, True, 0.9, [policy]))


def finished(index):
    return RequestRecord(index, index, "finished", "", index + 0.1, index + 1, 10)


def test_users_text_stays_text_and_nothing_is_fetched():
    name = '<script src="x">&amp;</script>" onload="x'
    rows = [TraceRow(0, 5, 10, tenant=name, ttft_slo_ms=200)] * 2
    run = Run(
        [finished(0), RequestRecord(1, 0, "failed", name)],
        steps={name: [StepMark(0, 1, 1, 5, 0.5)]},
        preemptions=[PreemptionMark(0.5, name, "swap", name, name)],
    )
    page = Page(report(rows, run, name))
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href", "onload"}
    assert f"priority 0, {name}" in page.texts
    assert f"0.50 s: 1 preemption (1 by swap). {name} yielded to {name}" in page.texts
    assert "simulated" in page.texts
    assert page.tags["svg"] == 5


def test_a_big_run_makes_a_small_page():
    rows = [TraceRow(n, 5, 10, tenant=f"t{n % 300}", ttft_slo_ms=200) for n in range(3000)]
    steps = [StepMark(n, n + 1, n % 7, n % 100, n % 10 / 10) for n in range(3000)]
    run = Run(
        [finished(n) for n in range(3000)],
        steps={f"w{n}": steps for n in range(64)},
        preemptions=[PreemptionMark(n / 10, "w0", "pause", "a", "b") for n in range(30_000)],
    )
    html = report(rows, run)
    assert len(html) < 400_000
    assert "30,000 preemptions (30,000 by pause)" in html
    assert "16 of the 64 workers" in html


def test_a_run_in_which_nothing_finished_still_has_a_page():
    run = Run([RequestRecord(0, 0, "too_large", "no room")], steps={"idle": []})
    html = report([TraceRow(0, 5, 10)], run)
    assert "1 request ended as too_large. The first has index 0: no room" in html
    assert not re.search(r"\b(nan|inf)\b", html)
