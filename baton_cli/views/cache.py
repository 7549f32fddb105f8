"""The cache's tiers, as `baton top` and `baton status` show them."""

from collections.abc import Sequence

from rich.filesize import decimal

from baton.v1.insight_pb2 import CacheCounts
from baton.v1.scheduler_pb2 import WorkerState

TIER_HEADERS = ("cache tier", "hits", "tokens", "moved in", "moved out")


def tier_rows(workers: Sequence[WorkerState], counts: CacheCounts) -> list[tuple[str, ...]]:
    """Hits are a share of all prompt tokens. Other workers' sizes are in the first two rows."""
    hits = (counts.device_tokens, counts.host_tokens, counts.pulled_tokens)
    prompts = sum(hits) + counts.computed_tokens
    device, host, remote = (f"{tokens / prompts:.1%}" if prompts else "-" for tokens in hits)
    loaded, pulled = counts.load_bytes, counts.pull_bytes
    saved = counts.save_bytes + counts.spill_bytes
    return [
        ("device", device, _device_size(workers), *_in_bytes(loaded + pulled, saved)),
        ("host", host, host_size(workers), *_in_bytes(saved, loaded)),
        ("another worker", remote, "-", *_in_bytes(0, pulled)),
    ]


def host_size(workers: Sequence[WorkerState]) -> str:
    tokens = sum(each.host_cached_blocks * each.block_tokens for each in workers)
    most = sum(each.host_cache_blocks * each.block_tokens for each in workers)
    return f"{tokens:,} / {most:,}" if most else "-"


def _device_size(workers: Sequence[WorkerState]) -> str:
    tokens = sum((w.kv_blocks_used + w.cached_blocks) * w.block_tokens for w in workers)
    return f"{tokens:,} / {sum(w.kv_blocks * w.block_tokens for w in workers):,}"


def _in_bytes(*sizes: float) -> list[str]:
    return [decimal(round(size)) if size else "-" for size in sizes]
