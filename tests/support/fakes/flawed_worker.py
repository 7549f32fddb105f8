"""A worker with most abilities, written from the protos alone, that can be given one flaw.

It shares no code with the SDK, and runs on the caller's loop. It is a conformance Launcher.
"""

import asyncio
import contextlib
import json
import math
import random
from array import array
from collections import Counter, deque
from itertools import chain, groupby

import grpc
from xxhash import xxh3_64_intdigest

from baton.net.channels import open_channel
from baton.net.protocol import tokenizer_digest
from baton.v1 import common_pb2, kv_pb2, kv_pb2_grpc
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerServiceStub

BLOCK = 8
VOCAB = 24
WEIGHTS = "flawed-1"


class Sequence:
    def __init__(self, place):
        self.place, self.id = place, place.attempt
        self.tokens, self.kv = list(place.token_ids), []
        self.grant, self.ready, self.host = 0, False, None
        self.pieces = deque()


def only(step, attempt, kept=True):
    """A step's tokens of one attempt, or those of all others."""
    part = pb.Report(step=step.step)
    for id, token in zip(step.attempts, step.token_ids, strict=True):
        if (id == attempt) == kept:
            part.attempts.append(id)
            part.token_ids.append(token)
    return part


class FlawedWorker:
    """Takes batches and grants, and holds decodes back for as many steps as it may."""

    vocab_size = VOCAB

    def __init__(self, flaw="", *, max_sequences=8, batch_tokens=64):
        self.flaw = flaw
        self.status = None
        self.budgets = pb.Budgets(
            kv_blocks=256, max_sequences=max_sequences, batch_tokens=batch_tokens, host_blocks=64
        )
        self.sequences, self.cache, self.batches = {}, {}, deque()
        self.epochs, self.tasks = 0, set()

    def has(self, flaw):
        return flaw == self.flaw

    async def start(self, scheduler):
        self.status, self.server = None, grpc.aio.server()
        kv_pb2_grpc.add_KvServiceServicer_to_server(self.kv_service(), self.server)
        self.kv_address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        await self.server.start()
        self.main = self.spawn(self.serve(scheduler))

    def kv_service(self):
        return KvService(self)

    def terminate(self):
        if self.has("stops on SIGTERM"):
            self.main.cancel()
            return
        self.outbox.put_nowait(pb.AttachRequest(leaving=pb.Leaving()))
        if self.has("leaves at once"):
            asyncio.get_running_loop().call_later(0.02, self.main.cancel)

    async def stop(self):
        for task in self.tasks:
            task.cancel()
        ends = await asyncio.gather(*self.tasks, return_exceptions=True)
        self.tasks.clear()
        await self.server.stop(None)
        assert not [end for end in ends if isinstance(end, Exception)]

    def spawn(self, coroutine):
        self.tasks.add(task := asyncio.create_task(coroutine))
        return task

    def hello(self):
        names = ("chunk", "transfer", "pause", "prefix_cache", "prefetch", "logprobs", "penalties")
        digest = "0" * 64 if self.has("wrong digest") else tokenizer_digest(pb.Tokenizer())
        return pb.Hello(
            protocol_version=0 if self.has("no version") else 1,
            name="flawed",
            instance=str(self.epochs) if self.has("new instance") else "only",
            role=common_pb2.ROLE_MIXED,
            model=pb.ModelInfo(
                name="flawed",
                weights=WEIGHTS,
                context_tokens=512,
                vocab_size=self.vocab_size,
                tokenizer_digest=digest,
                block_tokens=BLOCK,
                kv_bytes_per_token=8,
            ),
            budgets=self.budgets,
            abilities=pb.Abilities(**dict.fromkeys(names, True), packed_tokens=not self.has("old")),
            kv_address="" if self.has("no kv_address") else self.kv_address,
            cached_blocks=[] if self.has("lists no cache") else self.cache,
        )

    async def serve(self, scheduler):
        async with open_channel(scheduler) as channel:
            while await self.attach(WorkerServiceStub(channel)):
                if not self.has("keeps sequences"):
                    self.sequences.clear()
                self.batches.clear()
        self.status = 3 if self.has("drains with an error") else 0

    async def attach(self, stub):
        """Returns whether to attach again."""
        self.epochs += 1
        self.outbox, self.wake, self.held = asyncio.Queue(), asyncio.Event(), []
        self.outbox.put_nowait(pb.AttachRequest(hello=self.hello()))
        if self.has("reports early"):
            self.report()
        call = stub.Attach()
        tasks = [self.spawn(self.write(call))]
        try:
            async for message in call:
                match message.WhichOneof("message"):
                    case "tokenizer_wanted":
                        self.outbox.put_nowait(pb.AttachRequest(tokenizer=pb.Tokenizer()))
                    case "welcome":
                        self.report_steps = message.welcome.report_steps
                        self.welcomed()
                        beat = self.beat(message.welcome.heartbeat_ms / 1000)
                        tasks += [self.spawn(beat), self.spawn(self.work())]
                    case "orders":
                        for order in message.orders.orders:
                            await self.obey(kind := order.WhichOneof("order"), getattr(order, kind))
                        self.wake.set()
                    case "drained" if not self.has("ignores Drained"):
                        return self.has("comes back")
        except grpc.aio.AioRpcError as error:
            return not (error.code() == grpc.StatusCode.INVALID_ARGUMENT and self.has("gives up"))
        finally:
            call.cancel()
            for task in tasks:
                task.cancel()
        return True

    def welcomed(self):
        instead = {"old": 0, "sends runs unasked": 8, "holds too much": 64}
        self.report_steps = instead.get(self.flaw, self.report_steps)

    async def write(self, call):
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await call.write(await self.outbox.get())

    async def beat(self, interval_s):
        self.muted = False
        while not self.has("no heartbeats"):
            if self.has("bare heartbeats"):
                self.outbox.put_nowait(pb.AttachRequest())
            elif not self.muted:
                self.report()
            await asyncio.sleep(interval_s * (5 if self.has("slow heartbeats") else 0.2))

    async def work(self):
        while await self.wake.wait():
            self.wake.clear()
            while await self.step():  # noqa: ASYNC110  (orders come in between steps)
                await asyncio.sleep(0)
            if self.held and not self.has("holds when idle"):
                self.flush(pb.Report())

    def send_step(self, report):
        if not self.report_steps or report.HasField("batch"):
            self.flush(report)
            return
        self.held.append(report)
        if report.updates or len(self.held) >= self.report_steps:
            self.flush(pb.Report(updates=report.updates))

    def flush(self, last):
        """Sends a report, with the steps that were held back before it."""
        report, held, self.held = pb.Report(), self.held, []
        if last.updates and self.has("lets updates overtake"):
            self.held = [only(step, last.updates[0].attempt, kept=False) for step in held]
            self.held = [step for step in self.held if step.attempts]
            held = [only(step, last.updates[0].attempt) for step in held]
        for attempts, steps in groupby(held, lambda step: list(step.attempts)):
            self.add_run(report, attempts, list(steps))
        if held and held[-1].HasField("step") and not last.HasField("step"):
            report.step.CopyFrom(held[-1].step)
            report.step.decodes *= len(held) if self.has("sums its samples") else 1
        report.MergeFrom(last)
        self.outbox.put_nowait(pb.AttachRequest(report=report))

    def add_run(self, report, attempts, steps):
        tokens = [step.token_ids for step in steps]
        if not self.has("packs step by step"):
            tokens = zip(*tokens, strict=True)
        run = report.runs.add(attempts=array("Q", attempts).tobytes(), steps=len(steps))
        run.token_ids = array("b" if self.has("packs bytes") else "i", chain(*tokens)).tobytes()
        run.steps += self.has("miscounts steps") and len(steps) < self.report_steps
        if self.has("repeats attempts"):
            run.attempts, run.steps = run.attempts * len(steps), 1
        report.logprobs.extend(chain(*zip(*(step.logprobs for step in steps), strict=True)))

    def report(self, **fields):
        self.outbox.put_nowait(pb.AttachRequest(report=pb.Report(**fields)))

    def update(self, id, kind, **fields):
        self.flush(pb.Report(updates=[pb.Update(attempt=id, kind=f"UPDATE_KIND_{kind}", **fields)]))

    async def obey(self, kind, order):
        if kind in ("place", "batch", "grants", "prefetch", "run", "evict"):
            getattr(self, kind)(order)
        elif sequence := self.sequences.get(order.attempt if kind == "pull" else order):
            if kind != "pull":
                getattr(self, kind)(sequence)
            elif self.has("pulls on the model's thread"):
                await self.pull(sequence, order)
            else:
                self.spawn(self.pull(sequence, order))
        elif kind == "release" and self.has("releases twice"):
            self.update(order, "RELEASED")

    def place(self, place):
        if not self.has("ignores packed tokens"):
            packed = array("i", place.packed_token_ids)
            place.token_ids.extend(reversed(packed) if self.has("unpacks backwards") else packed)
        sequence = self.sequences[place.attempt] = Sequence(place)
        if self.has("rounds attempts"):
            sequence.id = int(float(place.attempt))
        return sequence

    def batch(self, batch):
        chunks = [[chunk, False] for chunk in batch.chunks]
        (self.batches.appendleft if self.has("newest batch first") else self.batches.append)(chunks)

    def grants(self, grants):
        for id, position in zip(grants.attempts, grants.positions, strict=True):
            sequence = self.sequences.get(id)
            if not sequence or (not sequence.ready and self.has("drops early grants")):
                continue
            if not position and self.has("ignores a grant of 0"):
                continue
            if position == len(sequence.kv) + 1 and self.has("waits for longer grants"):
                continue
            sequence.grant = position + self.has("oversteps") - self.has("understeps")

    def pause(self, sequence):
        if not self.has("runs on when paused"):
            sequence.grant = 0
        if sequence.kv and self.has("loses KV when paused"):
            sequence.kv[0] = 0
        if not self.has("prefills when paused"):
            for chunk in (chunk for batch in self.batches for chunk in batch):
                chunk[1] |= chunk[0].attempt == sequence.id
        self.update(sequence.id, "PAUSED")

    def swap_out(self, sequence):
        sequence.grant, sequence.host, sequence.kv = 0, sequence.kv, []
        self.update(sequence.id, "PAUSED" if self.has("pauses for a swap") else "SWAPPED_OUT")

    def swap_in(self, sequence):
        sequence.kv, sequence.host = sequence.host, None
        if self.has("restores too little"):
            sequence.kv[-1] = 0
        self.update(sequence.id, "SWAPPED_IN")

    def release(self, sequence):
        if not (sequence.ready and self.has("runs on when released")):
            del self.sequences[sequence.id]
        if self.has("frees shared blocks"):
            for other in self.sequences.values():
                other.kv[:1] = [0] * bool(other.kv)
        if not self.has("releases silently"):
            self.update(sequence.id, "RELEASED")

    def prefetch(self, order):
        async def fetch():
            kv = []
            with contextlib.suppress(grpc.aio.AioRpcError):
                await self.read(order, kv, len(order.block_hashes) * BLOCK)
            if self.has("caches a failed prefetch"):
                kv += [0] * (len(order.block_hashes) * BLOCK - len(kv))
            self.remember(order.block_hashes, kv)

        self.spawn(fetch())

    async def read(self, order, kv, end):
        wanted = kv_pb2.KvRange(
            attempt=order.source_attempt,
            secret=b"" if self.has("presents no secret") else order.source_secret,
            start=len(kv),
            end=end,
            weights=WEIGHTS,
            block_bytes=BLOCK * 8,
        )
        async with open_channel(order.source_address) as channel:
            stub = kv_pb2_grpc.KvServiceStub(channel)
            async for piece in stub.Read(kv_pb2.ReadRequest(range=wanted)):
                kv += array("q", piece.data)
        del kv[end:]

    async def pull(self, sequence, order):
        kv = [] if self.has("pulls everything") else self.cached(sequence)
        try:
            await self.read(order, kv, order.end)
        except grpc.aio.AioRpcError as error:
            if not self.has("hides a failed pull"):
                self.update(sequence.id, "PULL_FAILED", error=error.details())
                return
        if self.has("pulls backwards"):
            kv.reverse()
        if sequence.id in self.sequences or self.has("lands after release"):
            sequence.kv, sequence.ready = kv, True
            self.update(sequence.id, "PULLED")
            self.wake.set()

    def cached(self, sequence):
        kv = []
        for digest in sequence.place.block_hashes:
            if digest not in self.cache:
                break
            kv += self.cache[digest]
        return kv

    def remember(self, hashes, kv):
        for index, digest in enumerate(hashes[: len(kv) // BLOCK]):
            self.cache[digest] = kv[index * BLOCK : (index + 1) * BLOCK]

    async def step(self):
        decodes = [s for s in self.sequences.values() if s.ready and 0 < len(s.kv) < s.grant]
        if self.has("one at a time"):
            del decodes[1:]
        if not decodes and not self.batches:
            return False
        report = pb.Report(step=common_pb2.StepSample(decodes=len(decodes)))
        for sequence in decodes:
            self.compute(sequence, len(sequence.tokens))
            self.sample(sequence, report)
        if self.batches:
            report.batch.SetInParent()
            for chunk, revoked in self.batches.popleft():
                self.run_chunk(chunk, revoked, report)
            if not any(report.batch.computed) and self.has("drops empty batches"):
                return True
        if self.flaw in ("silent in steps", "slow steps") and report.batch.computed:
            self.muted = self.has("silent in steps")
            await asyncio.sleep(0.51)
            self.muted, report.step.duration_ms = False, 510
        if self.has("no step samples"):
            report.ClearField("step")
        self.send_step(report)
        return True

    def run_chunk(self, chunk, revoked, report):
        sequence, fresh = self.sequences.get(chunk.attempt), 0
        if sequence and not revoked:
            if not self.has("shares nothing"):
                sequence.kv = max(sequence.kv, self.cached(sequence), key=len)
            if self.has("computes twice"):
                del sequence.kv[chunk.start :]
            if self.has("never skips"):
                sequence.kv += [0] * (chunk.start - len(sequence.kv))
            if chunk.start <= len(sequence.kv) < chunk.end <= len(sequence.tokens):
                fresh = self.compute(sequence, chunk.end)
                self.remember(sequence.place.block_hashes, sequence.kv)
        report.batch.computed.append(len(sequence.kv) if sequence else 0)
        report.batch.fresh.append(fresh)
        report.step.chunk_tokens += fresh
        if fresh and chunk.end == len(sequence.tokens) and not self.has("no first token"):
            self.sample(sequence, report)

    def compute(self, sequence, end):
        start = len(sequence.kv)
        sequence.kv += [hash((at, sequence.tokens[at])) for at in range(start, end)]
        if self.has("computes only the prompt") and not sequence.ready:
            sequence.kv[sequence.place.prompt_tokens :] = [0] * (end - sequence.place.prompt_tokens)
        return end - start

    def sample(self, sequence, report):
        place, sampling = sequence.place, sequence.place.sampling
        rng = random.Random(hash(tuple(sequence.kv)))
        logits = [rng.uniform(0, 6) for _ in range(self.vocab_size)]
        token = self.choose(sequence, list(logits))
        sequence.tokens.append(token)
        sequence.ready = True
        report.attempts.append(sequence.id)
        report.token_ids.append(VOCAB if self.has("leaves the vocabulary") else token)
        if sampling.logprobs if self.has("no logprobs for 0") else sampling.HasField("logprobs"):
            total = 0 if self.has("gives logits") else math.log(sum(map(math.exp, logits)))
            found = [
                common_pb2.Candidate(token_id=t, logprob=x - total) for t, x in enumerate(logits)
            ]
            top = sorted(found, key=lambda candidate: -candidate.logprob)[: sampling.logprobs]
            report.logprobs.add(chosen=found[token], top=top)
        start = len(place.token_ids) if self.has("counts from the placing") else place.prompt_tokens
        stops = token in sampling.stop_token_ids and not self.has("ignores stop tokens")
        if stops or len(sequence.tokens) - start >= sampling.max_tokens - self.has("ends early"):
            del self.sequences[place.attempt]
            if self.has("keeps no cache"):
                self.cache.clear()
            if not self.has("finishes silently"):
                report.updates.add(attempt=sequence.id, kind=pb.UPDATE_KIND_FINISHED)

    def choose(self, sequence, logits):
        place, sampling = sequence.place, sequence.place.sampling
        start = len(place.token_ids) if self.has("forgets penalties") else place.prompt_tokens
        if not self.has("no penalties"):
            for token, count in Counter(sequence.tokens[start:]).items():
                logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
        if not sampling.temperature:
            return max(range(len(logits)), key=logits.__getitem__)
        drawn = len(sequence.tokens) - len(place.token_ids) * self.has("keeps a random state")
        rng = random.Random(hash((sampling.seed, drawn)))
        return rng.choices(range(len(logits)), list(map(math.exp, logits)))[0]


class KvService(kv_pb2_grpc.KvServiceServicer):
    def __init__(self, worker):
        self.worker, self.has = worker, worker.has

    async def find(self, wanted, context):
        sequence = self.worker.sequences.get(wanted.attempt)
        trusted = self.has("takes any secret") or (
            not wanted.secret and self.has("takes no secret")
        )
        if (
            not sequence
            or sequence.host
            or not (trusted or wanted.secret == sequence.place.kv_secret)
        ):
            await context.abort(grpc.StatusCode.NOT_FOUND, "not held")
        unfit = (wanted.weights, wanted.block_bytes) != (WEIGHTS, BLOCK * 8)
        if unfit and not self.has("serves other weights"):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "unfit")
        if wanted.end > len(sequence.kv):
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "not computed")
        return sequence

    async def Read(self, request, context):
        kv = (await self.find(request.range, context)).kv
        for start in range(request.range.start, request.range.end, BLOCK):
            padding = [] if self.has("cuts the last block") else [0] * BLOCK
            block = (kv[start : start + BLOCK] + padding)[:BLOCK]
            yield kv_pb2.ReadResponse(data=array("q", block).tobytes())

    async def Locate(self, request, context):
        return kv_pb2.LocateResponse(version=(await self.find(request.range, context)).id)

    async def Confirm(self, request, context):
        sequence = await self.find(request.range, context)
        if request.version != sequence.id and not self.has("confirms any version"):
            await context.abort(grpc.StatusCode.NOT_FOUND, "not held")
        return kv_pb2.ConfirmResponse()


