"""One request for a completion, from its body to its reply."""

from array import array
from functools import partial

from aiohttp import web
from grpc import StatusCode

from baton.client import BatonError, FrontEnd, RequestOptions
from baton.gateway.cells.route import Route
from baton.gateway.http.bodies import Body
from baton.gateway.http.context import RequestContext
from baton.gateway.http.limits import RequestLimiter
from baton.gateway.openai.generation import generate_full, generate_stream
from baton.gateway.openai.passthrough import relay_reply
from baton.gateway.openai.reading import CHAT_PATH, needs_server, read_request
from baton.gateway.openai.request import CompletionRequest, Prompt
from baton.gateway.openai.serializers import ChatSerializer, CompletionSerializer
from baton.gateway.text.streams import DetokenizedStream, TextStream
from baton.gateway.text.tokenizers import ModelText, Tokenizers
from baton.net.protocol import printable
from baton.text.lanes import Share
from baton.text.prompts import InvalidField, check_in_vocabulary
from baton.v1.scheduler_pb2 import ModelOffer

# A rolling update can change a model's template more than once while a request waits.
_TRIES_WITH_TOKENS = 3
# A shorter prompt is the scheduler's to refuse, so that its metrics and `explain` know of it.
_WORTH_REFUSING_TOKENS = 2**18


class Completion:
    """Its methods raise ApiError and BatonError."""

    def __init__(
        self,
        context: RequestContext,
        route: Route,
        body: Body,
        options: RequestOptions,
        limiter: RequestLimiter,
        tokenizers: Tokenizers,
    ) -> None:
        """`options` has its model, its key, and how it is scheduled."""
        self._context = context
        self._route = route
        self._body = body
        self._options = options
        self._limiter = limiter
        self._tokenizers = tokenizers
        self._path = context.request.path
        self._model, self._key = options["model"] or "", options["api_key"] or ""

    async def answer(self, share: Share | None) -> web.StreamResponse:
        """With no `share` its tenant is not known, so its text goes to the scheduler."""
        client, catalog = self._route.cell.client, self._route.cell.catalog
        offer, tries = await catalog.find_fresh(self._key, self._model), 0
        while True:
            tries += 1
            text = None
            if offer and share and tries <= _TRIES_WITH_TOKENS:
                text = await self._tokenizers.find(offer, client, self._key)
            try:
                return await self._try(offer, text, share or Share())
            except BatonError as error:
                stale = error.code is StatusCode.FAILED_PRECONDITION
                refused = stale or error.code is StatusCode.INVALID_ARGUMENT
                if not refused or self._context.has_output or tries > _TRIES_WITH_TOKENS:
                    raise
                # What the model offers may have become known, or changed, while it waited.
                newer = await catalog.find_after_join(self._key, self._model)
                if not (stale or await self._differs(offer, newer, share or Share())):
                    raise
            self._route.cancel_streams()
            offer = newer

    async def _differs(self, old: ModelOffer | None, new: ModelOffer | None, share: Share) -> bool:
        """Whether the request would now be served in another way."""
        if new is None or new == old:
            return False
        if old and old.text_digest and _tokenizing(old) != _tokenizing(new):
            return True
        was_passed = await self._body.read(partial(needs_server, self._path, old), share)
        is_passed = await self._body.read(partial(needs_server, self._path, new), share)
        return was_passed != is_passed or (is_passed and not new.passthrough)

    async def _try(
        self, offer: ModelOffer | None, text: ModelText | None, share: Share
    ) -> web.StreamResponse:
        context = self._context
        context.model = offer.name if offer else ""
        try:
            request = await self._body.read(partial(read_request, self._path, offer), share)
            if not isinstance(request, CompletionRequest):
                return await relay_reply(
                    context, self._route.generate(None, self._options | request)
                )
            shared = request.options | self._options
            self._limiter.reserve_choices(context, len(request.prompts), request.n, shared)
            if offer and text:
                streams = await self._send_tokens(request, offer, text, share)
            else:
                streams = self._send_text(request)
        except InvalidField as error:
            raise BatonError(StatusCode.INVALID_ARGUMENT, printable(str(error))) from None
        serializer = ChatSerializer if self._path == CHAT_PATH else CompletionSerializer
        generate = generate_stream if request.stream else generate_full
        model = self._model or context.model
        return await generate(context, streams, serializer(context.id, model, request))

    async def _send_tokens(
        self, request: CompletionRequest, offer: ModelOffer, text: ModelText, share: Share
    ) -> list[TextStream]:
        prompts = [
            prompt if isinstance(prompt, array) else await text.tokenize(prompt, offer, share)
            for prompt in request.prompts
        ]
        for prompt in prompts:
            _check_length(prompt, request.options["max_tokens"], offer)
        may_finish = bool(request.options["stop"])
        front_end = FrontEnd(offer.text_digest, self._path == CHAT_PATH, may_finish)
        options = self._options | {"front_end": front_end, "stop": None}
        return [
            DetokenizedStream(
                self._route.generate(prompt, choice | options),
                text.detokenizer(prompt, offer, choice),
            )
            for prompt in prompts
            for choice in request.choices()
        ]

    def _send_text(self, request: CompletionRequest) -> list[TextStream]:
        prompts, choices = request.prompts, request.choices()
        return [self._send(prompt, each | self._options) for prompt in prompts for each in choices]

    def _send(self, prompt: Prompt, options: RequestOptions) -> TextStream:
        if not isinstance(prompt, tuple):
            return self._route.generate(prompt, options)
        messages = [message._asdict() for message in prompt]
        return self._route.generate(None, options | {"messages": messages})


def _check_length(prompt: "array[int]", max_tokens: int | None, offer: ModelOffer) -> None:
    """Refuses a hopeless prompt as the scheduler would, since sending megabytes holds up others."""
    if len(prompt) > max(offer.context_tokens, _WORTH_REFUSING_TOKENS):
        check_in_vocabulary("prompt_token_ids", prompt, offer.vocab_size)
        asked = f"max_tokens ({max_tokens})" if max_tokens else "an answer"
        raise InvalidField(
            f"the prompt ({len(prompt)} tokens) plus {asked} exceeds the model's context, which is "
            f"{offer.context_tokens} tokens: shorten the prompt or lower max_tokens"
        )


def _tokenizing(offer: ModelOffer) -> tuple[str, int, int]:
    return offer.text_digest, offer.context_tokens, offer.vocab_size
