"""Which chats a server can render, continue from tokens and parse, with the same result.

The gateway chooses by this rule, and `baton engine` refuses by it.
"""

from collections.abc import Mapping

# These mean the same when the answer so far has become part of the prompt. A field that is not
# known may not, so it is an obstacle.
_FIELDS = {
    "add_generation_prompt", "add_special_tokens", "allowed_token_ids", "cache_salt",
    "chat_template", "chat_template_kwargs", "continue_final_message", "documents",
    "frequency_penalty", "ignore_eos", "logit_bias", "max_completion_tokens", "max_tokens",
    "messages", "metadata", "min_p", "min_tokens", "model", "presence_penalty", "priority",
    "prompt_cache_key", "prompt_cache_retention", "reasoning_effort", "repetition_penalty",
    "safety_identifier", "seed", "service_tier", "skip_special_tokens",
    "spaces_between_special_tokens", "stop_token_ids", "store", "stream", "stream_options",
    "temperature", "tools", "top_k", "top_p", "user", "verbosity",
}  # fmt: skip
# These are harmless only with such a value. vLLM holds a model to one call with a grammar.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "echo": (False,),
    "include_reasoning": (True,),
    "logprobs": (False,),
    "n": (1,),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "stop": ([],),
    "structured_outputs": (),
    "tool_choice": ("auto", "none"),
    "top_logprobs": (0,),
}


def obstacle(body: Mapping[str, object]) -> str:
    """What keeps a Chat Completions body from being resumed, or "". It quotes nothing of it."""
    for name, value in body.items():
        if value is not None and name not in _FIELDS and value not in _HARMLESS.get(name, ()):
            return name if name in _HARMLESS else "a field of the server's own"
    if any(_is_strict(tool) for tool in _objects(body.get("tools"))):
        return "a strict tool"
    for message in _objects(body.get("messages")):
        if any(part.get("type") != "text" for part in _objects(message.get("content"))):
            return "content that is not text"
    return ""


def _is_strict(tool: Mapping[str, object]) -> bool:
    function = tool.get("function")
    return isinstance(function, dict) and bool(function.get("strict"))


def _objects(value: object) -> list[Mapping[str, object]]:
    """A body of the wrong form is left for the server to refuse."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
