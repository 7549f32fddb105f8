"""SchedulerService: what clients and operators call."""

import asyncio
from array import array
from collections.abc import AsyncIterator
from time import monotonic

from grpc import StatusCode

from baton.net.protocol import STATUS_CODES
from baton.v1 import scheduler_pb2 as pb
from baton.v1.common_pb2 import StepSample
from scheduler_svc.server import checks
from scheduler_svc.server.auth.access import Access
from scheduler_svc.server.auth.batch_tokens import Claims
from scheduler_svc.server.errors import CANCELLED, STOPPING, Refusal, Status, refusal
from scheduler_svc.server.limits import MAX_DURATION_MS
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.rpc.call import Call
from scheduler_svc.server.rpc.cluster import describe, offer_of
from scheduler_svc.server.rpc.handlers import Context, bearer_key, set_status, write
from scheduler_svc.server.usage.meter import Meter
from scheduler_svc.server.workers.pool import WorkerPool


class SchedulerService:
    def __init__(
        self, manager: RequestManager, pool: WorkerPool, access: Access, meter: Meter
    ) -> None:
        self._meter = meter
        self._access = access
        self._manager = manager
        self._pool = pool
        self._calls: set[Call] = set()
        self._cleanups: set[asyncio.Task[None]] = set()

    def stop(self) -> None:
        for call in self._calls:
            call.stream.close(STOPPING)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        call = self._open("Generate", context)
        try:
            timeout_ms = min(max(context.time_remaining() or 0, 0) * 1000, MAX_DURATION_MS)
            call.start(pb.Start(request=request, timeout_ms=timeout_ms))
            call.stream.no_more_commands()
            while (message := await call.stream.next_message()) is not None:
                for response in _unpack(message):
                    if not await write(context, response):
                        return
                for ended in message.ended:
                    set_status(context, _status_of(ended))
                    return
            set_status(context, STOPPING)
        finally:
            self._close(call)

    async def GenerateMany(self, _: AsyncIterator[bytes], context: Context) -> None:
        call = self._open("GenerateMany", context)
        reader = asyncio.create_task(call.read_commands())
        try:
            while (message := await call.stream.next_message()) is not None:
                if not await write(context, message):
                    return
            if call.stream.status:
                set_status(context, call.stream.status)
        finally:
            reader.cancel()
            self._close(call)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        tenant, _ = self._access.authorize(bearer_key(context), request.tenant)
        self._manager.end(self._manager.find(tenant, request.request_id), CANCELLED)
        return pb.CancelResponse()

    async def SetPriority(
        self, request: pb.SetPriorityRequest, context: Context
    ) -> pb.SetPriorityResponse:
        key = bearer_key(context)
        tenant, priority = self._access.authorize(key, request.tenant, request.priority)
        self._manager.set_priority(self._manager.find(tenant, request.request_id), priority)
        return pb.SetPriorityResponse()

    async def EndSession(
        self, request: pb.EndSessionRequest, context: Context
    ) -> pb.EndSessionResponse:
        tenant, _ = self._access.authorize(bearer_key(context), request.tenant)
        session_id = checks.name("session_id", request.session_id, required=True)
        for model in self._manager.models:
            model.core.end_session(tenant, session_id, monotonic())
            model.plan_soon()
        return pb.EndSessionResponse()

    async def IssueBatchToken(
        self, request: pb.IssueBatchTokenRequest, context: Context
    ) -> pb.IssueBatchTokenResponse:
        claims = Claims(request.batch_id, request.tenant, request.priority)
        token, tenant = self._access.issue_batch_token(bearer_key(context), claims)
        return pb.IssueBatchTokenResponse(token=token, tenant=tenant)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        key = bearer_key(context)
        tenant, _ = self._access.authorize(key, request.tenant)
        caller = pb.Caller(tenant=tenant, weight=self._manager.core_settings.tenant(tenant).weight)
        if principal := self._access.tenant_of(key):
            caller.tenant_is_fixed = True
            caller.most_urgent_priority = principal.most_urgent_priority
        return pb.ListModelsResponse(models=map(offer_of, self._manager.models), caller=caller)

    async def GetTokenizer(
        self, request: pb.GetTokenizerRequest, _: Context
    ) -> pb.GetTokenizerResponse:
        model = self._find_model(request.model)
        if (vocabulary := model.vocabulary) is None or vocabulary.codec is None:
            why = "has no tokenizer" if vocabulary else "has had no worker yet"
            raise refusal(StatusCode.FAILED_PRECONDITION, f"model {model.name!r} {why}")
        return pb.GetTokenizerResponse(
            text_digest=vocabulary.text_digest, tokenizer=vocabulary.tokenizer
        )

    async def GetLoad(self, request: pb.GetLoadRequest, context: Context) -> pb.GetLoadResponse:
        claimed = request.priority if request.HasField("priority") else None
        _, priority = self._access.authorize(bearer_key(context), "", claimed)
        if self._manager.stopping:
            raise Refusal(STOPPING)
        load = self._find_model(request.model).core.load(priority, monotonic())
        return pb.GetLoadResponse(**load._asdict())

    async def GetCluster(self, request: pb.GetClusterRequest, _: Context) -> pb.GetClusterResponse:
        return describe(self._manager, request.max_requests)

    async def ListSteps(self, request: pb.ListStepsRequest, _: Context) -> pb.ListStepsResponse:
        steps = self._pool.find(request.worker).worker.steps
        return pb.ListStepsResponse(
            steps=[StepSample(duration_ms=s.duration_ms, **s.shape._asdict()) for s in steps]
        )

    async def DrainWorker(
        self, request: pb.DrainWorkerRequest, _: Context
    ) -> pb.DrainWorkerResponse:
        connection = self._pool.find(request.worker)
        self._pool.drain(connection)
        await connection.empty.wait()
        if self._manager.stopping:
            raise Refusal(STOPPING)
        if connection.status and not connection.drained:
            raise refusal(
                StatusCode.ABORTED,
                f"worker {connection.name!r} was lost before it was drained "
                f"({connection.status.message}); its requests go on elsewhere, as after a death",
            )
        return pb.DrainWorkerResponse()

    def _find_model(self, name: str) -> Model:
        models = self._manager.models
        if not models:
            raise refusal(StatusCode.NOT_FOUND, "no model is known yet, as no worker has joined")
        return models.with_adapter(checks.name("model", name)) or models.find(name)

    def _open(self, method: str, context: Context) -> Call:
        if self._manager.stopping:
            raise Refusal(STOPPING)
        call = Call(method, context, self._manager, self._access, self._meter)
        self._calls.add(call)
        return call

    def _close(self, call: Call) -> None:
        self._calls.discard(call)
        if call.stream.requests:
            # In a task of its own, because gRPC may cancel the handler's at any moment.
            cleanup = asyncio.create_task(call.abort())
            self._cleanups.add(cleanup)
            cleanup.add_done_callback(self._cleanups.discard)


