"""Measures what a file of 200 MB does to a gateway's memory, and to its other streams.

One answer streams from a toy worker whose steps take 10 ms, while a file is uploaded, downloaded,
deleted or refused. The figures are that answer's longest gap between events, and how far the
gateway has grown since before its first use of the database. It exits with 1 if that is 100 MB.
"""

import argparse
import contextlib
import hashlib
import http.client
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import openai
import psutil

from benchmarks.big_bodies import Bystander
from tests.support.cluster import Cluster, Part, wait_until
from tests.support.databases import PostgresServer

SIZE_BYTES = 200_000_000
MAX_GROWTH_MB = 100
MIB = 2**20


def sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def steps(url: str, folder: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    files = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).files
    sent, received, ids = folder / "sent", folder / "received", []
    with sent.open("wb") as file:
        file.writelines(random.Random(i).randbytes(SIZE_BYTES // 200) for i in range(200))

    def upload() -> None:
        with sent.open("rb") as file:
            ids.append(files.create(file=file, purpose="batch").id)

    def download() -> None:
        with files.with_streaming_response.content(ids[0]) as response:
            response.stream_to_file(received)

    def delete() -> None:
        files.delete(ids[0])
        time.sleep(3)  # its content is deleted in the background

    def upload_too_much() -> None:
        with sent.open("r+b") as file:
            file.truncate(201 * MIB)
        try:
            upload()
        except openai.APIStatusError as error:
            assert error.code == "file_too_large", error
        assert len(ids) == 1

    yield "nothing", lambda: time.sleep(3)
    yield "upload", upload
    yield "download", download
    assert sha256(sent) == sha256(received)
    yield "delete", delete
    yield "refuse 201 MiB", upload_too_much
    yield "refuse it, with no length", lambda: upload_chunked(url, 201)


def upload_chunked(url: str, size_mib: int) -> None:
    head = b'--B\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    body = itertools.chain([head], itertools.repeat(bytes(MIB), size_mib))
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        headers = {"Content-Type": "multipart/form-data; boundary=B"}
        connection.request("POST", "/v1/files", body, headers)
        assert connection.getresponse().status == 413


def measure(gateway: Part, folder: Path) -> float:
    """Returns the greatest growth, in MB."""
    process = psutil.Process(gateway.process.pid)
    before_mb, growths_mb = process.memory_info().rss / 1e6, []
    print(f"{'':26}seconds  longest gap, ms  growth, MB")
    for name, step in steps(gateway.url, folder):
        bystander = Bystander(gateway.url, process)
        bystander.start()
        wait_until(bystander.times_s.copy)
        start_s = time.monotonic()
        try:
            step()
            assert bystander.is_alive(), "the other answer ended too soon"
        finally:
            took_s = time.monotonic() - start_s
            bystander.stop_after = len(bystander.times_s) + 10
            bystander.join()
        gap_ms = max(b - a for a, b in itertools.pairwise(bystander.times_s)) * 1000
        growths_mb.append(bystander.peak_mb - before_mb)
        print(f"{name:26}{took_s:7.1f}{gap_ms:17.0f}{growths_mb[-1]:12.0f}")
    return max(growths_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="in place of SQLite")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = f"sqlite:///{folder}/baton.db"
        if arguments.postgres:
            url = stack.enter_context(PostgresServer()).url
        cluster = stack.enter_context(Cluster(folder))
        cluster.add("decode", mixed=True, toy_step_ms=10)
        gateway = cluster.add_gateway(database=url)
        cluster.wait_ready()
        growth_mb = measure(gateway, folder)
    sys.exit(growth_mb >= MAX_GROWTH_MB)


if __name__ == "__main__":
    main()
