"""Puts the page together. Whatever came from a user passes through `escape`."""

from collections.abc import Iterator, Mapping
from html import escape
from importlib.resources import files

from baton.workload import tables
from baton.workload.report.charts import latency_charts, rate_charts
from baton.workload.report.svg import COLOURS
from baton.workload.report.timeline import timelines
from baton.workload.results import Result

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_report(result: Result) -> str:
    kind = "simulated" if result.simulated else "measured live"
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>Baton report ({kind})</title><style>{style}</style></head><body><main>",
            f"<h1>Baton report <small>{kind}</small></h1>",
            _pairs(result.setup, "setup"),
            *(f'<p class="finding">{escape(line)}</p>' for line in tables.findings(result)),
            *(f'<p class="problem">{escape(line)}</p>' for line in tables.problems(result)),
            _pairs(tables.totals(result.summary), "totals"),
            *_sections(result),
            "</main></body></html>\n",
        ]
    )


def _sections(result: Result) -> Iterator[str]:
    yield _section(
        "Classes",
        "A request meets its targets if it finishes with both its TTFT and its TPOT within them.",
        _table(tables.class_table(result.summary)),
    )
    if result.summary.tiers:
        caption = "Where prompt tokens were found, and the KV that was copied. Sizes are of all "
        caption += "workers together, and a device's includes running requests."
        if not result.simulated:
            caption += " Any other traffic on the cluster is counted too."
        yield _section("The cache", caption, _table(tables.tier_table(result.summary)))
    if len(result.policies) > 1:
        caption = "The same requests under each policy. The other tables are of the first."
        yield _section("Policies", caption, _table(tables.policy_table(result)))
    if any(each.curve for each in result.policies):
        yield _rate_section(result)
    caption = "The share of requests at or below each latency. Dashed lines are the targets."
    if len(result.summary.classes) > len(COLOURS):
        caption += f" These are the {len(COLOURS)} largest classes."
    yield _section("Latency by class", caption, latency_charts(result))
    if not result.run.steps:
        yield _section("Worker timelines", "No sample of the workers could be taken.", "")
        return
    caption = "Sequences use the left scale and KV the right. Point at a preemption for details."
    if not result.simulated:
        caption += " The cluster was sampled, so brief events may be missing."
    yield _section("Worker timelines", caption, timelines(result))


def _rate_section(result: Result) -> str:
    load, same = ("agents", "") if result.agents else ("rate", " of the same requests")
    caption = f"Each dot is a simulated run{same}. The upright line is this run."
    if result.summary.attainment is None:
        caption += " There are no targets to attain: give --ttft-slo-ms or --tpot-slo-ms."
    else:
        caption += " A rate that the cluster cannot keep up counts as 0% met."
    return _section(f"Attainment against {load}", caption, rate_charts(result))


def _section(title: str, caption: str, body: str) -> str:
    return f"<section><h2>{escape(title)}</h2><p>{escape(caption)}</p>{body}</section>"


def _pairs(pairs: Mapping[str, str], kind: str) -> str:
    items = (f"<div><dt>{escape(k)}</dt><dd>{escape(v)}</dd></div>" for k, v in pairs.items())
    return f'<dl class="{kind}">{"".join(items)}</dl>'


def _table(table: tables.Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in table.rows)
    return f'<div class="wide"><table>{row(table.headers, "th")}{body}</table></div>'