def _status_of(ended: pb.Ended) -> Status:
    return Status(
        STATUS_CODES[ended.code],
        ended.message,
        retry_after_ms=ended.retry_after_ms,
        rate_limits=ended.rate_limits if ended.HasField("rate_limits") else None,
    )


def _first_response(accepted: pb.Accepted) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        request_id=accepted.request_id,
        trace_id=accepted.trace_id,
        seed=accepted.seed,
        rate_limits=accepted.rate_limits if accepted.HasField("rate_limits") else None,
    )


def _unpack(message: pb.GenerateManyResponse) -> list[pb.GenerateResponse]:
    """The output of a call's only request, as Generate gives it."""
    responses = [_first_response(accepted) for accepted in message.accepted]
    packed = array("i", b"".join(run.token_ids for run in message.runs))
    token_ids = [*packed, *message.token_ids]
    response = pb.GenerateResponse(token_ids=token_ids, text="".join(message.texts))
    for began in message.began:
        response.weights = began.weights
    for extra in message.extras:
        response.logprobs.extend(extra.logprobs)
        response.reasoning += extra.reasoning
        response.tool_calls.extend(extra.tool_calls)
        if extra.HasField("reply"):
            response.reply.CopyFrom(extra.reply)
    for ended in message.ended:
        if ended.finish_reason:
            response.finish_reason = ended.finish_reason
            response.usage.CopyFrom(ended.usage)
    has_output = token_ids or message.handles or message.extras or response.finish_reason
    return [*responses, response] if has_output else responses
