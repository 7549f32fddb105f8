"""One request in one cell, from its body to its reply."""

from array import array
from functools import partial
from typing import NamedTuple

from aiohttp import web
from grpc import StatusCode

from baton.client import BatonError, FrontEnd, RequestOptions
from baton.gateway.cells.route import Route
from baton.gateway.http.bodies import Body
from baton.gateway.http.context import BaseContext
from baton.gateway.http.errors import invalid
from baton.gateway.http.limits import RequestLimiter
from baton.gateway.pipeline.api import Api, Serializer, SerializerArgs, Translation
from baton.gateway.pipeline.generation import generate_full, generate_stream
from baton.gateway.pipeline.prompts import PromptTokenizer
from baton.gateway.pipeline.readers import Reader
from baton.gateway.pipeline.relay import relay_reply
from baton.gateway.pipeline.server_stream import ServerStream
from baton.gateway.reading.passthrough import PassedRequest
from baton.gateway.reading.request import CompletionRequest, Prompt
from baton.gateway.reading.unsupported import Target
from baton.gateway.reading.ways import CHAT_PATH
from baton.gateway.text.streams import AnswerStream, SchedulerStream
from baton.gateway.text.tokenizers import Tokenizers
from baton.net.protocol import EMBEDDINGS_PATH, printable
from baton.text.lanes import BYTES_PER_TOKEN, Share
from baton.text.prompts import InvalidField, PromptRejected
from baton.v1.scheduler_pb2 import Chat, Choice, FrontEndStops, ModelOffer

# A rolling update can change a model's template more than once while a request waits.
_TRIES_WITH_TOKENS = 3


class Call(NamedTuple):
    """What is known of a request before it has a cell."""

    context: BaseContext
    api: Api
    body: Body
    options: RequestOptions  # its model, its key, and how it is scheduled
    service_tier: str
    pass_tools: bool
    default_seed: int | None


