"""Prompts and stop strings: their limits, and the way from text to checked token ids.

A gateway and a scheduler both call these, so a request gets the same error from either.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_128_digest

from baton.net.protocol import MAX_NAME_CHARS
from baton.text import grammars
from baton.text.cache import TenantCache
from baton.text.chat import ChatError, Message
from baton.text.chat_format import ToolsRefused
from baton.text.codec import Codec, TokenizerError, TooManyTokens
from baton.text.formats.constraints import answer_grammar
from baton.text.formats.output import OutputFormat
from baton.v1.common_pb2 import Grammar
from baton.v1.scheduler_pb2 import TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED, Chat, ToolChoice

MAX_PROMPT_TOKENS = 4_194_304
MAX_PROMPT_CHARS = 33_554_432
MAX_MESSAGES = 65_536
MAX_TOOLS = 1_024
MAX_TOOL_CALLS = 65_536
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1_024
MAX_STOP_TOKENS = 1_024

#: The answer to a Chat is parsed, and that to plain messages is not.
TextPrompt: TypeAlias = str | tuple[Message, ...] | Chat


class InvalidField(ValueError):
    """The message names the field and the limit."""


class PromptRejected(InvalidField):
    """The template or the tokenizer said why. That may quote the prompt, so keep it out of logs."""


class Tokenized(NamedTuple):
    token_ids: "array[int]"
    #: For `Sampling.grammar`: the caller's, behind any reasoning and beside any calls.
    grammar: Grammar | None = None
    #: None: all of the answer is text.
    output: OutputFormat | None = None


def tokenize(
    codec: Codec,
    prompt: TextPrompt,
    context_tokens: int,
    vocab_size: int,
    cache: TenantCache | None,
    grammar: Grammar | None = None,
) -> Tokenized:
    """A Chat must have passed `check_chat`. Slow, so not for the loop. Raises InvalidField."""
    if grammar is not None:
        check_grammar(grammar)
    token_ids, output = _encode(codec, prompt, min(context_tokens, MAX_PROMPT_TOKENS), cache)
    field = field_of(prompt)
    if not token_ids:
        raise InvalidField(f"{field} makes no tokens, and at least 1 is needed")
    check_count(field, len(token_ids), MAX_PROMPT_TOKENS, "tokens")
    check_in_vocabulary(field, token_ids, vocab_size)
    if output is None or not isinstance(prompt, Chat):
        return Tokenized(token_ids, grammar)
    if output.calls:
        digest = xxh3_128_digest(token_ids.tobytes())
        output = replace(output, prompt_digest=digest, calls_or_text=grammar is not None)
    if compiles_grammar(prompt, grammar):
        try:
            grammar = answer_grammar(prompt, output, grammar, codec.grammar_tokens)
        except grammars.GrammarError as error:
            raise PromptRejected(str(error)) from None
    return Tokenized(token_ids, grammar, output)


def _encode(
    codec: Codec, prompt: TextPrompt, most: int, cache: TenantCache | None
) -> "tuple[array[int], OutputFormat | None]":
    field = field_of(prompt)
    try:
        if isinstance(prompt, str):
            return codec.encode(prompt, most, cache), None
        if not isinstance(prompt, Chat):
            return codec.encode_chat(prompt, most, cache), None
        text, output = codec.chat_format.render(prompt)
        return codec.encode_rendered(text, most, cache), output
    except ToolsRefused as error:
        raise InvalidField(f"tools cannot be used, as {error}") from None
    except TooManyTokens:
        raise InvalidField(f"{field} has more tokens than the model's context of {most}") from None
    except ChatError as error:
        raise PromptRejected(f"messages cannot be rendered by the chat template: {error}") from None
    except TokenizerError as error:
        raise PromptRejected(f"{field} cannot be tokenized: {error}") from None


def check_grammar(grammar: Grammar) -> None:
    """Slow, so not for the loop. Raises InvalidField."""
    try:
        grammars.check(grammar)
    except grammars.GrammarError as error:
        raise PromptRejected(str(error)) from None


def compiles_grammar(prompt: object, grammar: Grammar | None) -> bool:
    """Whether `tokenize` will, given these."""
    return grammar is not None or (isinstance(prompt, Chat) and needs_grammar(prompt))


def needs_grammar(chat: Chat) -> bool:
    """Whether a grammar must hold its calls: one is forced, or a tool it may call is strict."""
    if not chat.tools or chat.tool_choice == TOOL_CHOICE_NONE:
        return False
    allowed = set(chat.allowed_tools)
    strict = (tool.strict for tool in chat.tools if not allowed or tool.name in allowed)
    return chat.tool_choice == TOOL_CHOICE_REQUIRED or any(strict)


def check_chat(chat: Chat) -> None:
    """What needs no model and is quick. Its JSON is read when it is tokenized."""
    if not chat.messages:
        raise InvalidField("messages must have at least 1 message")
    check_count("messages", len(chat.messages), MAX_MESSAGES, "messages")
    calls = 0
    for index, message in enumerate(chat.messages):
        if not message.role:
            raise InvalidField(f"messages[{index}].role must not be empty")
        if message.tool_calls:
            check_count(
                "messages", calls := calls + len(message.tool_calls), MAX_TOOL_CALLS, "calls"
            )
            if message.role != "assistant" or not all(call.name for call in message.tool_calls):
                raise InvalidField(
                    f"messages[{index}].tool_calls must be the assistant's, and each needs a name"
                )
    last = chat.messages[-1]
    if chat.continue_last and (last.role != "assistant" or last.tool_calls):
        raise InvalidField(
            "the last message must be the assistant's text, if it is to be continued"
        )
    if chat.reasoning_effort:
        check_name("reasoning_effort", chat.reasoning_effort)
    if chat.tools or chat.tool_choice or chat.allowed_tools:
        _check_tools(chat)
    check_count("messages", count_chars(chat), MAX_PROMPT_CHARS, "characters")


def _check_tools(chat: Chat) -> None:
    check_count("tools", len(chat.tools), MAX_TOOLS, "tools")
    check_count("tool_choice", len(chat.allowed_tools), MAX_TOOLS, "tools")
    names: set[str] = set()
    for index, tool in enumerate(chat.tools):
        if check_name(f"tools[{index}].name", tool.name, required=True) in names:
            raise InvalidField(f"tools[{index}].name is {tool.name!r}, as is an earlier tool's")
        names.add(tool.name)
    if chat.tool_choice not in ToolChoice.values():
        raise InvalidField(f"tool_choice cannot be {chat.tool_choice}")
    if chat.tool_choice == TOOL_CHOICE_REQUIRED and not names:
        raise InvalidField("tool_choice requires a call, and there are no tools")
    for name in chat.allowed_tools:
        if check_name("tool_choice", name) not in names:
            raise InvalidField(f"tool_choice names {name!r}, which is not among the tools")


def field_of(prompt: TextPrompt) -> str:
    return "prompt" if isinstance(prompt, str) else "messages"


def count_chars(prompt: TextPrompt) -> int:
    """For a Chat within the limit it is a little more, its bytes, which are far quicker to get."""
    if isinstance(prompt, str):
        return len(prompt)
    if not isinstance(prompt, Chat):
        return sum(len(role) + len(content) for role, content in prompt)
    if (size_bytes := prompt.ByteSize()) <= MAX_PROMPT_CHARS:
        return size_bytes
    chars = len(prompt.template_kwargs_json)
    for each in prompt.messages:
        chars += len(each.role) + len(each.content) + len(each.reasoning)
        chars += len(each.name) + len(each.tool_call_id)
        for call in each.tool_calls:
            chars += len(call.id) + len(call.name) + len(call.arguments_json)
    for tool in prompt.tools:
        chars += len(tool.name) + len(tool.description) + len(tool.parameters_json)
    return chars


def check_count(field: str, found: int, most: int, unit: str) -> None:
    if found > most:
        raise InvalidField(f"{field} has {found:,} {unit}, and the limit is {most:,}")


def check_name(field: str, value: str, *, required: bool = False) -> str:
    if required and not value:
        raise InvalidField(f"{field} must not be empty")
    check_count(field, len(value), MAX_NAME_CHARS, "characters")
    if not value.isprintable():
        raise InvalidField(f"{field} must have printable characters only, and no line breaks")
    return value


def check_stops(stops: Sequence[str]) -> None:
    check_count("sampling.stop", len(stops), MAX_STOP_STRINGS, "strings")
    for index, stop in enumerate(stops):
        if not stop:
            raise InvalidField(f"sampling.stop[{index}] must not be empty")
        check_count(f"sampling.stop[{index}]", len(stop), MAX_STOP_CHARS, "characters")


def token_array(field: str, token_ids: Sequence[int], most: int) -> "array[int]":
    """A checked copy, so that a message or a list can be freed."""
    check_count(field, len(token_ids), most, "tokens")
    if not token_ids:
        return array("i")
    values = np.asarray(token_ids, dtype=np.int32)  # many times faster than iterating
    if (lowest := values.min()) < 0:
        raise InvalidField(f"{field} has {lowest}, and a token id cannot be negative")
    return array("i", values.tobytes())[:]  # the copy has no room to grow, so it is 6% smaller


def check_in_vocabulary(field: str, token_ids: Sequence[int], vocab_size: int) -> None:
    if token_ids and (highest := np.asarray(token_ids).max()) >= vocab_size:
        message = f"{field} has {highest}, and the model's token ids are below {vocab_size}"
        raise InvalidField(message)
