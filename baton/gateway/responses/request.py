"""Translates the body of a Responses request into one of Chat Completions."""

from typing import Any, NamedTuple

from baton.gateway.http import fields
from baton.gateway.http.errors import ApiError, invalid, shortened
from baton.gateway.http.fields import Json
from baton.gateway.http.scheduling import BATON_FIELDS
from baton.gateway.http.sse import dumps
from baton.gateway.pipeline.api import Translation
from baton.gateway.responses import transcript
from baton.gateway.responses.items import Message, read_messages
from baton.gateway.responses.shapes import SEND_OR_CHAIN, Node, without_nulls
from baton.gateway.responses.tools import Toolbox, ToolName
from baton.v1.scheduler_pb2 import ModelOffer

_MAX_TOP_LOGPROBS = 20
_MAX_ECHOED_CHARS = 2**21

_LOGPROBS = "message.output_text.logprobs"
# Reasoning is always encoded, and the rest are of items that no response here has.
_INCLUDABLE = (
    *(_LOGPROBS, "reasoning.encrypted_content", "message.input_image.image_url"),
    *("file_search_call.results", "web_search_call.results", "web_search_call.action.sources"),
    *("computer_call_output.output.image_url", "code_interpreter_call.outputs"),
)
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SUMMARIES = ("auto", "concise", "detailed")

_LABELS = ("prompt_cache_key", "safety_identifier", "user")  # a response shows them, and no more
_OWN_FIELDS = {
    *BATON_FIELDS,
    *_LABELS,
    *("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text"),
    *("reasoning", "include", "top_logprobs", "max_output_tokens", "truncation", "metadata"),
    *("store", "previous_response_id"),
    # These cannot change the answer.
    *("stream_options", "max_tool_calls", "prompt_cache_options", "client_metadata"),
    *("prompt_cache_retention", "background_options", "storage_routing", "access_programs"),
    *("image", "personality"),
}
_REFUSED = {
    "conversation": SEND_OR_CHAIN,
    "background": "wait for the response, stream it, or send it in a batch",
    "prompt": "Baton stores no prompts, so send instructions",
    "context_management": 'Baton does not compact, but truncation "auto" drops old turns',
    "moderation": "Baton has no model for it",
    "n": "a response has one answer",
} | {
    name: f"it belongs to /v1/chat/completions, and here it is {own_name}"
    for name, own_name in {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
        "response_format": "text.format",
        "verbosity": "text.verbosity",
        "reasoning_effort": "reasoning.effort",
        "logprobs": f'include: ["{_LOGPROBS}"]',
        "functions": "tools",
        "function_call": "tool_choice",
    }.items()
}


class Notes(NamedTuple):
    """What the serializer needs to know of a request."""

    echoed_json: str  # an object, of the fields that a response repeats
    tools: dict[str, ToolName]
    wants_summary: bool
    input_lines: bytes  # its own items, if it is to be stored


class Storing(NamedTuple):
    """What a request asks of the database."""

    store: bool | None  # None: if it can be
    previous_id: str


def read_storing(given: Json) -> Storing:
    body = Node(given)
    return Storing(body.optional_flag("store"), body.text("previous_response_id", ""))


def translate(
    given: Json, offer: ModelOffer | None, history: bytes = b"", stores: bool = False
) -> Translation:
    """Raises ApiError. A field that is not known here, such as `top_k`, is the pipeline's.

    `history` is the transcript of the turns that come before its input.
    """
    body = Node(given)
    _refuse_unsupported(body)
    toolbox = Toolbox(has_grammars=bool(offer and offer.grammar))
    echoed = _read_settings(body)
    echoed["tools"] = toolbox.add_all(body)
    earlier = transcript.read_items(history)
    messages = read_messages(body, earlier, toolbox, offer is None or offer.passthrough)
    if echoed["reasoning"].get("context") == "current_turn":
        _drop_earlier_reasoning(messages)
    choice = toolbox.read_choice(body)
    echoed["tool_choice"] = body.get("tool_choice") or "auto"
    chat = {name: given[name] for name in given if name not in _OWN_FIELDS and name not in _REFUSED}
    chat |= {"messages": messages} | _chat_settings(echoed, _wants_logprobs(body))
    if toolbox.functions:
        chat["tools"] = toolbox.functions
        chat["tool_choice"] = None if choice == "auto" else choice
        chat["parallel_tool_calls"] = None if echoed["parallel_tool_calls"] else False
    lines = _input_lines(body, earlier) if stores else b""
    notes = Notes(_to_json(echoed), toolbox.names, bool(echoed["reasoning"]["summary"]), lines)
    truncates = echoed["truncation"] == "auto"
    return Translation(without_nulls(chat), notes, fit_max_tokens=True, truncates=truncates)


