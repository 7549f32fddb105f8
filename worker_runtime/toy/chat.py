"""How the toy model chats. With tools it follows a script, which it reads from its own tokens."""

import json
import re
from collections.abc import Iterator, Sequence

from worker_runtime.toy.arguments import ANY_LETTER, example_arguments

CHAT_TEMPLATE = (
    "{% if tools %}<|tools|>{{ '\\n' }}"
    "{% for tool in tools %}{{ (tool.function | tojson) + '\\n' }}{% endfor %}"
    "{% endif %}"
    "{% for message in messages %}"
    "{{ '<|' + message.role + '|>\\n' if tools else message.role + ': ' }}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '' if loop.first else '\\n' }}"
    '<tool_call>\n{"name": {{ call.function.name | tojson }}, '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' if tools else 'assistant: ' }}{% endif %}"
)
EOS_TOKEN_ID = 256

_TOOLS = list(b"<|tools|>\n")
_ASSISTANT = b"\n<|assistant|>\n"
_TURN = re.compile(r"\n<\|(\w+)\|>\n")
_COMMAND = re.compile(r"@(call|also|think|say) (.*?)(?= @(?:call|also|think|say) |$)", re.MULTILINE)
_QUOTED_CHARS = 200
_WILDCARD = 0xFF  # in no UTF-8 text

_Turn = tuple[str, str]  # a role, and what it says
_Command = tuple[str, str]  # a verb, and what follows it


def has_tools(token_ids: Sequence[int]) -> bool:
    return token_ids[: len(_TOOLS)] == _TOOLS


def scripted_token(token_ids: Sequence[int], draw: int) -> int | None:
    """The next token of a chat with tools. None: the answer has left the script, or ended."""
    try:
        chat, found, answer = bytes(token_ids).rpartition(_ASSISTANT)
    except ValueError:  # it has the token that ends an answer
        return None
    if not found:
        return None
    script = _script(chat.decode(errors="replace")).encode(errors="replace")
    script = script.replace(ANY_LETTER.encode(), bytes([_WILDCARD]))
    pairs = zip(script, answer, strict=False)
    if len(answer) > len(script) or any(due not in (got, _WILDCARD) for due, got in pairs):
        return None
    if len(answer) == len(script):
        return EOS_TOKEN_ID
    return ord("a") + draw % 26 if script[len(answer)] == _WILDCARD else script[len(answer)]


def _script(chat: str) -> str:
    header, *rest = _TURN.split(chat)
    tools, turns = header.split("\n")[1:], list(zip(rest[::2], rest[1::2], strict=True))
    commands, taken = _task(turns)
    replies = list(_replies(commands or [("call", "")]))
    reply = replies[taken] if taken < len(replies) else []
    if not any(verb in ("call", "say") for verb, _ in reply):
        reply.append(("say", _summary(turns)))
    return "".join(_write(verb, words, tools) for verb, words in reply)


def _task(turns: list[_Turn]) -> tuple[list[_Command], int]:
    """The user's commands that are in force, and the assistant's turns since."""
    commands: list[_Command] = []
    taken = 0
    for role, text in turns:
        if role == "user" and (given := _COMMAND.findall(text)):
            commands, taken = given, 0
        elif role == "assistant" and "<tool_call>" in text:
            taken += 1
        elif role == "assistant":
            commands, taken = [], 0
    return commands, taken


def _replies(commands: list[_Command]) -> Iterator[list[_Command]]:
    """One for each of the assistant's turns. Only `also` follows a call in the same turn."""
    reply: list[_Command] = []
    for command in commands:
        if command[0] != "also" and reply and reply[-1][0] in ("call", "also"):
            yield reply
            reply = []
        reply.append(command)
    yield reply


def _summary(turns: list[_Turn]) -> str:
    results: list[str] = []
    for role, text in turns:
        if role == "assistant":
            results.clear()
        elif role == "tool":
            results.append(text[:_QUOTED_CHARS])
    return f"The result is: {'; '.join(results)}"


def _write(verb: str, words: str, tools: list[str]) -> str:
    if verb == "say":
        return words
    if verb == "think":
        return f"<think>{words}</think>"
    name, _, arguments = words.strip().partition(" ")
    if not arguments:
        name, arguments = _example_call(name, tools)
    call = f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}}}\n</tool_call>'
    return f"\n{call}" if verb == "also" else call


def _example_call(name: str, tools: list[str]) -> tuple[str, str]:
    """With no name, of the first tool."""
    for line in tools:
        try:
            tool = json.loads(line)
            if name in ("", tool["name"]):
                return tool["name"], example_arguments(tool.get("parameters") or {})
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
            continue  # any tokens may look like the start of a chat
    return name, "{}"
