"""The core's orders and reports, to and from the messages of worker.proto."""

import secrets
from array import array
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import assert_never

from baton.costs import StepShape
from baton.decode_runs import DecodeRun
from baton.net.protocol import EVENT_STREAM, INT32_MAX, printable
from baton.v1 import common_pb2, worker_pb2
from scheduler_svc.core import messages
from scheduler_svc.core.state import plan
from scheduler_svc.server import checks
from scheduler_svc.server.errors import invalid
from scheduler_svc.server.limits import MAX_DURATION_MS, MAX_TICKET_BYTES
from scheduler_svc.server.requests.hashers import PromptHasher
from scheduler_svc.server.requests.params import Passthrough, RequestParams
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.requests.vocabulary import Vocabulary

_KV_KEY = secrets.token_bytes(32)
_MESSAGE_BYTES = 2**20  # long prompts are spread over messages, to stay below gRPC's limit
_MAX_PAIRS = 2**63

_UPDATE_KINDS = {
    worker_pb2.UpdateKind.Value(f"UPDATE_KIND_{kind.name}"): kind for kind in messages.UpdateKind
}
_TIERS = {tier: worker_pb2.Tier.Value(f"TIER_{tier.name}") for tier in messages.Tier}


def kv_secret(attempt: int) -> bytes:
    return blake2b(attempt.to_bytes(8), key=_KV_KEY, digest_size=16).digest()


def write_orders(
    orders: Sequence[plan.Order], vocabulary: Vocabulary, abilities: worker_pb2.Abilities
) -> Iterator[worker_pb2.AttachResponse]:
    message, placed_bytes = worker_pb2.AttachResponse(), 0
    for order in orders:
        if isinstance(order, plan.Place | plan.CacheOrder) and placed_bytes > _MESSAGE_BYTES:
            yield message
            message, placed_bytes = worker_pb2.AttachResponse(), 0
        out = message.orders.orders.add()
        if isinstance(order, plan.Place):
            _write_place(order, vocabulary, abilities, out.place)
            placed_bytes += out.ByteSize()
        elif isinstance(order, plan.CacheOrder):
            _write_cache_order(order, out)
            placed_bytes += out.ByteSize()
        else:
            _write_order(order, out)
    if orders:
        yield message


def _write_order(order: plan.Command, out: worker_pb2.Order) -> None:
    match order:
        case plan.Grants():
            out.grants.SetInParent()
            out.grants.attempts.extend(order.attempts)
            out.grants.positions.extend(order.positions)
        case plan.Batch():
            out.batch.SetInParent()
            for attempt, start, end, encode in order.chunks:
                out.batch.chunks.add(attempt=attempt, start=start, end=end, encode=encode)
        case plan.Pull() if order.source.spec.self_paced:
            out.pull.attempt, out.pull.end, out.pull.ticket = order.attempt, order.end, order.ticket
        case plan.Pull():
            out.pull.attempt, out.pull.end = order.attempt, order.end
            out.pull.source_address = order.source.payload.kv_address
            out.pull.source_attempt = order.source_attempt
            out.pull.source_secret = kv_secret(order.source_attempt)
        case plan.Prefetch():
            out.prefetch.source_address = order.source.payload.kv_address
            out.prefetch.source_attempt = order.source_attempt
            out.prefetch.source_secret = kv_secret(order.source_attempt)
            out.prefetch.first_block = order.first_block
            out.prefetch.block_hashes.extend(order.block_hashes)
        case plan.Run():
            out.run = order.request.payload.handle
        case plan.Evict():
            out.evict = order.request.payload.handle
        case plan.Pause():
            out.pause = order.attempt
        case plan.SwapOut():
            out.swap_out = order.attempt
        case plan.SwapIn():
            out.swap_in = order.attempt
        case plan.Release():
            out.release = order.attempt
        case _:
            assert_never(order)


