"""An engine's prefix cache, and its KV events in the wire formats of vLLM and SGLang."""

import asyncio
import hashlib
import json
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio
from aiohttp import web

from baton_cli.local.machine import reserve_port
from tests.support.fakes.mock_servers import Sglang, Vllm

FORMATS = ("vllm", "vllm-arrays", "sglang", "sglang-arrays", "sglang-eagle")


def batch(*events) -> bytes:
    return msgspec.msgpack.encode([1.5, list(events), 0])


class EngineCache:
    """Its methods return the events that the engine would publish."""

    def __init__(self, form="vllm", block_tokens=16):
        self.form, self.block_tokens = form, block_tokens
        self.blocks = set()

    def hashes(self, token_ids, salt=""):
        digest, hashes, size = salt.encode(), [], self.block_tokens
        for end in range(size, len(token_ids) + 1, size):
            digest = hashlib.sha256(digest + repr(list(token_ids[end - size : end])).encode())
            digest = digest.digest()
            as_int = int.from_bytes(digest[:8], signed=self.form.startswith("sglang"))
            hashes.append(digest if self.form == "vllm-arrays" else as_int)
        return hashes

    def cached_tokens(self, token_ids, salt=""):
        return self.block_tokens * len(self.blocks.intersection(self.hashes(token_ids, salt)))

    def store(self, token_ids, salt="", /, start=None, **fields):
        """From the block `start` on. By default, what it lacks."""
        hashes, size = self.hashes(token_ids, salt), self.block_tokens
        start = self.cached_tokens(token_ids, salt) // size if start is None else start
        if not (new := hashes[start:]):
            return []
        self.blocks.update(new)
        tokens = list(token_ids[start * size : len(hashes) * size])
        event = {"type": "BlockStored", "block_hashes": new}
        event |= {"parent_block_hash": hashes[start - 1] if start else None, "token_ids": tokens}
        event |= {"block_size": size, "lora_id": None, "medium": "GPU"}
        if self.form.startswith("vllm"):
            keys = [[salt] if salt and not start else None] + [None] * (len(new) - 1)
            event |= {"lora_name": None, "extra_keys": keys, "group_idx": 0}
            event["kv_cache_spec_kind"] = "full_attention"
        elif salt:
            event["cache_salt"] = {"cache_salt": salt} if "arrays" in self.form else salt
        if self.form == "sglang-eagle":
            event["token_ids"] = list(zip(tokens, [*tokens[1:], 0], strict=True))
        return [self._encoded(event | fields)]

    def evict(self, token_ids, salt="", keep=0, **fields):
        """All but its first `keep` blocks."""
        gone = [each for each in self.hashes(token_ids, salt)[keep:] if each in self.blocks]
        self.blocks.difference_update(gone)
        return [self.removed(gone[::-1], **fields)]

    def removed(self, hashes, **fields):
        event = {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"}
        return self._encoded(event | fields)

    def clear(self):
        self.blocks.clear()
        return [self._encoded({"type": "AllBlocksCleared"})]

    def _encoded(self, event):
        return list(event.values()) if "arrays" in self.form else event


class Publisher:
    """It is XPUB where the engines' is PUB, so that a test can wait for its subscriber."""

    def __init__(self, replay_steps=0, topic=b"kv", topic_in_replay=True):
        self.endpoint, self.replay_endpoint = (
            f"tcp://127.0.0.1:{reserve_port('127.0.0.1', 0)}" for _ in range(2)
        )
        if not replay_steps:
            self.replay_endpoint = None
        self.dropping = False
        self._replay_steps, self._topic = replay_steps, topic
        self._replay_head = [b"", topic] if topic_in_replay else [b""]

    def config(self):
        """Its --kv-events-config, as a server would be given it."""
        endpoints = {"endpoint": self.endpoint, "replay_endpoint": self.replay_endpoint}
        wild = {name: at and at.replace("127.0.0.1", "*") for name, at in endpoints.items()}
        return wild | {"publisher": "zmq", "topic": self._topic.decode()}

    def start(self):
        self.batches = []
        self._context = zmq.asyncio.Context()
        self._live = self._context.socket(zmq.XPUB)
        self._live.bind(self.endpoint)
        self._replay = self._context.socket(zmq.ROUTER)
        if self.replay_endpoint:
            self._replay.bind(self.replay_endpoint)
        self._serving = asyncio.create_task(self._serve_replays())

    async def stop(self):
        self._serving.cancel()
        with suppress(asyncio.CancelledError):
            await self._serving
        self._context.destroy(linger=0)

    async def __aenter__(self):
        self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def subscribed(self):
        while (await self._live.recv())[0] != 1:
            pass

    async def publish(self, events):
        number = len(self.batches).to_bytes(8)
        self.batches.append((number, batch(*events)))
        if not self.dropping:
            await self._live.send_multipart([self._topic, *self.batches[-1]])

    async def _serve_replays(self):
        while True:
            client, _, start = await self._replay.recv_multipart()
            kept = [each for each in self.batches[-self._replay_steps :] if each[0] >= start]
            for frames in [*kept, (b"\xff" * 8, b"")]:
                await self._replay.send_multipart([client, *self._replay_head, *frames])


class _Caching:
    """A mock server with a prefix cache. Without a publisher it has no events."""

    def __init__(self, cache, publisher=None):
        super().__init__()
        self.cache, self.publisher = cache, publisher

    async def _look_up(self, token_ids, body):
        salt = body.get("cache_salt", "")
        self.cached = self.cache.cached_tokens(token_ids[:-1], salt)
        if (events := self.cache.store(token_ids, salt)) and self.publisher:
            await self.publisher.publish(events)


class CachingVllm(_Caching, Vllm):
    def routes(self):
        return super().routes() | {"/kv_event_sources": self.event_sources}

    async def event_sources(self, request, body):
        return web.json_response({"0": self.publisher.config()} if self.publisher else {})

    async def complete(self, request, body):
        prompt = body.get("prompt") or "".join(each["content"] for each in body["messages"])
        await self._look_up(prompt.encode() if isinstance(prompt, str) else prompt, body)
        return await super().complete(request, body)


class CachingSglang(_Caching, Sglang):
    async def info(self, request, body):
        info = json.loads((await super().info(request, body)).body)
        config = self.publisher and json.dumps(self.publisher.config())
        return web.json_response(info | {"kv_events_config": config, "dp_size": 1})

    async def generate(self, request, body):
        await self._look_up(body["input_ids"], body)
        return await super().generate(request, body)
