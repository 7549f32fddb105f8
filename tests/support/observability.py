"""Stories to test the views with, and a reader of /metrics."""

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from baton.telemetry.tracing import TraceIds
from scheduler_svc.server.errors import LENGTH
from scheduler_svc.server.observability.snapshot import RequestSnapshot


def snapshot(**values) -> RequestSnapshot:
    usual = dict.fromkeys(RequestSnapshot._fields, 0) | {
        "request_id": "r",
        "tenant": "",
        "model": "m",
        "pending_reason": "",
        "last_wait": "",
        "session_id": "",
        "reused": None,
        "ids": TraceIds(1, 2, 0, True),
        "end_s": 1.0,
        "status": LENGTH,
        "history": (),
        "victims": (),
        "ttft_ms": None,
        "tpot_ms": None,
    }
    return RequestSnapshot(**usual | values)


class Scrape:
    def __init__(self, text):
        self.text = text
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def of(self, name, **labels) -> list:
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def sum(self, name, **labels) -> float:
        samples = self.of(name, **labels)
        assert samples, f"there is no {name} with {labels}"
        return sum(sample.value for sample in samples)

    def values(self, name, label) -> set[str]:
        return {sample.labels[label] for sample in self.of(name)}


async def scrape(rig, key=None) -> Scrape:
    url = f"http://127.0.0.1:{rig.http_port}/metrics"
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.ClientSession(raise_for_status=True, headers=headers) as session:
        return Scrape(await (await session.get(url)).text())
