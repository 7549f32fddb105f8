"""Finds what a request asks for that Baton's own workers cannot give.

Such a request goes to a server that reads it for itself, or is refused. A field is never just
dropped, unless it is listed here as one that cannot change the answer.
"""

from collections.abc import Iterator
from typing import Any

from baton.gateway.http.errors import ApiError, shortened
from baton.gateway.http.fields import Json
from baton.gateway.http.scheduling import BATON_FIELDS
from baton.v1.scheduler_pb2 import ModelOffer

_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
_SUPPORTED = {
    *BATON_FIELDS,
    *_PENALTIES,
    *("model", "n", "stream", "stream_options", "logprobs", "max_tokens", "max_completion_tokens"),
    *("temperature", "top_k", "top_p", "seed", "stop", "stop_token_ids", "ignore_eos"),
}
_IGNORED = {
    *("user", "safety_identifier", "metadata", "store", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_CHAT_FIELDS = frozenset({*_SUPPORTED, *_IGNORED, "messages", "top_logprobs"})
_COMPLETION_FIELDS = frozenset({*_SUPPORTED, *_IGNORED, "prompt"})

# Values that ask for nothing, which many clients send as their defaults. A `reasoning_effort` of
# "none" is not among them: it stops a model such as Qwen3 from thinking.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}


def first_unsupported(body: Json, chat: bool, offer: ModelOffer | None) -> str | None:
    """The name of a field, if any. What is merely malformed is left to whoever reads it."""
    known = _CHAT_FIELDS if chat else _COMPLETION_FIELDS
    for name in body:  # a large value is parsed only if it is looked at
        if name not in known and body[name] not in (None, *_NO_OP_VALUES.get(name, ())):
            return shortened(name)
    if chat and (name_in_chat := next(_in_messages(body.get("messages")), None)):
        return name_in_chat
    return next(_not_offered(body, chat, offer), None) if offer else None


def unsupported_error(body: Json, chat: bool, offer: ModelOffer) -> ApiError:
    """For a body with an unsupported field, when there is no server to pass it to."""
    name = first_unsupported(body, chat, offer) or ""
    if not offer.tokens:
        message = "this model's workers take requests only at their own API, so call one of them"
        return ApiError(400, "unsupported_parameter", message, param="model")
    if name == ("prompt" if chat else "messages"):
        route, wanted = ("completions", "messages") if chat else ("chat/completions", "prompt")
        message = f"{name} belongs to /v1/{route}; call that, or send {wanted}"
        return ApiError(400, "unsupported_parameter", message, param=name)
    advice = {
        "messages": "it has no chat template, so use /v1/completions",
        "prompt": "it has no tokenizer, so send token ids",
    }.get(name, "leave it out, or serve the model with `baton engine`, which passes it on")
    message = f"{name} is not supported by this model's workers; {advice}"
    return ApiError(400, "unsupported_parameter", message, param=name.partition("=")[0])


def _in_messages(messages: object) -> Iterator[str]:
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        if not isinstance(message, dict):
            continue
        if message.get("role") in ("tool", "function"):
            yield f"messages[{index}].role={message['role']}"
        for name, value in message.items():
            if name not in ("role", "content") and value not in (None, "", []):
                yield f"messages[{index}].{shortened(name)}"
        content = message.get("content")
        for at, part in enumerate(content if isinstance(content, list) else ()):
            kind = part.get("type") if isinstance(part, dict) else None
            if isinstance(kind, str) and kind != "text":
                yield f"messages[{index}].content[{at}].{shortened(kind)}"


def _not_offered(body: Json, chat: bool, offer: ModelOffer) -> Iterator[str]:
    prompt = body.get("prompt")
    if body.get("model") in list(offer.adapters):
        yield "model"
    if chat and not offer.chat:
        yield "messages"
    if not chat and not offer.text:
        first = prompt[0] if isinstance(prompt, list) and prompt else prompt
        # Token ids alone would be answered with no text, which a server can do better than.
        if isinstance(first, str) or offer.passthrough or not offer.tokens:
            yield "prompt"
    logprobs = body.get("logprobs")
    if not offer.logprobs and logprobs is not None and logprobs is not False:
        yield "logprobs"
    if not offer.penalties:
        yield from (name for name, off in _PENALTIES.items() if body.get(name) not in (None, off))
