"""A gRPC server whose side of GenerateMany is played by the test."""

import asyncio

import grpc

from baton.net.channels import SERVER_OPTIONS
from baton.v1 import scheduler_pb2 as pb
from baton.v1 import scheduler_pb2_grpc
from baton_cli.local.machine import reserve_port


class ScriptedScheduler(scheduler_pb2_grpc.SchedulerServiceServicer):
    def __init__(self):
        self.address = f"127.0.0.1:{reserve_port('127.0.0.1', 0)}"
        self.starts, self.credits, self.cancels = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        self.calls = 0
        self.metadata = {}
        self.offers = []
        self.finishes = asyncio.Queue()
        self._tokenizers = {}

    def offer_text(self, model, digest, tokenizer):
        """From now on, a front end can do this model's text work."""
        (offer,) = (offer for offer in self.offers if offer.name == model)
        offer.text_digest, offer.vocab_size = digest, 256
        data = tokenizer.SerializeToString()
        self._tokenizers[model] = pb.GetTokenizerResponse(text_digest=digest, tokenizer=data)

    async def start(self):
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        scheduler_pb2_grpc.add_SchedulerServiceServicer_to_server(self, self._server)
        self._server.add_insecure_port(self.address)
        await self._server.start()

    async def stop(self):
        await self._server.stop(None)

    async def accept(self):
        start = await self.starts.get()
        self.send(accepted=[pb.Accepted(handle=start.handle, trace_id="ab" * 16)])
        return start

    def send(self, **fields):
        self._outbox.put_nowait(pb.GenerateManyResponse(**fields))

    def emit(self, start, token_ids, text, **more):
        counts = [len(token_ids)]
        self.send(
            handles=[start.handle], token_counts=counts, token_ids=token_ids, texts=[text], **more
        )

    def reply(self, start, data, **head):
        self.send(extras=[pb.Extra(handle=start.handle, reply={"data": data, **head})])

    def end(self, start, code=grpc.StatusCode.OK, **fields):
        self.send(ended=[pb.Ended(handle=start.handle, code=code.value[0], **fields)])

    def abort(self, code, message):
        self._outbox.put_nowait((code, message))

    async def GenerateMany(self, commands, context):
        self.calls += 1
        self.metadata = dict(context.invocation_metadata())
        outbox = self._outbox = asyncio.Queue()
        reader = asyncio.create_task(self._read(commands))
        try:
            while not isinstance(item := await outbox.get(), tuple):
                await context.write(item)
            await context.abort(*item)
        finally:
            reader.cancel()

    async def SetPriority(self, request, context):
        return pb.SetPriorityResponse()

    async def Cancel(self, request, context):
        hint = (("retry-after-ms", "250"),)
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy", hint)

    async def ListModels(self, request, context):
        self.metadata = dict(context.invocation_metadata())
        caller = pb.Caller(tenant=request.tenant, weight=1) if self._tokenizers else None
        return pb.ListModelsResponse(models=self.offers, caller=caller)

    async def GetTokenizer(self, request, context):
        return self._tokenizers[request.model]

    async def GetCluster(self, request, context):
        ready = pb.ModelState(name="ready", aliases=["alias"], ready=True)
        return pb.GetClusterResponse(models=[ready, pb.ModelState(name="loading")])

    async def _read(self, commands):
        async for message in commands:
            for name in ("starts", "credits", "cancels", "finishes"):
                for item in getattr(message, name):
                    getattr(self, name).put_nowait(item)
