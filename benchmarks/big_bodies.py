"""Measures what a body of 30 MB does to a gateway's other streams, and to its memory.

One answer streams from a toy worker whose steps take 10 ms, while each body is sent. The figures
are that answer's longest gap between events, and the peak memory of the gateway with its children.
A passthrough is for a model that does not exist, so it goes as far as the scheduler.
"""

import argparse
import http.client
import itertools
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.compatibility import release
from tests.support.cluster import Cluster, wait_until

SIZE_BYTES = 30_000_000
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def bodies() -> Iterator[tuple[str, str, bytes]]:
    def many(item: bytes) -> bytes:
        return b"[%b]" % ((item + b",") * (SIZE_BYTES // (len(item) + 1)))[:-1]

    text, hi = b"word " * (SIZE_BYTES // 5), b'{"role":"user","content":"hi"}'
    yield "none", TEXT, b'{"prompt":"a","max_tokens":100,"ignore_eos":true}'
    yield "4 million token ids", TEXT, b'{"prompt":%b}' % many(b"    100")
    yield "7 million token ids", TEXT, b'{"prompt":%b}' % many(b"300")
    yield "metadata of lists", TEXT, b'{"prompt":"a","metadata":%b}' % many(b"[]")
    yield "deep metadata", TEXT, b'{"prompt":"a","metadata":%b}' % many(b"[" * 500 + b"]" * 500)
    yield "tiny messages", CHAT, b'{"messages":%b}' % many(hi)
    yield "60,000 messages", CHAT, b'{"messages":%b}' % many(hi.replace(b"hi", b"hi " * 160))
    yield "text", TEXT, b'{"prompt":"%b"}' % text
    yield "passthrough", TEXT, b'{"model":"other","prompt":"a","suffix":"%b"}' % text
    yield "passthrough of lists", TEXT, b'{"model":"other","prompt":"a","tools":%b}' % many(b"[]")


def post(url: str, path: str, body: bytes) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", path, body)
    return connection.getresponse()


class Bystander(threading.Thread):
    """Reads one long answer, and notes the time and the gateway's memory at each event."""

    def __init__(self, url: str, gateway: psutil.Process) -> None:
        super().__init__()
        body = {"prompt": "a", "max_tokens": None, "ignore_eos": True, "stream": True}
        self._response = post(url, TEXT, json.dumps(body).encode())
        self._gateway = gateway
        self.times_s: list[float] = []
        self.peak_mb = 0.0
        self.stop_after = float("inf")

    def run(self) -> None:
        with self._response:
            while len(self.times_s) < self.stop_after and (line := self._response.readline()):
                if line.startswith(b"data:"):
                    self.times_s.append(time.monotonic())
                    family = (self._gateway, *self._gateway.children())
                    memory_mb = sum(process.memory_info().rss for process in family) / 1e6
                    self.peak_mb = max(self.peak_mb, memory_mb)


def measure(tree: Path) -> None:
    env = release.importing(tree)
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, env=env) as cluster:
        cluster.add("decode", mixed=True, toy_step_ms=10)
        gateway = cluster.add_gateway()
        cluster.wait_ready()
        print("body                   status  seconds  longest gap, ms  peak MB")
        for name, path, body in bodies():
            bystander = Bystander(gateway.url, psutil.Process(gateway.process.pid))
            bystander.start()
            wait_until(bystander.times_s.copy)
            start_s = time.monotonic()
            with post(gateway.url, path, body) as response:
                status, took_s = response.status, time.monotonic() - start_s
            bystander.stop_after = len(bystander.times_s) + 10
            bystander.join()
            gap_ms = max(b - a for a, b in itertools.pairwise(bystander.times_s)) * 1000
            print(f"{name:23}{status:6}{took_s:9.1f}{gap_ms:17.0f}{bystander.peak_mb:9.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", action="store_true", help="measure the release instead")
    with tempfile.TemporaryDirectory() as folder:
        measure(release.extract(Path(folder)) if parser.parse_args().release else release.ROOT)


if __name__ == "__main__":
    main()
