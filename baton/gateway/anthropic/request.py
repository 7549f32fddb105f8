"""Translates a Messages request into a Chat Completions request."""

from typing import Any, NamedTuple

from baton.gateway.anthropic.conversation import read_messages
from baton.gateway.anthropic.objects import Object
from baton.gateway.anthropic.tools import Tools
from baton.gateway.http import fields
from baton.gateway.http.errors import invalid
from baton.gateway.http.fields import Json
from baton.gateway.pipeline.api import Translation
from baton.gateway.reading.grammar import GRAMMAR_FIELDS
from baton.gateway.reading.known import PENALTIES
from baton.v1.scheduler_pb2 import ModelOffer

_THINKING_TYPES = ("enabled", "adaptive", "between_tools", "disabled")
_DISPLAYS = ("summarized", "omitted", "updates", "titles")
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
# Anthropic's, and then Baton's own. Each means the same in Chat Completions.
_COPIED = (
    *("stream", "temperature", "top_p", "top_k"),
    *("seed", "min_p", "logit_bias", "stop_token_ids", "ignore_eos", "cache_salt", *PENALTIES),
)
# Any other field is ignored, since agents send new ones with most of their releases.
_REFUSED = {
    "container": "Baton runs no hosted tools",
    "mcp_servers": "Baton runs no hosted tools, so connect the client to them",
    "thread": "Baton stores no conversations, so send the whole one",
    "compaction": "ask the model for a summary in a message",
    "stop": "this API calls it stop_sequences",
    "reasoning_effort": "this API calls it output_config.effort",
    "logprobs": "a message has no place for them, so call /v1/chat/completions",
    "n": "a message has one answer",
} | dict.fromkeys(GRAMMAR_FIELDS, "this API takes a schema as output_config.format")


class Notes(NamedTuple):
    """What the reply depends on."""

    max_tokens: int
    hides_thinking: bool


def translate(body: Json, offer: ModelOffer | None) -> Translation:
    max_tokens = fields.integer(body, "max_tokens", 0)
    if max_tokens is None:
        raise invalid("max_tokens", "is required")
    request = Object(body)
    chat = _prompt(request, offer) | _output_format(request)
    chat |= {name: body[name] for name in _COPIED if request.has(name)}
    chat["max_tokens"] = max_tokens or 1  # 0 only warms the cache, and the token is left out
    if request.has("stop_sequences"):
        if not fields.is_list_of(str, body["stop_sequences"]):
            raise invalid("stop_sequences", "must be a list of strings")
        chat["stop"] = body["stop_sequences"]
    display = request.child("thinking", {}).one_of("display", _DISPLAYS, "summarized")
    return Translation(chat, Notes(max_tokens, display != "summarized"), fit_max_tokens=True)


def translate_for_counting(body: Json, offer: ModelOffer | None) -> Translation:
    return Translation(_prompt(Object(body), offer))


def _prompt(request: Object, offer: ModelOffer | None) -> dict[str, Any]:
    """The fields that decide the prompt's tokens."""
    for name, reason in _REFUSED.items():
        if (value := request.get(name)) and (name, value) != ("n", 1):
            raise request.unsupported(name, reason)
    tools = Tools(request)
    messages = read_messages(request, tools, takes_media=offer is None or offer.passthrough)
    chat = {"messages": messages} | tools.fields(request.child("tool_choice", {"type": "auto"}))
    if messages[-1]["role"] == "assistant":
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat | _reasoning(request)


def _reasoning(request: Object) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    effort = _effort(request)
    if request.has("thinking"):
        thinks = request.child("thinking").one_of("type", _THINKING_TYPES) != "disabled"
        variables = {"enable_thinking": thinks, "thinking": thinks}  # Qwen's name, and DeepSeek's
        effort = effort if thinks else ""
    variables |= request.child("chat_template_kwargs", {}).fields
    given = {"chat_template_kwargs": variables, "reasoning_effort": effort}
    return {name: value for name, value in given.items() if value}


def _effort(request: Object) -> str:
    """A system message may change it, and the last one counts."""
    effort = ""
    for holder in (request, *request.children("messages")):
        if holder.has("output_config"):
            effort = holder.child("output_config").one_of("effort", _EFFORTS, effort)
    return effort


def _output_format(request: Object) -> dict[str, Any]:
    """`output_format` is its name from the beta."""
    places = ((request.child("output_config", {}), "format"), (request, "output_format"))
    for holder, name in places:
        if holder.has(name):
            given = holder.child(name)
            given.one_of("type", ["json_schema"])
            schema = {"name": "output", "schema": given.child("schema").fields, "strict": True}
            return {"response_format": {"type": "json_schema", "json_schema": schema}}
    return {}
