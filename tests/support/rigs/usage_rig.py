"""Adds up what clients were told, and what a gateway reports."""

from collections import Counter

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")


def counts(requests=0, prompt=0, cached=0, output=0) -> Counter:
    return Counter(dict(zip(COUNTS, (requests, prompt, cached, output), strict=True)))


def told(*usages) -> Counter:
    """Of gRPC's Usage, the client's, or the `usage` of a reply to a chat or a completion."""
    total = counts()
    for usage in usages:
        if isinstance(usage, dict):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            total += counts(1, usage["prompt_tokens"], cached, usage.get("completion_tokens", 0))
        else:
            total += counts(1, usage.prompt_tokens, usage.cached_tokens, usage.output_tokens)
    return total


def summed(rows) -> Counter:
    return Counter({name: sum(row[name] for row in rows) for name in COUNTS})


async def charged(caller, **filters) -> Counter:
    got = await caller.get("/v1/usage", params=filters)
    assert got.status == 200, got.data
    return summed(got.json["data"])
