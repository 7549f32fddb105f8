"""Reads vLLM's /metrics."""

from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


class ServerLoad(NamedTuple):
    """Over all of a server's data-parallel engines."""

    running: int
    has_queue: bool  # in every engine, requests wait for room
    kv_share: float  # in use, in the fullest
    steps: int  # since it started
    output_tokens: int  # likewise


def read_kv_tokens(text: str) -> int | None:
    return sum(_capacity(each.labels) for each in _samples(text, "cache_config_info")) or None


def read_load(text: str) -> ServerLoad | None:
    """None under --disable-log-stats."""

    def values(name: str) -> list[float]:
        return [each.value for each in _samples(text, name)]

    # The other reasons are an adapter or a KV transfer, and older releases give none.
    by_reason = _samples(text, "num_requests_waiting_by_reason")
    waiting = [each.value for each in by_reason if each.labels.get("reason") == "capacity"]
    if not (waiting := waiting or values("num_requests_waiting")):
        return None
    return ServerLoad(
        running=int(sum(values("num_requests_running"))),
        has_queue=min(waiting) > 0,
        kv_share=max(values("kv_cache_usage_perc"), default=0),
        steps=int(sum(values("iteration_tokens_total_count"))),
        output_tokens=int(sum(values("generation_tokens_total"))),
    )


def _samples(text: str, name: str) -> list[Sample]:
    starts = (f"vllm:{name}{{", f"vllm:{name} ")
    lines = "\n".join(line for line in text.splitlines() if line.startswith(starts))
    return [each for family in text_string_to_metric_families(lines) for each in family.samples]


def _capacity(labels: dict[str, str]) -> int:
    tokens, blocks, block_tokens = (
        int(labels[name]) if labels.get(name, "").isdecimal() else 0
        for name in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
    )
    return tokens or blocks * block_tokens
