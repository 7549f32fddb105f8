"""The answers to ListModels and GetCluster."""

import heapq
from collections import Counter
from collections.abc import Callable

from baton.v1 import scheduler_pb2 as pb
from scheduler_svc.core.messages import Feature
from scheduler_svc.core.state.entities import Worker
from scheduler_svc.server.limits import MAX_LISTED_REQUESTS
from scheduler_svc.server.observability.pinned import pinned_on
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.requests.pending import PendingRequests
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.workers.hello import ROLES

_ROLE_NUMBERS = {role: number for number, role in ROLES.items()}
_MAX_UNKNOWN_NAMES = 16

_Order = Callable[[ServerRequest], tuple[int, float]]


def offer_of(model: Model) -> pb.ModelOffer:
    offer = pb.ModelOffer(name=model.name, aliases=model.aliases, ready=model.core.ready)
    offer.parses = True
    if vocabulary := model.vocabulary:
        offer.context_tokens = vocabulary.context_tokens
        offer.text_digest, offer.vocab_size = vocabulary.text_digest, vocabulary.size
        offer.eos_token_ids.extend(sorted(vocabulary.eos_token_ids))
        offer.sampling_defaults.CopyFrom(vocabulary.sampling_defaults)
        offer.adapters.extend(sorted(model.adapters))
        for feature in Feature:
            setattr(offer, feature, model.core.offers(feature))
        if offer.tokens and vocabulary.codec:
            offer.text, offer.chat = True, vocabulary.codec.chats
            offer.tools = vocabulary.codec.takes_tools
    return offer


def describe(manager: RequestManager, max_requests: int) -> pb.GetClusterResponse:
    def order(request: ServerRequest) -> tuple[int, float]:
        return manager.core_settings.urgency(request.params.priority), request.arrival_s

    most = min(max_requests, MAX_LISTED_REQUESTS)
    models = [_model(model, manager.pending(model), order, most) for model in manager.models]
    # Requests for a model that is not known yet show under the name that they gave.
    names = Counter(request.params.model for request in manager.unrouted)
    for name, waiting in names.most_common(_MAX_UNKNOWN_NAMES):
        named = (request for request in manager.unrouted if request.params.model == name)
        first = heapq.nsmallest(most, named, key=order)
        models.append(pb.ModelState(name=name, waiting=waiting, requests=map(_request, first)))
    return pb.GetClusterResponse(models=sorted(models, key=lambda model: model.name))


def _model(model: Model, pending: PendingRequests, order: _Order, most: int) -> pb.ModelState:
    core, vocabulary = model.core, model.vocabulary
    in_core = [core_request.payload for core_request in core.requests(most)] if most else []
    listed = heapq.merge(in_core, heapq.nsmallest(most, pending, key=order), key=order)
    return pb.ModelState(
        name=model.name,
        aliases=model.aliases,
        ready=core.ready,
        waiting=core.waiting + len(pending),
        running=core.running,
        preemptions=core.preemptions,
        workers=[_worker(worker) for worker in sorted(core.workers, key=lambda each: each.name)],
        requests=[_request(request) for request in list(listed)[:most]],
        policy=core.policy_name,
        context_tokens=vocabulary.context_tokens if vocabulary else 0,
        vocab_size=vocabulary.size if vocabulary else 0,
        sessions=core.sessions,
    )


def _worker(worker: Worker) -> pb.WorkerState:
    spec, pinned = worker.spec, pinned_on([worker])
    return pb.WorkerState(
        name=spec.name,
        role=_ROLE_NUMBERS[spec.role],
        health=str(worker.health),
        weights=spec.weights,
        block_tokens=spec.block_tokens,
        kv_blocks=spec.kv_blocks,
        kv_blocks_used=worker.kv.used,
        max_sequences=spec.max_sequences,
        sequences=worker.slots_used,
        batch_tokens=spec.batch_tokens,
        kv_bytes_per_token=spec.kv_bytes_per_token,
        pinned_sequences=pinned.sequences,
        pinned_kv_blocks=pinned.blocks,
        pinned_reasons=pinned.reasons,
        cached_blocks=worker.cached_blocks,
        host_cache_blocks=worker.host.kv.capacity,
        host_cached_blocks=worker.host.blocks,
    )


def _request(request: ServerRequest) -> pb.RequestState:
    core_request = request.core_request
    return pb.RequestState(
        request_id=request.params.request_id,
        tenant=request.params.tenant,
        priority=request.params.priority,
        state=str(core_request.state) if core_request else "queued",
        worker=core_request.attempt.worker.name if core_request and core_request.attempt else "",
        prompt_tokens=request.prompt_tokens,
        output_tokens=request.output_tokens,
        preemptions=core_request.preemptions if core_request else 0,
        reason=request.why_waiting(),
    )