def _write_cache_order(order: plan.CacheOrder, out: worker_pb2.Order) -> None:
    """A copy's id is used once, and is no attempt's, so its secret is its own."""
    match order:
        case plan.CopyBlocks():
            out.copy_blocks.id, out.copy_blocks.to = order.id, _TIERS[order.to]
            if order.source:
                out.copy_blocks.source_address = order.source.payload.kv_address
                out.copy_blocks.source_secret = kv_secret(order.id)
            hashes = out.copy_blocks.block_hashes
        case plan.ShareBlocks():
            out.share_blocks.id, out.share_blocks.secret = order.id, kv_secret(order.id)
            out.share_blocks.lifetime_ms = order.lifetime_ms
            hashes = out.share_blocks.block_hashes
        case plan.DropBlocks():
            hashes = out.drop_blocks.block_hashes
        case plan.DemoteBlocks():
            hashes = out.demote_blocks.block_hashes
        case _:
            assert_never(order)
    hashes.extend(order.block_hashes)


def _write_place(
    order: plan.Place,
    vocabulary: Vocabulary,
    abilities: worker_pb2.Abilities,
    out: worker_pb2.Place,
) -> None:
    core_request = order.request
    request: ServerRequest = core_request.payload
    out.attempt, out.kv_secret = order.attempt, kv_secret(order.attempt)
    out.request_id, out.prompt_tokens = core_request.id, core_request.prompt_tokens
    out.hand_off, out.awaits_pull = order.hand_off, order.awaits_pull
    if request.trace.sampled or request.trace.parent_id:
        out.traceparent = request.trace.traceparent
        if request.trace.tracestate:
            out.tracestate = request.trace.tracestate.to_header()
    if abilities.self_paced:
        _write_for_server(request, abilities, out)
    if isinstance(request.prompt, Passthrough):
        _write_passthrough(request, request.prompt, out)
        return
    assert isinstance(request.prompt, array)
    if request.detokenizer is None:  # made only now, as a request that waits needs none
        request.detokenizer = vocabulary.detokenizer(request.params, request.prompt, request.parser)
    token_ids = request.prompt + core_request.output[: order.output_tokens]
    if abilities.packed_tokens:
        out.packed_token_ids = token_ids.tobytes()
    else:
        out.token_ids.extend(token_ids.tolist())
    out.block_hashes.extend(order.block_hashes)
    out.cache_answer = order.cache_answer
    hasher = core_request.hash_blocks
    if isinstance(hasher, PromptHasher) and (order.cache_answer or abilities.self_paced):
        out.hash_seed = hasher.seed_after(order.block_hashes)
    _write_sampling(request.params, out.sampling)
    out.sampling.max_tokens = core_request.limit - core_request.prompt_tokens
    out.sampling.stop_token_ids.extend(sorted(request.detokenizer.stop_ids))
    for start, length, data in request.params.encoder_spans:
        out.encoder_spans.add(start=start, length=length, data=data)


def _write_for_server(
    request: ServerRequest, abilities: worker_pb2.Abilities, out: worker_pb2.Place
) -> None:
    assert request.model is not None
    out.any_seed = request.params.any_seed
    out.cache_salt = request.model.salts.for_server(request.model.settings, request.params)
    if abilities.shared_cache and request.has_key and out.cache_salt:
        request.hides_cached = out.hide_cached_tokens = True


def _write_passthrough(request: ServerRequest, given: Passthrough, out: worker_pb2.Place) -> None:
    out.passthrough.path, out.passthrough.body = given.path, given.body
    out.passthrough.whole, out.adapter = given.whole, request.params.adapter
    if request.reply is not None and request.reply.resumable:
        out.passthrough.resumable, out.sampling.seed = True, request.params.seed
        out.token_ids.extend(request.reply.token_ids)


def _write_sampling(params: RequestParams, out: common_pb2.Sampling) -> None:
    out.temperature, out.top_k, out.top_p = params.temperature, params.top_k, params.top_p
    out.seed, out.ignore_eos = params.seed, params.ignore_eos
    if messages.Feature.PENALTIES in params.needs:
        out.presence_penalty, out.frequency_penalty, out.repetition_penalty = params.penalties
    if messages.Feature.LOGIT_FILTERS in params.needs:
        out.min_p = params.min_p
        out.logit_bias.update(params.logit_bias)
    if params.grammar:
        out.grammar.CopyFrom(params.grammar)
    if params.logprobs is not None:
        out.logprobs = params.logprobs