class Completion:
    """Its methods raise ApiError and BatonError."""

    def __init__(
        self,
        call: Call,
        route: Route,
        share: Share | None,
        limiter: RequestLimiter,
        tokenizers: Tokenizers,
    ) -> None:
        """With no `share` its tenant is not known, so its text goes to the scheduler."""
        self._call, self._context, self._options = call, call.context, call.options
        self._route = route
        self._knows_caller, self._share = share is not None, share or Share()
        self._limiter = limiter
        self._tokenizers = tokenizers
        self.model, self._key = call.options["model"] or "", call.options["api_key"] or ""

    async def find_offer(self) -> ModelOffer | None:
        return await self._route.cell.catalog.find_fresh(self._key, self.model)

    async def answer(self) -> web.StreamResponse:
        catalog = self._route.cell.catalog
        offer, tries = await self.find_offer(), 0
        while True:
            tries += 1
            tokenizer = await self._tokenizer(offer) if tries <= _TRIES_WITH_TOKENS else None
            try:
                return await self._try(offer, tokenizer)
            except BatonError as error:
                stale = error.code is StatusCode.FAILED_PRECONDITION
                refused = stale or error.code is StatusCode.INVALID_ARGUMENT
                if not refused or self._context.has_output or tries > _TRIES_WITH_TOKENS:
                    raise
                # What the model offers may have become known, or changed, while it waited.
                newer = await catalog.find_after_join(self._key, self.model)
                if not (stale or await self._differs(offer, newer)):
                    raise
            self._route.cancel_streams()
            offer = newer

    async def count_tokens(self) -> int:
        """Exact if the gateway can tokenize it, and otherwise an estimate."""
        offer = await self.find_offer()
        tokenizer, reader = await self._tokenizer(offer), self._reader(offer)
        # Who could apply its grammar makes no difference to its prompt.
        able = ModelOffer(grammar=True, logit_filters=True, logprobs=True, penalties=True)
        able.MergeFrom(offer or ModelOffer())
        reader = reader._replace(target=Target(offer and able, reader.target.parses, False))
        try:
            request, translation = await self._call.body.read(reader.read, self._share)
            if tokenizer is None or isinstance(request, PassedRequest):
                return await self._call.body.read(reader.estimate_tokens, self._share)
            if translation.truncates:
                return len((await tokenizer.truncate(request, 1)).token_ids)
            return len((await tokenizer.tokenize_whole(request)).token_ids)
        except InvalidField as error:
            raise _refusal(error) from None

    async def _differs(self, old: ModelOffer | None, new: ModelOffer | None) -> bool:
        """Whether the request would now be served in another way."""
        if new is None or new == old:
            return False
        if old and old.text_digest and _tokenizing(old) != _tokenizing(new):
            return True
        read = self._call.body.read
        was = await read(self._reader(old).way, self._share)
        return was != await read(self._reader(new).way, self._share)

    def _reader(self, offer: ModelOffer | None) -> Reader:
        # Release 0.1.0, which takes no Chat, also never says who a caller is.
        parses = offer.parses if offer else self._knows_caller
        api, target = self._call.api, Target(offer, parses, self._call.pass_tools)
        return Reader(api.path, api.translate, target, self._call.default_seed)

    async def _tokenizer(self, offer: ModelOffer | None) -> PromptTokenizer | None:
        if not (offer and self._knows_caller) or self._call.api.path == EMBEDDINGS_PATH:
            return None
        text = await self._tokenizers.find(offer, self._route.cell.client, self._key)
        caches = "batch_id" not in self._options  # a batch would push out every conversation
        return PromptTokenizer(text, offer, self._share, caches) if text else None

    async def _try(
        self, offer: ModelOffer | None, tokenizer: PromptTokenizer | None
    ) -> web.StreamResponse:
        context, reader, read = self._context, self._reader(offer), self._call.body.read
        context.model = offer.name if offer else ""
        try:
            request, translation = await read(reader.read, self._share)
            if isinstance(request, CompletionRequest):
                try:
                    return await self._generate(request, translation, tokenizer)
                except PromptRejected:
                    if not (request.extension and offer and offer.passthrough):
                        raise
                # The server may render what the template alone does not.
                passing = partial(reader.read_for_server, request.extension)
                request, translation = await read(passing, self._share)
        except InvalidField as error:
            raise _refusal(error) from None
        assert isinstance(request, PassedRequest)
        return await self._pass(request, translation)

    async def _pass(self, request: PassedRequest, translation: Translation) -> web.StreamResponse:
        context = self._context
        stream = self._route.generate(None, self._options | request.options())
        if self._call.api.translate is None:
            return await relay_reply(context, stream)
        streams = [ServerStream(stream, request.prompt_tokens)]
        serializer = self._serializer(translation, None)
        if request.whole:
            return await generate_full(context, streams, serializer)
        return await generate_stream(context.connected(), streams, serializer, pipes=False)

    async def _generate(
        self,
        request: CompletionRequest,
        translation: Translation,
        tokenizer: PromptTokenizer | None,
    ) -> web.StreamResponse:
        context, shared = self._context, request.options | self._options
        self._limiter.reserve_choices(context, len(request.prompts), request.n, shared)
        shown = await _with_text_prompts(request, tokenizer) if request.form.echo else request
        serializer = self._serializer(translation, shown)
        if tokenizer:
            streams = await self._send_tokens(request, translation, tokenizer)
        else:
            choices = [each | self._options for each in self._choices(request)]
            streams = [self._send(prompt, each) for prompt in request.prompts for each in choices]
        if not request.stream:
            return await generate_full(context, streams, serializer)
        pipes = request.options.get("logprobs") is None
        return await generate_stream(context.connected(), streams, serializer, pipes=pipes)

    def _serializer(
        self, translation: Translation, request: CompletionRequest | None
    ) -> Serializer:
        call, model = self._call, self.model or self._context.model
        assert call.api.serializer is not None
        args = SerializerArgs(call.context.id, model, translation.notes, call.service_tier, request)
        return call.api.serializer(args)

    async def _send_tokens(
        self, request: CompletionRequest, translation: Translation, tokenizer: PromptTokenizer
    ) -> list[AnswerStream]:
        offer, max_tokens = tokenizer.offer, request.options["max_tokens"]
        if translation.truncates:
            room = 1 if translation.fit_max_tokens else max_tokens or 1
            prompts = [await tokenizer.truncate(request, room)]
        else:
            prompts = await tokenizer.tokenize(request)
        for prompt in prompts:
            tokenizer.check_length(prompt.token_ids, max_tokens)
        may_finish = bool(request.options["stop"])
        front_end = FrontEnd(offer.text_digest, self._call.api.path == CHAT_PATH, may_finish)
        streams: list[AnswerStream] = []
        for prompt in prompts:
            options = self._options | {"front_end": front_end, "stop": None}
            options["grammar"] = prompt.grammar
            if stop := request.options["stop"]:
                markers = prompt.output.markers if prompt.output else ()
                options["front_end_stops"] = FrontEndStops(stop=stop, markers=markers)
            left = offer.context_tokens - len(prompt.token_ids)
            if translation.fit_max_tokens and (max_tokens or 0) >= left:
                options["max_tokens"] = None
            for choice in self._choices(request):
                stream = self._route.generate(prompt.token_ids, choice | options)
                streams.append(tokenizer.text.read(stream, prompt, offer, choice))
        return streams

    def _choices(self, request: CompletionRequest) -> list[RequestOptions]:
        """Their group has usage count each prompt once, and rate limits admit all or none."""
        choices = request.choices()
        if len(choices) * len(request.prompts) > 1:
            for index, options in enumerate(choices):
                options["choice"] = Choice(group=self._context.id, index=index)
        return choices

    def _send(self, prompt: Prompt, options: RequestOptions) -> AnswerStream:
        if isinstance(prompt, Chat):
            stream = self._route.generate(None, options | {"chat": prompt})
        elif isinstance(prompt, tuple):
            messages = [message._asdict() for message in prompt]
            stream = self._route.generate(None, options | {"messages": messages})
        else:
            stream = self._route.generate(prompt, options)
        return SchedulerStream(stream, self._context.body_bytes // BYTES_PER_TOKEN)


async def _with_text_prompts(
    request: CompletionRequest, tokenizer: PromptTokenizer | None
) -> CompletionRequest:
    if tokenizer:
        return request._replace(prompts=[await tokenizer.spell(each) for each in request.prompts])
    if any(isinstance(prompt, array) for prompt in request.prompts):
        raise invalid("echo", "of token ids needs the model's tokenizer, and there is none yet")
    return request


def _refusal(error: InvalidField) -> BatonError:
    """As a scheduler would have refused it."""
    return BatonError(StatusCode.INVALID_ARGUMENT, printable(str(error)))


def _tokenizing(offer: ModelOffer) -> tuple[str, int, int]:
    return offer.text_digest, offer.context_tokens, offer.vocab_size
