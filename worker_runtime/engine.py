"""Baton's own engine: a backend, paged KV with a prefix cache, and transfers between workers."""

import dataclasses
from functools import partial

from baton.costs import StepCosts
from baton.v1 import worker_pb2 as pb
from baton.worker import Commit, Engine, Output, Sequence, SequenceError, Work
from worker_runtime.backend import Backend, Encoded, Encoder, Sampling, Slice
from worker_runtime.memory import KvMemory
from worker_runtime.sampling import output_of, sampling_of
from worker_runtime.settings import WorkerSettings
from worker_runtime.transfer.puller import Puller
from worker_runtime.transfer.server import KvServer
from worker_runtime.transfer.service import KvService

_MAX_UINT32 = 2**32 - 1


class PagedEngine(Engine):
    def __init__(
        self, backend: Backend, costs: StepCosts, settings: WorkerSettings, server: KvServer
    ) -> None:
        self.tokenizer = backend.card.tokenizer
        self._backend = backend
        self._encoder = backend if isinstance(backend, Encoder) else None
        self._costs = costs
        self._settings = settings
        self._server = server
        self._memory = KvMemory(backend.kv, settings.block_tokens)
        self._service = KvService(self._memory, backend.card.weights)
        self._puller = Puller(
            self._memory,
            backend.card.weights,
            settings.kv_transport,
            settings.kv_timeout_s,
            server.certificates,
        )
        self._sampling: dict[int, Sampling] = {}
        self._encoded: dict[int, dict[int, Encoded]] = {}  # by attempt, then by span index

    def describe(self) -> pb.Hello:
        settings, card, pool = self._settings, self._backend.card, self._backend.kv
        host_blocks = min(settings.host_swap_gib * 2**30 / pool.block_bytes, _MAX_UINT32)
        return pb.Hello(
            model=pb.ModelInfo(
                name=settings.served_model_name or settings.model,
                weights=card.weights,
                context_tokens=card.context_tokens,
                vocab_size=card.vocab_size,
                eos_token_ids=card.eos_token_ids,
                block_tokens=settings.block_tokens,
                kv_bytes_per_token=pool.block_bytes // settings.block_tokens,
            ),
            budgets=pb.Budgets(
                kv_blocks=pool.blocks,
                max_sequences=settings.max_sequences,
                batch_tokens=settings.batch_tokens,
                batches_in_flight=settings.batches_in_flight,
                host_blocks=int(host_blocks),
                encoder_tokens=settings.encoder_tokens if self._encoder else 0,
            ),
            abilities=pb.Abilities(
                chunk=settings.chunking,
                transfer=True,
                pause=True,
                prefix_cache=True,
                logprobs=True,
                penalties=True,
            ),
            step_costs=pb.StepCosts(**dataclasses.asdict(self._costs)),
            kv_address=self._server.address,
            cached_blocks=self._memory.manager.cached_hashes(),
        )

    def place(self, sequence: Sequence) -> None:
        if sequence.place.encoder_spans and not self._encoder:
            raise SequenceError("the prompt has encoder spans, and the model has no encoder")
        self._memory.place(sequence)
        self._sampling[sequence.attempt] = sampling_of(sequence.place.sampling)
        if sequence.place.encoder_spans:
            self._encoded[sequence.attempt] = {}

    def release(self, sequence: Sequence) -> None:
        self._memory.release(sequence.attempt)
        del self._sampling[sequence.attempt]
        self._encoded.pop(sequence.attempt, None)

    def held_tokens(self, sequence: Sequence) -> int:
        return self._memory.manager.catch_up(self._memory.residents[sequence.attempt].table)

    def step(self, work: list[Work]) -> Output:
        manager, residents = self._memory.manager, self._memory.residents
        slices, tables = [], []
        for item in work:
            sequence, attempt = item.sequence, item.sequence.attempt
            table = residents[attempt].table
            manager.grow(table, item.end)
            token_ids = sequence.token_ids[item.start : item.end]
            sampling = self._sampling[attempt] if item.samples else None
            encoded = self._encode(item) if attempt in self._encoded else ()
            history = sequence.token_ids, sequence.place.prompt_tokens
            slices.append(Slice(token_ids, item.start, table.blocks, sampling, encoded, *history))
            tables.append(table)
        sampled = self._backend.launch(slices)()
        for table, item in zip(tables, work, strict=True):
            manager.mark_written(table, item.end)
        return output_of(sampled, slices)

    def _encode(self, item: Work) -> list[Encoded]:
        """Also encodes a span that was not ordered, as when an earlier chunk was skipped."""
        assert self._encoder is not None, "place refuses spans without an encoder"
        ready = self._encoded[item.sequence.attempt]
        for index, span in enumerate(item.sequence.place.encoder_spans):
            span_end = span.start + span.length
            if span_end <= item.start:
                ready.pop(index, None)
            elif index not in ready and (index in item.encode or span.start < item.end):
                ready[index] = Encoded(span.start, span_end, self._encoder.encode(span.data))
        return [encoded for encoded in ready.values() if encoded.start < item.end]

    def swap_out(self, sequence: Sequence) -> int:
        return self._memory.swap_out(sequence.attempt)

    def swap_in(self, sequence: Sequence) -> int:
        return self._memory.swap_in(sequence)

    async def pull(self, sequence: Sequence, order: pb.Pull, commit: Commit) -> int:
        start = sequence.computed - sequence.computed % self._settings.block_tokens
        if sequence.computed >= order.end:
            return 0
        land = partial(self._memory.land, sequence.attempt)
        await self._puller.pull(order, start, lambda parcel: commit(partial(land, parcel)))
        return order.end - start

    def check_device(self) -> None:
        # An error that poisons a GPU makes every later call on it fail, this small one included.
        self._backend.kv.gather([0])

    async def start(self) -> None:
        await self._server.start(self._service)

    async def stop(self) -> None:
        await self._server.stop()
        await self._service.close()
        await self._puller.close()

    def close(self) -> None:
        self._backend.kv.close()
