"""The answer to GetCluster."""

import heapq
from collections import Counter
from collections.abc import Iterable

from baton.v1 import scheduler_pb2 as pb
from scheduler_svc.core.worker import Worker
from scheduler_svc.server.desk import Desk
from scheduler_svc.server.hello import ROLES
from scheduler_svc.server.job import Job
from scheduler_svc.server.limits import MAX_LISTED_REQUESTS
from scheduler_svc.server.model import Model

_ROLE_NUMBERS = {role: number for number, role in ROLES.items()}
_MAX_UNKNOWN_NAMES = 16


def describe(desk: Desk, max_requests: int) -> pb.GetClusterResponse:
    most = min(max_requests, MAX_LISTED_REQUESTS)
    models = [_model(desk, model, most) for model in desk.models]
    # Requests for a model that is not known yet show under the name that they gave.
    names = Counter(job.ask.model for job in desk.strays)
    for name, waiting in names.most_common(_MAX_UNKNOWN_NAMES):
        jobs = _first(desk, (job for job in desk.strays if job.ask.model == name), most)
        models.append(pb.ModelState(name=name, waiting=waiting, requests=map(_request, jobs)))
    return pb.GetClusterResponse(models=sorted(models, key=lambda model: model.name))


def _model(desk: Desk, model: Model, most: int) -> pb.ModelState:
    core, vocabulary = model.core, model.vocabulary
    jobs = [request.payload for request in core.requests(most)] if most else []
    in_lobby = _first(desk, model.lobby, most)
    listed = heapq.merge(jobs, in_lobby, key=lambda job: _order(desk, job))
    return pb.ModelState(
        name=model.name,
        aliases=model.aliases,
        ready=core.ready,
        waiting=core.waiting + len(model.lobby),
        running=core.running,
        preemptions=core.preemptions,
        workers=[_worker(worker) for worker in sorted(core.workers, key=lambda each: each.name)],
        requests=[_request(job) for job in list(listed)[:most]],
        policy=core.policy_name,
        context_tokens=vocabulary.context_tokens if vocabulary else 0,
        vocab_size=vocabulary.size if vocabulary else 0,
    )


def _first(desk: Desk, jobs: Iterable[Job], most: int) -> list[Job]:
    return heapq.nsmallest(most, jobs, key=lambda job: _order(desk, job))


def _order(desk: Desk, job: Job) -> tuple[int, float]:
    return desk.core_settings.urgency(job.ask.priority), job.arrival_s


def _worker(worker: Worker) -> pb.WorkerState:
    spec = worker.spec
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
    )


def _request(job: Job) -> pb.RequestState:
    request = job.request
    return pb.RequestState(
        request_id=job.ask.request_id,
        tenant=job.ask.tenant,
        priority=job.ask.priority,
        state=str(request.state) if request else "queued",
        worker=request.attempt.worker.name if request and request.attempt else "",
        prompt_tokens=job.prompt_tokens,
        output_tokens=job.output_tokens,
        preemptions=request.preemptions if request else 0,
        reason=job.why_waiting(),
    )