def _refuse_unsupported(body: Node) -> None:
    for name, advice in _REFUSED.items():
        if (value := body.get(name)) and (name, value) != ("n", 1):
            raise body.unsupported(name, advice)
    if (options := body.child("prompt_cache_options", {})).flag("prewarm"):
        raise options.unsupported("prewarm", "set max_output_tokens to 1, which caches the prompt")


def _read_settings(body: Node) -> dict[str, Any]:
    """As a response shows them."""
    return {name: body.optional_text(name) for name in ("instructions", *_LABELS)} | {
        "max_output_tokens": fields.integer(body.fields, "max_output_tokens", 1),
        "max_tool_calls": fields.integer(body.fields, "max_tool_calls", 0),
        "temperature": fields.number(body.fields, "temperature"),
        "top_p": fields.number(body.fields, "top_p"),
        "top_logprobs": fields.integer(body.fields, "top_logprobs", 0, _MAX_TOP_LOGPROBS) or 0,
        "parallel_tool_calls": body.optional_flag("parallel_tool_calls") is not False,
        "truncation": body.one_of("truncation", ("auto", "disabled"), "disabled"),
        "reasoning": _read_reasoning(body.child("reasoning", {})),
        "text": _read_text(body.child("text", {})),
        "metadata": fields.metadata(body.fields),
        "background": False,
        "previous_response_id": body.optional_text("previous_response_id") or None,
    }


def _read_reasoning(reasoning: Node) -> dict[str, Any]:
    if reasoning.get("mode") not in (None, "standard"):
        raise reasoning.unsupported("mode", "only 'standard' is")
    if reasoning.get("experimental"):
        raise reasoning.unsupported("experimental", "leave it out")
    summary_field = "summary" if reasoning.get("summary") else "generate_summary"
    return {
        "effort": reasoning.optional_choice("effort", _EFFORTS),
        "summary": reasoning.optional_choice(summary_field, _SUMMARIES),
        "context": reasoning.optional_choice("context", ("auto", "current_turn", "all_turns")),
    }


def _read_text(text: Node) -> dict[str, Any]:
    given = text.child("format", {})
    shown: dict[str, Any] = {
        "type": given.one_of("type", ("text", "json_object", "json_schema"), "text")
    }
    if shown["type"] == "json_schema":
        if given.get("schema") is None:
            raise invalid(given.path_of("schema"), "must be a JSON Schema")
        shown |= {"name": given.text("name"), "schema": given.child("schema").fields}
        shown |= {
            "description": given.optional_text("description"),
            "strict": given.optional_flag("strict"),
        }
    verbosity = text.optional_choice("verbosity", ("low", "medium", "high"))
    return without_nulls({"format": without_nulls(shown), "verbosity": verbosity})


def _wants_logprobs(body: Node) -> bool:
    include = body.get("include") or []
    if not fields.is_list_of(str, include):
        raise invalid("include", "must be a list of strings")
    for name in include:
        if name not in _INCLUDABLE:
            known = ", ".join(_INCLUDABLE)
            raise invalid("include", f"has {shortened(name)!r}, which is not one of {known}")
    return _LOGPROBS in include


def _chat_settings(settings: Json, wants_logprobs: bool) -> dict[str, Any]:
    chat = {
        "max_tokens": settings["max_output_tokens"],
        "reasoning_effort": settings["reasoning"]["effort"],
        "verbosity": settings["text"].get("verbosity"),
    }
    if wants_logprobs or settings["top_logprobs"]:
        chat |= {"logprobs": True, "top_logprobs": settings["top_logprobs"]}
    schema = dict(settings["text"]["format"])
    if (kind := schema.pop("type")) != "text":
        chat["response_format"] = without_nulls({"type": kind, "json_schema": schema or None})
    return chat


def _drop_earlier_reasoning(messages: list[Message]) -> None:
    turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
    for message in messages[: max(turns, default=0)]:
        message.pop("reasoning_content", None)


def _input_lines(body: Node, earlier: list[Json]) -> bytes:
    try:
        return transcript.input_lines(body.get("input"), earlier)
    except (ValueError, RecursionError):
        raise invalid("input", "has a number that JSON lacks, or is nested too deeply") from None


def _to_json(echoed: Json) -> str:
    """The event loop reads and writes this, and many small values would hold it up."""
    try:
        members = {name: dumps(value) for name, value in echoed.items()}
    except (ValueError, RecursionError):
        message = "a schema has a number that JSON lacks, or is nested too deeply"
        raise ApiError(400, "invalid_body", message) from None
    for name, text in members.items():
        if name != "instructions" and len(text) > _MAX_ECHOED_CHARS:
            limit = f"the limit is {_MAX_ECHOED_CHARS:,}"
            raise invalid(name, f"has {len(text):,} characters of JSON; {limit}")
    return "{" + ",".join(f'"{name}":{text}' for name, text in members.items()) + "}"
