"""Checks the KV events of a real vLLM against the scheduler's own hashes."""

import asyncio
import secrets
from array import array
from contextlib import closing

from baton.adapter import EngineSettings
from baton.adapter.cache.follower import CacheFollower
from baton.adapter.discovery import discover
from baton.adapter.http.client import ServerClient
from baton.hashing import block_hashes, first_seed
from baton.v1 import worker_pb2 as pb
from baton_cli.commands.services.engine import load_vocabulary
from tests.support.rigs.server_rig import until

PROMPT, ANSWER_TOKENS = list(range(10, 110)), 40  # it fills 4 of vLLM's blocks of 32


async def assert_blocks_are_reported(url, worker_key=None):
    """A prompt comes before the follower, which has to replay it, and its next turn after."""
    settings, salt = EngineSettings(url=url, health_timeout_s=120), secrets.token_hex(8)
    stored, client = set(), ServerClient(settings)

    async def complete(prompt, cache_salt):
        body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
        body |= {"cache_salt": cache_salt, "return_token_ids": True}
        return prompt + (await client.json("/v1/completions", body))["choices"][0]["token_ids"]

    async def heard(token_ids):
        whole = (len(token_ids) - 1) // 32 * 32
        hashes = set(block_hashes(array("i", token_ids[: whole + 1]), 16, "a group"))

        async def look():
            return stored >= hashes

        await until(look)
        assert stored == hashes

    try:
        registration = await discover(client, settings, load_vocabulary, lambda: worker_key)
        first = await complete(PROMPT, salt)
        await complete(PROMPT[::-1], "another group's")
        with closing(CacheFollower(registration)) as follower:
            follower.begin_epoch(lambda news: stored.update(news.stored))
            follower.placed(pb.Place(cache_salt=salt, hash_seed=first_seed("a group")))
            following = asyncio.create_task(follower.run())
            await heard(first)
            await heard(await complete(first + PROMPT, salt))
            following.cancel()
            await asyncio.wait([following])
    finally:
        await client.close()
