"""A FlawedWorker that evicts, caches answers, has a host cache, and shares blocks with others."""

import asyncio
import itertools
import time
from array import array

import grpc
from xxhash import xxh3_64_intdigest

from baton.net.channels import open_channel
from baton.v1 import kv_pb2, kv_pb2_grpc
from baton.v1 import worker_pb2 as pb
from tests.support.fakes.flawed_worker import BLOCK, WEIGHTS, FlawedWorker, KvService


def leading(hashes, tier):
    return list(itertools.takewhile(tier.__contains__, hashes))


class TieredWorker(FlawedWorker):
    def __init__(self, flaw="", *, kv_blocks=24, host_cache_blocks=16):
        super().__init__(flaw)
        self.budgets.kv_blocks, self.budgets.host_blocks = kv_blocks, 0
        self.budgets.host_cache_blocks = host_cache_blocks
        self.host, self.shares, self.dropped = {}, {}, {}

    def kv_service(self):
        return ShareService(self)

    def hello(self):
        if self.has("empties the host"):
            self.host.clear()
        if not self.has("keeps shares"):
            self.shares.clear()
        hello = super().hello()
        hello.abilities.answer_cache = hello.abilities.share_blocks = True
        hello.abilities.host_cache = not self.has("a budget with no ability")
        hello.abilities.transfer = not self.has("shares with no transfer")
        hello.host_cached_blocks.extend(range(99) if self.has("lists too much") else self.host)
        return hello

    async def obey(self, kind, order):
        if kind == "copy_blocks":
            self.dropped[order.id] = set()
            copy = self.spawn(self.copy(order))
            if self.has("copies on the model's thread"):
                await copy
        elif kind.endswith("_blocks"):
            getattr(self, kind)(order)
        else:
            await super().obey(kind, order)

    def held_hashes(self):
        return {each for s in self.sequences.values() for each in s.place.block_hashes}

    def place(self, place):
        sequence, held = super().place(place), self.held_hashes()
        if self.has("holds shared blocks"):
            held.update(each for share, _ in self.shares.values() for each in share.block_hashes)
        if self.has("holds saved blocks"):
            held.update(self.host)
        unheld = [each for each in self.cache if each not in held]
        excess = len(unheld) + len(held) + len(self.sequences) - self.budgets.kv_blocks
        for each in unheld[: max(0, excess)]:
            del self.cache[each]
        return sequence

    def remember(self, hashes, kv):
        kept = {each: self.cache[each] for each in hashes if each in self.cache}
        super().remember(hashes, kv)
        self.cache.update(kept)
        if self.has("sends news"):
            self.report(cache=pb.CacheNews(stored=hashes))

    def release(self, sequence):
        super().release(sequence)
        self.ended(sequence, not self.has("caches no released answer"))

    def sample(self, sequence, report):
        super().sample(sequence, report)
        if sequence.id not in self.sequences:
            self.ended(sequence, not self.has("caches no answer"))

    def ended(self, sequence, caches_answer):
        place, hashes = sequence.place, list(sequence.place.block_hashes)
        if place.cache_answer and caches_answer:
            kv, digest = sequence.kv + [0] * self.has("caches the last token"), place.hash_seed
            for start in range(len(hashes) * BLOCK, len(kv) - BLOCK + 1, BLOCK):
                seed = place.hash_seed if self.has("seeds every block alike") else digest
                digest = xxh3_64_intdigest(array("i", sequence.tokens[start : start + BLOCK]), seed)
                hashes.append(digest)
            self.remember(hashes, kv[::-1] if self.has("caches other blocks") else kv)
        for each in reversed(leading(hashes, self.cache)):
            self.cache[each] = self.cache.pop(each)

    def demote_blocks(self, order):
        hashes = [each for each in order.block_hashes if each in self.cache]
        if not self.has("ignores demotions"):
            front = hashes if self.has("demotes the first first") else reversed(hashes)
            self.cache = dict.fromkeys(front) | self.cache

    def drop_blocks(self, order):
        for each in list(self.host) if self.has("drops everything") else order.block_hashes:
            if not self.has("ignores drops"):
                self.host.pop(each, None)
        if not self.has("drops only what has arrived"):
            for dropped in self.dropped.values():
                dropped.update(order.block_hashes)

    def share_blocks(self, order):
        lifetime_s = order.lifetime_ms / (1 if self.has("counts in seconds") else 1000)
        self.shares[order.id] = order, time.monotonic() + lifetime_s

    async def copy(self, order):
        hashes, done = list(order.block_hashes), pb.BlocksCopied(id=order.id)
        to_host = order.to == pb.TIER_HOST
        if order.source_address:
            blocks = await self.fetch(order, done)
        else:
            source = self.cache if to_host else self.host
            hashes = [h for h in hashes if h in source] if self.has("skips a gap") else hashes
            blocks = [source[each] for each in leading(hashes, source)]
        if self.has("loads backwards") and not to_host:
            blocks.reverse()
        if not (to_host and order.source_address and self.has("spills nowhere")):
            done.copied_blocks = self.write_blocks(order, hashes, blocks)
        done.blocks = len(leading(hashes, self.host if to_host else self.cache))
        self.report_copy(order, done)

    def write_blocks(self, order, hashes, blocks):
        to_host, copied = order.to == pb.TIER_HOST, 0
        tier = self.host if to_host else self.cache
        for index, (each, block) in enumerate(zip(hashes, blocks, strict=False)):
            if to_host and each in self.dropped[order.id]:
                break
            if not (to_host or each in self.held_hashes() or self.has("loads unheld blocks")):
                if not self.has("writes to freed blocks"):
                    break
                for other in self.sequences.values():
                    other.kv[index * BLOCK : (index + 1) * BLOCK] = block
            elif each not in tier or self.has("copies again"):
                tier[each] = block
                copied += 1
        return copied

    def report_copy(self, order, done):
        if self.has("caches what never came"):
            self.remember(order.block_hashes, [0] * BLOCK * len(order.block_hashes))
        if done.blocks < len(order.block_hashes):
            if self.has("calls a miss an error"):
                done.error = "a block is gone"
            if done.error and self.has("quotes a hash"):
                done.error = f"no block {order.block_hashes[done.blocks]:#x}"
            if self.has("claims the whole copy"):
                done.blocks = len(order.block_hashes)
        done.blocks *= BLOCK if self.has("counts tokens") else 1
        done.id += 1000 * self.has("numbers its own copies")
        if done.blocks or not self.has("drops empty copies"):
            self.report(copies=[done] * (1 + self.has("reports copies twice")))

    async def fetch(self, order, done):
        wanted = kv_pb2.KvRange(
            attempt=order.id,
            secret=order.source_secret,
            end=len(order.block_hashes) * BLOCK,
            weights=WEIGHTS,
            block_bytes=BLOCK * 8,
            cached=not self.has("reads as an attempt"),
        )
        blocks = []
        try:
            async with open_channel(order.source_address) as channel:
                stub = kv_pb2_grpc.KvServiceStub(channel)
                async for piece in stub.Read(kv_pb2.ReadRequest(range=wanted)):
                    blocks += [list(array("q", piece.data))]
        except grpc.aio.AioRpcError as error:
            is_down = "connect" in error.details()
            done.error = "" if is_down and self.has("hides a dead source") else error.code().name
        return blocks


