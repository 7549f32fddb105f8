"""Sets each figure beside its baseline from the same run, and says whether it met its target."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from benchmarks.gpu.floor import STEPS

Figures = dict[str, Any]
Run = dict[str, Figures]  # by job

UNLENT = "unlent_"  # before the name of a figure that a pair gave with lending off
_MISSING = "not measured"
_NOISE = 1.05  # between two H100s


class Target(NamedTuple):
    """For a figure over its baseline, or if it has none, for the figure itself."""

    word: str
    bound: float

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.word == "at most" else value >= self.bound


class Baseline(NamedTuple):
    title: str
    job: str
    figure: str


class Row(NamedTuple):
    title: str
    figure: str
    baseline: Baseline | None = None
    target: Target | None = None


def at_most(bound: float) -> Target:
    return Target("at most", bound)


def at_least(bound: float) -> Target:
    return Target("at least", bound)


def _serving_rows(job: str, prefix: str) -> Iterator[Row]:
    def row(title: str, figure: str, target: Target | None = None) -> Row:
        return Row(title, prefix + figure, target=target)

    def own(title: str, figure: str) -> Baseline:
        return Baseline(title, job, prefix + figure)

    yield row("urgent TTFT with every slot taken, worst, ms", "urgent_worst_ms", at_most(300))
    yield Row("the same, median", prefix + "urgent_ms", own("on an idle GPU", "idle_ms"))
    yield row("waiting requests that the urgent ones overtook", "overtaken", at_least(1))
    yield row("preempted answers that went on", "resumed", at_least(1))
    rate = row("output tokens a second", "tokens_per_s", at_least(2900))
    yield rate
    transformers = Baseline("transformers", "generate", "tokens_per_s")
    yield Row("the same", rate.figure, transformers, at_least(4))
    yield row("GPU busy in steady decode, %", "busy_percent", at_least(97))
    gap = row("p99 gap while long prompts arrive, ms", "loaded_gap_ms", at_most(2))
    yield gap._replace(baseline=own("decodes alone", "alone_gap_ms"))


def _rival_rows(prefix: str, rival: str, rivals_prefix: str) -> Iterator[Row]:
    """The targets say whether this layout is as good as its rival."""
    for title, figure, target in (
        ("output tokens a second", "tokens_per_s", at_least(1)),
        ("p99 gap while long prompts arrive, ms", "loaded_gap_ms", at_most(1)),
        ("a long prompt's TTFT, ms", "long_ttft_ms", at_most(1)),
        ("wait for the second token, ms", "second_token_ms", at_most(1)),
    ):
        yield Row(title, prefix + figure, Baseline(rival, rival, rivals_prefix + figure), target)


def _step_rows() -> Iterator[Row]:
    for step, expected in STEPS.items():
        floor = Baseline("the floor", "plain", f"floor {step}")
        yield Row(f"{step}, ms", str(step), floor, at_most(expected.baton))
        yield Row("the same", str(step), Baseline("plain", "plain", str(step)), at_most(1))


def _plain_rows() -> Iterator[Row]:
    yield Row("copy, GB a second", "copy_gb_s")
    yield Row("matmul, TFLOP a second", "matmul_tflop_s")
    for step, expected in STEPS.items():
        floor = Baseline("the floor", "plain", f"floor {step}")
        yield Row(f"{step}, ms", str(step), floor, at_most(round(expected.plain * _NOISE, 2)))


def _host_rows() -> Iterator[Row]:
    link = Baseline("one pinned copy", "host", "link_gb_s")
    yield Row("loads, GB a second", "load_gb_s", link, at_least(0.8))
    yield Row("the same beside decodes", "beside_gb_s", link, at_least(0.8))
    alone = Baseline("decodes alone", "host", "alone_ms")
    yield Row("a decode step beside loads, ms", "beside_ms", alone, at_most(1.1))


def _tables() -> Iterator[tuple[str, str, list[Row]]]:
    """Each has a job and a title."""
    faulty = Row("that do not, which doctor.json names", "faulty", target=at_most(0))
    yield "doctor", "The doctor", [Row("fast paths that agree with plain torch", "ok"), faulty]
    yield "mixed", "One mixed worker", [*_serving_rows("mixed", "")]
    rates = [Row(f"output tokens a second, cuDNN {on}", f"cudnn_{on}") for on in ("off", "on")]
    yield "generate", "transformers' generate, of which the faster counts", rates
    counts = [Row("passed", "passed", target=at_least(1)), Row("skipped", "skipped")]
    yield "tests", "The GPU tests", [*counts, Row("failed", "failed", target=at_most(0))]
    theirs = Baseline("transformers", "logits", "transformers_error")
    error = Row("worst relative error against float32", "error", theirs, at_most(2))
    yield "logits", "Logits in bfloat16", [error]
    yield "steps", "Baton's steps", [*_step_rows()]
    yield "plain", "The plain baseline, against its known strength", [*_plain_rows()]
    yield "host", "Loads from the host cache", [*_host_rows()]
    for prefix, lending in (("", ""), (UNLENT, ", with --no-lending")):
        rows = [*_serving_rows("split", prefix), *_rival_rows(prefix, "mixed", "")]
        yield "split", f"The split{lending}", rows
        for job, variant in (
            ("split-sm-target", "the fast path cublas-sm-target"),
            ("split-connections", "CUDA_DEVICE_MAX_CONNECTIONS=32"),
        ):
            yield job, f"The split and {variant}{lending}", [*_rival_rows(prefix, "split", prefix)]
    theirs = Baseline("transformers", "cpu", "transformers_tokens_per_s")
    rate = Row("output tokens a second", "tokens_per_s", theirs, at_least(1.5))
    yield "cpu", "Two CPU cores, SmolLM2-135M's shape", [rate]


def render(runs: Mapping[float, Run]) -> str:
    """The newest run first."""
    return "\n".join(line for at in sorted(runs, reverse=True) for line in _run_lines(at, runs[at]))


def _run_lines(began_s: float, run: Run) -> Iterator[str]:
    yield time.strftime("# The run of %Y-%m-%d %H:%M:%S UTC\n", time.gmtime(began_s))
    if any(figures.get("model") == "tiny" for figures in run.values()):
        yield "The model and the requests are tiny, so these figures only show that it runs.\n"
    yield "| job | outcome | seconds | on | fast paths in use |\n" + "|---" * 5 + "|"
    for job, figures in run.items():
        hardware = figures.get("hardware", figures.get("device", ""))
        cells = [job, figures.get("status", ""), f"{figures.get('took_s', 0):.0f}", hardware]
        yield f"| {' | '.join(cells)} | {figures.get('fast_paths', '')} |"
    for job, title, rows in _tables():
        if job in run:
            yield f"\n## {title}\n"
            yield "| measure | figure | baseline | ratio | target | |\n" + "|---" * 6 + "|"
            yield from (f"| {' | '.join(_cells(row, run[job], run))} |" for row in rows)
    yield ""


def _cells(row: Row, figures: Figures, run: Run) -> list[str]:
    judged = value = figures.get(row.figure)
    baseline = ratio = target = verdict = ""
    if row.baseline:
        other = run.get(row.baseline.job, {}).get(row.baseline.figure)
        judged = value / other if value is not None and other else None
        baseline = f"{row.baseline.title}: {_number(other)}"
        ratio = "" if judged is None else f"{judged:.2f}"
    if row.target:
        target = f"{row.target.word} {row.target.bound:,g}" + (" times" if row.baseline else "")
        if judged is not None:
            verdict = "met" if row.target.is_met(judged) else "**missed**"
    return [row.title, _number(value), baseline, ratio, target, verdict]


def _number(value: float | None) -> str:
    if value is None:
        return _MISSING
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
