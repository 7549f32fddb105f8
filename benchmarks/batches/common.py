"""Input files, and a caller of the Batches API that waits out outages."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import openai
from openai.types import Batch

T = TypeVar("T")

ENDPOINT = "/v1/completions"
ENDS = ("completed", "failed", "expired", "cancelled")
TENANT = "acme"
OUTAGE_S = 120


def connect(url: str) -> openai.OpenAI:
    headers = {"X-Baton-Tenant": TENANT}
    return openai.OpenAI(base_url=f"{url}/v1", api_key="-", default_headers=headers, max_retries=0)


def write_input(path: Path, bodies: Iterable[dict[str, Any]]) -> Path:
    """A line's custom_id is its index."""
    with path.open("w") as file:
        for index, body in enumerate(bodies):
            line = {"custom_id": str(index), "method": "POST", "url": ENDPOINT}
            file.write(json.dumps(line | {"body": {"model": "toy"} | body}) + "\n")
    return path


def fixed_length(index: int, prompt_tokens: int, output_tokens: int) -> dict[str, Any]:
    """No two share a prefix."""
    prompt = (f"{index} " * prompt_tokens)[:prompt_tokens]
    return {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True}


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]


class Batches:
    def __init__(self, *urls: str) -> None:
        self._sdks = [connect(url) for url in urls]

    def start(self, path: Path) -> Batch:
        sdk = self._sdks[0]
        with path.open("rb") as file:
            file_id = sdk.files.create(file=file, purpose="batch").id
        return sdk.batches.create(input_file_id=file_id, endpoint=ENDPOINT, completion_window="24h")

    def retrieve(self, batch: Batch) -> Batch:
        return self._ask(lambda sdk: sdk.batches.retrieve(batch.id))

    def cancel(self, batch: Batch) -> Batch:
        return self.wait(self._ask(lambda sdk: sdk.batches.cancel(batch.id)))

    def wait(self, batch: Batch, completed: float = float("inf"), stall_s: float = 300) -> Batch:
        """Until it ends, or has that many results."""
        changed_s = time.monotonic()
        while batch.status not in ENDS and batch.request_counts.completed < completed:
            time.sleep(0.2)
            before, batch = batch, self.retrieve(batch)
            if batch != before:
                changed_s = time.monotonic()
            elif time.monotonic() - changed_s > stall_s:
                raise TimeoutError(f"the batch has not moved for {stall_s} s: {batch}")
        return batch

    def lines(self, file_id: str | None) -> Iterator[dict[str, Any]]:
        if file_id:
            with self._sdks[0].files.with_streaming_response.content(file_id) as response:
                # Not `iter_lines`, which also breaks at characters that a JSON string may hold.
                rest = b""
                for chunk in response.iter_bytes():
                    *whole, rest = (rest + chunk).split(b"\n")
                    yield from map(json.loads, whole)
                assert not rest

    def close(self) -> None:
        for sdk in self._sdks:
            sdk.close()

    def _ask(self, call: Callable[[openai.OpenAI], T]) -> T:
        deadline_s = time.monotonic() + OUTAGE_S
        while True:
            for sdk in self._sdks:
                try:
                    return call(sdk)
                except (openai.APIConnectionError, openai.InternalServerError):
                    if time.monotonic() > deadline_s:
                        raise
            time.sleep(0.1)
