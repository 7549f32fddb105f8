"""Input files, and batches made and read with the openai package."""

import json

from baton.gateway.batches import runner
from baton.gateway.batches.running import active, feeder, leases
from tests.support.rigs.gateway_rig import TEXT
from tests.support.rigs.server_rig import until

ENDS = ("completed", "failed", "expired", "cancelled")


def shorten_waits(monkeypatch):
    for module, name in (
        *((runner, "POLL_S"), (feeder, "ROUND_S"), (active, "FIRST_RETRY_S")),
        *((leases, "SAVE_S"), (leases, "EMPTY_S")),
    ):
        monkeypatch.setattr(module, name, 0.02)


def line(custom_id, url=TEXT, **body) -> str:
    """By default it asks an echo worker for its custom_id, and two characters more."""
    body = body or {"prompt": custom_id, "max_tokens": len(custom_id) + 2}
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def numbered(count, prefix="line-") -> list[str]:
    return [line(f"{prefix}{index}") for index in range(count)]


async def start(sdk, lines, endpoint=TEXT, **options):
    """`lines` may be the file's bytes."""
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = await sdk.files.create(file=("in.jsonl", data), purpose="batch")
    options = {"completion_window": "24h"} | options
    return await sdk.batches.create(input_file_id=file.id, endpoint=endpoint, **options)


async def reach(sdk, batch, condition):
    async def look():
        now = await sdk.batches.retrieve(batch.id)
        return now if condition(now) else None

    return await until(look, 90)


async def ended(sdk, batch):
    return await reach(sdk, batch, lambda now: now.status in ENDS)


async def run(sdk, lines, endpoint=TEXT, **options):
    return await ended(sdk, await start(sdk, lines, endpoint, **options))


async def read(sdk, file_id) -> list[dict]:
    content = (await sdk.files.content(file_id)).content if file_id else b""
    return [json.loads(each) for each in content.splitlines()]


async def texts(sdk, batch) -> list[tuple[str, str]]:
    """Each completion's custom_id and text."""
    lines = await read(sdk, batch.output_file_id)
    return [(each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in lines]


def echoes(count, prefix="line-") -> list[tuple[str, str]]:
    """The `texts` of `numbered`."""
    return [(f"{prefix}{index}", f"{prefix}{index}{prefix[:2]}") for index in range(count)]
