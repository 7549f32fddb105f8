"""The examples in docs/agents.md, aimed at a test's own Baton."""

import re
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import baton

ROOT = Path(__file__).resolve().parents[2]


def example(heading, language, url):
    """The first block of that language in a section."""
    section = (ROOT / "docs/agents.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    code = re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]
    assert "http://127.0.0.1:8000" in code
    return code.replace("http://127.0.0.1:8000", url).replace("Qwen/Qwen3-8B", "toy")


def served(cluster, tenant, priority):
    """How many requests the scheduler has answered for that tenant at that priority."""
    with urllib.request.urlopen(f"{cluster.http_url}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    wanted = {"model": "toy", "tenant": tenant, "priority": str(priority), "status": "ok"}
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if (s.name, s.labels) == ("baton_requests_total", wanted))


def turns_of(cluster, session_id):
    found = baton("explain", f"--session={session_id}", "--json", f"--scheduler={cluster.address}")
    return len(found.json()["stories"])