class FlawedServer(FlawedWorker):
    """Self-paced. It also has one request of its own, which never ends."""

    def __init__(self, flaw="", *, own_only=False):
        super().__init__(flaw)
        self.budgets.host_blocks = 0
        self.own_only, self.own_tokens, self.own_runs = own_only, 0, False

    def hello(self):
        hello, more = super().hello(), not self.own_only
        abilities = pb.Abilities(
            self_paced=True, passthrough=more, transfer=more, logprobs=more, no_tokens=not more
        )
        abilities.chunk = self.has("claims chunks")
        hello.abilities.CopyFrom(abilities)
        return hello

    def welcomed(self):
        self.own_runs = False
        request = pb.OwnRequest(handle=1, prompt_tokens=5, output_tokens=self.own_tokens)
        self.report(own=pb.OwnNews(announced=[request]))

    def run(self, handle):
        self.own_runs = True

    def evict(self, handle):
        self.own_runs = self.has("runs on when evicted")
        event = pb.OwnEvent(handle=handle, kind=pb.OWN_EVENT_KIND_STOPPED)
        self.report(own=pb.OwnNews(events=[event]))

    def place(self, place):
        sequence = super().place(place)
        sequence.ready = not (place.awaits_pull or place.hand_off)
        if place.hand_off:
            self.compute(sequence, len(sequence.tokens))
            self.update(sequence.id, "PREFILLED", ticket=json.dumps(sequence.kv).encode())
            sequence.ready = self.has("speaks at a hand-off")
        if place.HasField("hash_seed"):
            seed = 0 if self.has("ignores the seed") else place.hash_seed
            first = xxh3_64_intdigest(array("i", sequence.tokens[:BLOCK]), seed)
            self.report(cache=pb.CacheNews(stored=[first]))
        if place.HasField("passthrough"):
            sequence.pieces.extend(self.reply(json.loads(place.passthrough.body)))

    def reply(self, body):
        if not isinstance(body["prompt"], str):
            yield common_pb2.Reply(status=200 if self.has("hides errors") else 400, data=b"{}")
            return
        yield common_pb2.Reply(status=200, content_type="text/event-stream")
        yield common_pb2.Reply(status=200 * self.has("repeats the status"), data=b"data: {}\n\n")
        yield common_pb2.Reply(data=b"data: [DONE]" + b"\n\n" * (not self.has("trims the reply")))

    async def pull(self, sequence, order):
        sequence.kv, sequence.ready = json.loads(order.ticket), True
        if not self.has("never says PULLED"):
            self.update(sequence.id, "PULLED")
        self.wake.set()

    async def step(self):
        await asyncio.sleep(0.001)
        report = pb.Report()
        for sequence in [s for s in self.sequences.values() if s.ready]:
            if not sequence.pieces:
                self.compute(sequence, len(sequence.tokens))
                self.sample(sequence, report)
                continue
            report.relayed.add(attempt=sequence.id, reply=sequence.pieces.popleft())
            if not sequence.pieces:
                del self.sequences[sequence.id]
                report.updates.add(attempt=sequence.id, kind=pb.UPDATE_KIND_FINISHED)
        if report.attempts and self.has("sends runs"):
            self.add_run(report, report.attempts, [report])
        if self.own_runs:
            self.own_tokens += 1
            report.own.CopyFrom(pb.OwnNews(handles=[1], output_tokens=[self.own_tokens]))
        if busy := bool(report.ListFields()):
            self.outbox.put_nowait(pb.AttachRequest(report=report))
        return busy