def read_report(report: worker_pb2.Report, vocab_size: int, self_paced: bool) -> messages.Report:
    """Checks the report's form, and leaves its sense to the core. Raises Refusal."""
    attempts, token_ids = report.attempts[:], report.token_ids[:]
    if token_ids:
        checks.number("report.token_ids", min(token_ids), 0, vocab_size - 1)
        checks.number("report.token_ids", max(token_ids), 0, vocab_size - 1)
    return messages.Report(
        _read_step(report) if report.HasField("step") else None,
        _read_batch(report.batch) if report.HasField("batch") else None,
        attempts,
        token_ids,
        [_read_update(update) for update in report.updates],
        [_read_relayed(piece) for piece in report.relayed],
        [_read_run(run, vocab_size) for run in report.runs],
        _read_cached(report) if self_paced else {},
        report.max_sequences,
        [_read_copy(copy) for copy in report.copies],
        _read_cache_news(report.cache) if self_paced and report.HasField("cache") else None,
    )


def _read_copy(copy: worker_pb2.BlocksCopied) -> messages.BlocksCopied:
    checks.number("report.copies.duration_ms", copy.duration_ms, 0, MAX_DURATION_MS)
    counts = copy.blocks, copy.copied_blocks
    return messages.BlocksCopied(copy.id, *counts, copy.duration_ms, printable(copy.error))


def _read_cache_news(news: worker_pb2.CacheNews) -> messages.CacheNews:
    return messages.CacheNews(news.cleared, news.removed[:], news.stored[:], news.incomplete)


def _read_relayed(piece: worker_pb2.Relayed) -> messages.Relayed:
    reply = piece.reply
    whole = not reply.content_type.startswith(EVENT_STREAM) if reply.status else None
    return messages.Relayed(piece.attempt, piece.output_tokens, piece, piece.prompt_tokens, whole)


def _read_cached(report: worker_pb2.Report) -> dict[int, int]:
    return {attempt: min(tokens, INT32_MAX) for attempt, tokens in report.cached_tokens.items()}


def _read_run(run: worker_pb2.DecodeRun, vocab_size: int) -> DecodeRun:
    attempts = checks.unpack("report.runs.attempts", run.attempts, "Q")
    token_ids = checks.unpack("report.runs.token_ids", run.token_ids, "i")
    checks.packed_in_vocabulary("report.runs.token_ids", token_ids, vocab_size)
    if not 0 < len(attempts) * run.steps == len(token_ids):
        counts = f"{len(attempts)} attempts, {run.steps} steps and {len(token_ids)} token_ids"
        raise invalid(f"report.runs has one with {counts}")
    return DecodeRun(attempts, run.steps, token_ids)


def _read_step(report: worker_pb2.Report) -> messages.Step:
    step = report.step
    checks.number("report.step.duration_ms", step.duration_ms, 0, MAX_DURATION_MS)
    checks.number("report.step.chunk_pairs", step.chunk_pairs, 0, _MAX_PAIRS)
    shape = StepShape(step.decodes, step.context_tokens, step.chunk_tokens, step.chunk_pairs)
    return messages.Step(shape, step.duration_ms, sum([run.steps for run in report.runs]) or 1)


def _read_batch(batch: worker_pb2.BatchDone) -> messages.BatchDone:
    computed, fresh = batch.computed[:], batch.fresh[:]
    if len(computed) != len(fresh):
        raise invalid(f"report.batch has {len(computed)} computed and {len(fresh)} fresh")
    return messages.BatchDone(computed, fresh)


def _read_update(update: worker_pb2.Update) -> messages.Update:
    kind = _UPDATE_KINDS.get(update.kind)
    if kind is None:
        raise invalid(f"report.updates.kind {update.kind} is unknown")
    checks.number("report.updates.duration_ms", update.duration_ms, 0, MAX_DURATION_MS)
    checks.count("report.updates.ticket", len(update.ticket), MAX_TICKET_BYTES, "bytes")
    return messages.Update(
        *(update.attempt, kind, update.duration_ms, update.copied_tokens),
        *(printable(update.error), update.ticket, update.invalid),
    )
