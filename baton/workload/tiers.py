"""The figures of each tier of the cache."""

from dataclasses import dataclass
from statistics import fmean

from baton.workload.rows import CacheUse


@dataclass(frozen=True)
class TierSummary:
    """Sizes are sums over the workers. None: the figure does not apply."""

    name: str
    hit_tokens: int
    hit_rate: float | None  # its share of all prompt tokens
    mean_tokens: int | None
    capacity_tokens: int | None
    bytes_in: int | None
    bytes_out: int


def summarize_tiers(use: CacheUse | None) -> list[TierSummary]:
    """A pull is from another worker's device or host memory, and counts in neither."""
    if not (use and use.sizes):
        return []
    sizes, seconds = zip(*use.sizes, strict=True)
    device, device_capacity, host, host_capacity = (
        round(fmean(tokens, seconds)) for tokens in zip(*sizes, strict=True)
    )
    copied, total = use.copied_bytes, use.prompt_tokens.total()
    loaded, pulled, saved = copied["load"], copied["pull"], copied["save"] + copied["spill"]

    def hits(source: str) -> tuple[int, float | None]:
        tokens = use.prompt_tokens[source]
        return tokens, tokens / total if total else None

    return [
        TierSummary("device", *hits("device"), device, device_capacity, loaded + pulled, saved),
        TierSummary("host", *hits("host"), host, host_capacity, saved, loaded),
        TierSummary("another worker", *hits("pulled"), None, None, None, pulled),
    ]
