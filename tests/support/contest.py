"""A gateway, a scheduler and two workers as processes, and a preemption that goes through all."""

import contextlib
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, Cluster, Part, as_flags, wait_until

SERVICES = {"baton-gateway", "baton-scheduler", "baton-prefill", "baton-decode"}

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Ids(NamedTuple):
    request: str
    trace: str


def get(url):
    """The body, or None if the server is not ready."""
    with contextlib.suppress(OSError), _DIRECT.open(url, timeout=60) as reply:
        return reply.read()
    return None


class Contest:
    def __init__(self, cluster, url):
        self.cluster, self.url = cluster, url

    def complete(self, prompt, max_tokens, **more) -> Ids:
        body = {"model": "toy", "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        data, headers = json.dumps(body | more).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/completions", data, headers)
        with _DIRECT.open(request, timeout=120) as reply:
            reply.read()
            return Ids(reply.headers["X-Request-Id"], reply.headers["X-Trace-Id"])

    def preempt(self, letters="ab") -> tuple[Ids, Ids]:
        """The victim and the winner, whose prompts do not both fit the decode worker."""
        with ThreadPoolExecutor(1) as pool:
            victim = pool.submit(self.complete, letters[0] * 600, 120, priority=10)
            wait_until(lambda: victim.done() or self._tokens() >= 20, "the victim to decode")
            winner = self.complete(letters[1] * 500, 40, priority=0)
            return victim.result(), winner

    def _tokens(self):
        return sum(request.output_tokens for request in self.cluster.requests().values())


@contextlib.contextmanager
def contest(folder, env=None, **flags):
    with Cluster(folder, env=env, lending=False, preemption_mode="swap", **flags) as cluster:
        cluster.add("prefill", toy_step_ms=20, batch_tokens=256)
        cluster.add("decode", toy_step_ms=20, kv_tokens=1024)
        port = reserve_port(HOST, 0)
        settings = as_flags(scheduler=cluster.address, http_port=port, exit_with_stdin=True)
        gateway = Part("gateway", ["gateway", *settings], folder, env)
        try:
            cluster.wait_ready()
            wait_until(lambda: get(f"http://{HOST}:{port}/readyz"), "the gateway")
            yield Contest(cluster, f"http://{HOST}:{port}")
        finally:
            gateway.kill()
