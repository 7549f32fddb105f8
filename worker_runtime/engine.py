"""Baton's own engine: a backend, paged KV with a prefix cache, and transfers between workers."""

import dataclasses
from collections.abc import Callable

from baton.costs import StepCosts
from baton.v1 import worker_pb2 as pb
from baton.worker import Commit, Engine, Output, Sequence, SequenceError, Work, shape_of
from worker_runtime.backend import Backend, Encoded, Encoder, Sampling, Slice
from worker_runtime.grammar.masking import Grammars, StepMasks
from worker_runtime.grammar.vocabulary import load_vocabulary
from worker_runtime.host.sizing import HostBudget
from worker_runtime.memory import KvMemory
from worker_runtime.sampling import output_of, sampling_of
from worker_runtime.settings import WorkerSettings
from worker_runtime.swapping import Swapper
from worker_runtime.tiers.orders import PagedTiers
from worker_runtime.transfer.nixl import NixlTransport
from worker_runtime.transfer.puller import Puller
from worker_runtime.transfer.server import KvServer
from worker_runtime.transfer.service import KvService

_NOT_KNOWN_YET = (0,)

_EncodedSpans = dict[int, Encoded]  # by the span's index


class PagedEngine(Engine):
    def __init__(
        self,
        backend: Backend,
        costs: StepCosts,
        settings: WorkerSettings,
        server: KvServer,
        host: HostBudget,
    ) -> None:
        self.tokenizer = backend.card.tokenizer
        self.overlaps = backend.overlaps and settings.overlap
        self._backend = backend
        self._encoder = backend if isinstance(backend, Encoder) else None
        self._costs = costs
        self._settings = settings
        self._server = server
        self._host = host
        self._memory = KvMemory(backend.kv, settings.block_tokens, host)
        nixl = None
        if settings.kv_transport == "nixl":
            nixl = NixlTransport(self._memory, settings.kv_timeout_s, settings.kv_host)
        self._service = KvService(self._memory, backend.card.weights, nixl.offer if nixl else None)
        self._puller = Puller(
            self._memory,
            backend.card.weights,
            settings.kv_transport,
            settings.kv_timeout_s,
            server.certificates,
            nixl,
        )
        self._swapper = Swapper(self._memory)
        self.cache_tiers = self._tiers = PagedTiers(
            self._memory, self._puller, self._service.shares
        )
        self._grammars = None
        if vocabulary := load_vocabulary(backend.card):
            vocab_size = backend.card.vocab_size
            self._grammars = Grammars(vocabulary, vocab_size, settings.grammar_timeout_s)
        # By attempt: its sampling, the tokens of its prompt, and its spans if it has any.
        self._params: dict[int, tuple[Sampling, int, _EncodedSpans | None]] = {}

    def describe(self) -> pb.Hello:
        settings, card, pool = self._settings, self._backend.card, self._backend.kv
        return pb.Hello(
            model=pb.ModelInfo(
                name=settings.served_model_name or settings.model,
                weights=card.weights,
                context_tokens=card.context_tokens,
                vocab_size=card.vocab_size,
                eos_token_ids=card.eos_token_ids,
                sampling_defaults=card.sampling_defaults,
                block_tokens=settings.block_tokens,
                kv_bytes_per_token=pool.block_bytes // settings.block_tokens,
            ),
            budgets=pb.Budgets(
                kv_blocks=pool.blocks,
                max_sequences=settings.max_sequences,
                batch_tokens=settings.batch_tokens,
                batches_in_flight=settings.batches_in_flight,
                host_blocks=self._host.swap,
                host_cache_blocks=self._host.cache,
                max_host_cached_blocks=self._host.max_cached,
                encoder_tokens=settings.encoder_tokens if self._encoder else 0,
            ),
            abilities=pb.Abilities(
                chunk=settings.chunking,
                transfer=True,
                pause=True,
                prefix_cache=True,
                prefetch=True,
                logprobs=True,
                penalties=True,
                grammar=self._grammars is not None,
                logit_filters=True,
                no_lending=not settings.lending,
                answer_cache=True,
                host_cache=self._host.max_cached > 0,
                share_blocks=True,
            ),
            step_costs=pb.StepCosts(**dataclasses.asdict(self._costs)),
            kv_address=self._server.address,
            cached_blocks=self._memory.manager.cached_hashes(),
            host_cached_blocks=self._memory.host.cached_hashes(),
        )

    def place(self, sequence: Sequence) -> None:
        place = sequence.place
        if place.encoder_spans and not self._encoder:
            raise SequenceError("the prompt has encoder spans, and the model has no encoder")
        if sequence.has_grammar and not self._grammars:
            raise SequenceError("the request has a grammar, and this worker takes none")
        sampling = sampling_of(place.sampling, self._backend.card.vocab_size)
        self._memory.place(sequence)
        encoded: _EncodedSpans | None = {} if place.encoder_spans else None
        self._params[sequence.attempt] = sampling, place.prompt_tokens, encoded
        if self._grammars and sequence.has_grammar:
            self._grammars.place(sequence)

    def release(self, sequence: Sequence) -> None:
        self._memory.release(sequence)
        del self._params[sequence.attempt]
        if self._grammars and sequence.has_grammar:
            self._grammars.release(sequence)

    def demote_blocks(self, block_hashes: list[int]) -> None:
        self._memory.manager.demote(block_hashes)

    def advance_grammar(self, sequence: Sequence) -> None:
        if self._grammars:
            self._grammars.advance(sequence)

    def is_grammar_ready(self, sequence: Sequence) -> bool:
        return not self._grammars or self._grammars.is_ready(sequence)

    def held_tokens(self, sequence: Sequence) -> int:
        return self._memory.manager.count_computed(self._memory.allocations[sequence.attempt].table)

    def step(self, work: list[Work]) -> Output:
        return self.launch(work)()

    def launch(self, work: list[Work]) -> Callable[[], Output]:
        slices = self._slices(work)
        masks = self._masks(work)
        wait = self._backend.launch(slices, masks)
        return lambda: output_of(wait(), slices, masks.late if masks else [])

    def _masks(self, work: list[Work]) -> StepMasks | None:
        if not (self._grammars and self._grammars.states):
            return None
        forward_s = self._costs.step_ms(shape_of(work)) / 1000 if self._backend.overlaps else 0.0
        masks = StepMasks(self._grammars, work, forward_s)
        return masks if masks.rows else None

    def written(self, work: list[Work]) -> None:
        allocations = self._memory.allocations
        for item in work:
            table = allocations[item.sequence.attempt].table
            if item.sequence.prefilled:  # a decode writes no shared block
                table.tokens = item.end
            else:
                self._memory.manager.mark_written(table, item.end)

    def _slices(self, work: list[Work]) -> list[Slice]:
        """This loop runs once for every token."""
        manager, allocations, params = self._memory.manager, self._memory.allocations, self._params
        block_tokens, slices = manager.block_tokens, []
        for item in work:
            sequence, start, end = item.sequence, item.start, item.end
            table = allocations[sequence.attempt].table
            sampling, prompt_tokens, encoded = params[sequence.attempt]
            if end > len(table.blocks) * block_tokens:
                manager.grow(table, end)
            fields = (
                sequence.token_ids[start:end] if item.fed_from is None else _NOT_KNOWN_YET,
                start,
                table.blocks,
                sampling if item.samples else None,
                () if encoded is None else self._encode(item, encoded),
                sequence.token_ids,
                prompt_tokens,
                item.fed_from,
            )
            slices.append(tuple.__new__(Slice, fields))  # Slice() would be a call to Python code
        return slices

    def _encode(self, item: Work, ready: _EncodedSpans) -> list[Encoded]:
        """Also encodes a span that was not ordered, as when an earlier chunk was skipped."""
        assert self._encoder is not None, "place refuses spans without an encoder"
        for index, span in enumerate(item.sequence.place.encoder_spans):
            span_end = span.start + span.length
            if span_end <= item.start:
                ready.pop(index, None)
            elif index not in ready and (index in item.encode or span.start < item.end):
                ready[index] = Encoded(span.start, span_end, self._encoder.encode(span.data))
        return [encoded for encoded in ready.values() if encoded.start < item.end]

    async def swap_out(self, sequence: Sequence, commit: Commit) -> int:
        return await self._swapper.swap_out(sequence, commit)

    async def swap_in(self, sequence: Sequence, commit: Commit) -> int:
        return await self._swapper.swap_in(sequence, commit)

    async def pull(self, sequence: Sequence, order: pb.Pull, commit: Commit) -> int:
        return await self._puller.pull(order, commit)

    async def prefetch(self, order: pb.Prefetch, commit: Commit) -> None:
        await self._puller.prefetch(order, commit)

    def check_device(self) -> None:
        # An error that poisons a GPU makes every later call on it fail, this small one included.
        self._backend.kv.gather([0])

    async def start(self) -> None:
        self._memory.host.pool.start_pinning(self._host.max_cached)
        await self._server.start(self._service)

    async def stop(self) -> None:
        await self._server.stop()
        await self._service.close()
        await self._puller.close()
        await self._swapper.close()
        await self._tiers.close()
        await self._memory.host.stop()

    def close(self) -> None:
        if self._grammars:
            self._grammars.close()
        self._memory.host.pool.close()
        self._backend.kv.close()