class ShareService(KvService):
    def __init__(self, worker):
        super().__init__(worker)
        self.located = []  # by version

    def open_share(self, wanted):
        share, ends_s = self.worker.shares.get(wanted.attempt, (None, 0))
        if time.monotonic() < ends_s and wanted.secret == share.secret:
            return list(share.block_hashes)
        if share and wanted.secret and self.has("takes any share's secret"):
            return list(share.block_hashes)
        if wanted.attempt in self.worker.cache and self.has("serves by hash"):
            return [wanted.attempt]
        return None

    async def blocks(self, wanted, context):
        cache, host = self.worker.cache, self.worker.host
        for _ in range(0 if self.has("waits for no share") else 30):
            if self.open_share(wanted) is None:
                await asyncio.sleep(0.01)
        if (hashes := self.open_share(wanted)) is None:
            tells = wanted.attempt in cache and self.has("says what is cached")
            await context.abort(
                grpc.StatusCode.NOT_FOUND, "wrong secret" if tells else f"no {wanted.attempt}"
            )
        if self.has("serves past the share"):
            hashes += [each for each in reversed(cache) if each not in hashes]
        tiers = cache if self.has("shares only the device") else host | cache
        if self.has("serves across a gap"):
            hashes = [each for each in hashes if each in tiers]
        hashes = hashes[wanted.start // BLOCK : wanted.end // BLOCK]
        return [tiers[each] for each in leading(hashes, tiers)]

    async def Read(self, request, context):
        if request.range.cached:
            for block in await self.blocks(request.range, context):
                yield kv_pb2.ReadResponse(data=array("q", block).tobytes())
        else:
            async for piece in super().Read(request, context):
                yield piece

    async def Locate(self, request, context):
        if not request.range.cached:
            return await super().Locate(request, context)
        self.located.append(blocks := await self.blocks(request.range, context))
        version = len(self.located) - 1
        return kv_pb2.LocateResponse(pool="{}", blocks=range(len(blocks)), version=version)

    async def Confirm(self, request, context):
        if not request.range.cached:
            return await super().Confirm(request, context)
        now, then = await self.blocks(request.range, context), self.located[request.version]
        same = [a is b or self.has("confirms by hash") for a, b in zip(now, then, strict=False)]
        return kv_pb2.ConfirmResponse(blocks=0 if self.has("confirms no count") else sum(same))
