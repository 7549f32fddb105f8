"""Finds what a request asks for that cannot be served as tokens.

Such a request goes to a server that reads it for itself, or is refused. A field is never just
dropped, unless it is listed in `known` as one that cannot change the answer.
"""

from collections.abc import Iterator
from typing import NamedTuple

from baton.gateway.http.errors import ApiError, shortened
from baton.gateway.http.fields import Json
from baton.gateway.reading import known
from baton.gateway.reading.grammar import STRUCTURED, grammar_field
from baton.gateway.reading.tools import choice_field
from baton.v1.scheduler_pb2 import ModelOffer

_PASS_IT_ON = "leave it out, or serve the model with `baton engine`, which passes it on"
_NO_PLACE = (
    "its chat template has no place for tools, or its format of calls is not known; give its "
    "workers --chat-template or --tool-format, or use a model that calls tools"
)


class Target(NamedTuple):
    """Where a request is going."""

    offer: ModelOffer | None  # None: the model has had no worker yet
    parses: bool  # the scheduler takes a Chat and the other extensions, which 0.1.0 does not
    pass_tools: bool


class Unsupported(NamedTuple):
    """A field, and what to do about it if there is no server to pass it to."""

    name: str
    advice: str = _PASS_IT_ON


def first_extension(body: Json, chat: bool) -> str | None:
    """The name of a field that asks for more than plain text, if any."""
    if name := _first_unknown(body, known.CHAT_FIELDS if chat else known.COMPLETION_FIELDS):
        return name
    return next(_in_messages(body.get("messages"), extended=False), None) if chat else None


def first_unsupported(
    body: Json, chat: bool, target: Target, extension: str | None
) -> Unsupported | None:
    """What is merely malformed is left to whoever reads it."""
    if extension and not target.parses:
        return Unsupported(extension)
    if extension and (name := next(_never_served(body, chat), None)):
        return Unsupported(name)
    if target.offer and (found := next(_not_offered(body, chat, target.offer), None)):
        return found
    return next(_extensions_not_offered(body, target), None) if extension else None


def unsupported_error(found: Unsupported, chat: bool, offer: ModelOffer) -> ApiError:
    """For when there is no server to pass it to."""
    name, param = found.name, found.name.partition("=")[0]
    if not offer.tokens and offer.embeddings:
        message, param = "this model only makes embeddings, so call /v1/embeddings", "model"
    elif not offer.tokens:
        message = "this model's workers take requests only at their own API, so call one of them"
        param = "model"
    elif name == ("prompt" if chat else "messages"):
        route, wanted = ("completions", "messages") if chat else ("chat/completions", "prompt")
        message = f"{name} belongs to /v1/{route}; call that, or send {wanted}"
    else:
        message = f"{name} is not supported by this model's workers; {found.advice}"
    return ApiError(400, "unsupported_parameter", message, param=param)


def _first_unknown(body: Json, names: frozenset[str]) -> str | None:
    for name in body:  # a large value is parsed only if it is looked at
        if name not in names and body[name] not in (None, *known.NO_OP_VALUES.get(name, ())):
            return shortened(name) or '""'
    return None


def _never_served(body: Json, chat: bool) -> Iterator[str]:
    if name := _first_unknown(body, known.ALL_CHAT_FIELDS if chat else known.ALL_COMPLETION_FIELDS):
        yield name
    if chat:
        yield from _in_messages(body.get("messages"), extended=True)
    if body.get("add_generation_prompt") is False and not body.get("continue_final_message"):
        yield "add_generation_prompt"
    if not chat and body.get("echo") and _wants_logprobs(body):  # those of the prompt
        yield "echo"
    if isinstance(structured := body.get("structured_outputs"), dict):
        others = (key for key, value in structured.items() if value and key not in STRUCTURED)
        yield from (f"structured_outputs.{shortened(key)}" for key in others)


def _in_messages(messages: object, *, extended: bool) -> Iterator[str]:
    names, parts = (
        (known.ALL_MESSAGE_FIELDS, known.ALL_PARTS)
        if extended
        else (known.MESSAGE_FIELDS, ("text",))
    )
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        if not isinstance(message, dict):
            continue
        if not extended and message.get("role") in known.TOOL_ROLES:
            yield f"messages[{index}].role={message['role']}"
        for name, value in message.items():
            if name not in names and value not in (None, "", []):
                yield f"messages[{index}].{shortened(name)}"
        content = message.get("content")
        for at, part in enumerate(content if isinstance(content, list) else ()):
            kind = part.get("type") if isinstance(part, dict) else None
            if isinstance(kind, str) and kind not in parts:
                yield f"messages[{index}].content[{at}].{shortened(kind)}"


def _not_offered(body: Json, chat: bool, offer: ModelOffer) -> Iterator[Unsupported]:
    prompt = body.get("prompt")
    if body.get("model") in list(offer.adapters):
        yield Unsupported("model")
    if chat and not offer.chat:
        yield Unsupported("messages", "it has no chat template, so use /v1/completions")
    if not chat and not offer.text:
        first = prompt[0] if isinstance(prompt, list) and prompt else prompt
        # Token ids alone would be answered with no text, which a server can do better than.
        if isinstance(first, str) or offer.passthrough or not offer.tokens:
            yield Unsupported("prompt", "it has no tokenizer, so send token ids")
    if not offer.logprobs and _wants_logprobs(body):
        yield Unsupported("logprobs")
    if not offer.penalties:
        used = (name for name, off in known.PENALTIES.items() if body.get(name) not in (None, off))
        yield from map(Unsupported, used)


def _extensions_not_offered(body: Json, target: Target) -> Iterator[Unsupported]:
    offer = target.offer
    offered = next((name for name in ("tools", "functions") if body.get(name)), None)
    callable_ = offered if body.get(choice_field(body)) != "none" else None
    if offer and not offer.grammar and (name := grammar_field(body) or (callable_ and _held(body))):
        yield Unsupported(name)
    if offer and not offer.tools:
        # With no server, it is the template's to say whether it shows past calls.
        past = _past_calls(body) if offer.passthrough else None
        if name := callable_ or past:
            yield Unsupported(name, _NO_PLACE)
    if offer and not offer.logit_filters:
        yield from (Unsupported(name) for name in ("min_p", "logit_bias") if body.get(name))
    is_passed = target.pass_tools and (offer is None or offer.passthrough)
    if is_passed and (name := offered or _past_calls(body)):
        yield Unsupported(name)


def _past_calls(body: Json) -> str | None:
    for index, message in _objects(body.get("messages")):
        if message.get("role") in known.TOOL_ROLES:
            return f"messages[{index}].role={message['role']}"
        for name in ("tool_calls", "function_call"):
            if message.get(name):
                return f"messages[{index}].{name}"
    return None


def _held(body: Json) -> str | None:
    """The name of what holds calls to a grammar, if anything does."""
    choice = body.get(name := choice_field(body))
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        choice = allowed.get("mode")
    if choice not in (None, "auto"):
        return name
    for index, tool in _objects(body.get("tools")):
        if isinstance(function := tool.get("function"), dict) and function.get("strict"):
            return f"tools[{index}].function.strict"
    strict = (index for index, each in _objects(body.get("functions")) if each.get("strict"))
    return next((f"functions[{index}].strict" for index in strict), None)


def _objects(value: object) -> Iterator[tuple[int, Json]]:
    items = enumerate(value if isinstance(value, list) else ())
    return ((index, each) for index, each in items if isinstance(each, dict))


def _wants_logprobs(body: Json) -> bool:
    return body.get("logprobs") is not None and body.get("logprobs") is not False
