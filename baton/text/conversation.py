"""Gives a chat to a template in the form that the template wants.

Templates differ in what they take, and none says so. Each is tried on small made-up chats.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, product
from os.path import commonprefix
from typing import Any, NamedTuple, TypeAlias

from baton.text.chat import ChatError, ChatTemplate
from baton.v1.scheduler_pb2 import Chat, ChatMessage, Tool, ToolCall

Turn: TypeAlias = dict[str, Any]

_PROBE, _OTHER_PROBE = "probe7f3a", "probe91c4"
PROBE_CALL = ToolCall(id="probe0000", name="probe_call", arguments_json=f'{{"key": "{_PROBE}"}}')
_PROBE_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SHORT_ID_CHARS = 9


class _CallStyle(NamedTuple):
    arguments_as_text: bool = False
    no_content: bool = False  # it shows calls only if the content is None
    short_ids: bool = False  # nine letters or digits, as Mistral's templates demand


class ChatRenderer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._effort_taken: dict[str, bool] = {}

    def render(self, chat: Chat, tools: list[Turn] | None) -> str:
        """`tools` is from `tool_definitions`. Raises ChatError."""
        turns = [*map(self._turn, chat.messages, count())]
        if any("tool_calls" in turn for turn in turns) and not self._takes_parallel_calls:
            turns = list(_one_call_a_turn(turns))
        variables = {**self._variables(chat), "tools": tools}
        return self._template.render_turns(self._fit_roles(turns), variables, chat.continue_last)

    @cached_property
    def shows_tools(self) -> bool:
        tools = tool_definitions([_probe_tool(_OTHER_PROBE)])
        return _OTHER_PROBE in self._try([_said("user")], tools=tools)

    @cached_property
    def call_examples(self) -> list[str]:
        """How it writes an answer that is PROBE_CALL, from two places where that may start."""
        if (style := self._call_style) is None:
            return []
        question = _said("user", _OTHER_PROBE)
        prompt = self._try([question], tools=_PROBE_TOOLS)
        answer = _with_calls(_said("assistant", ""), [PROBE_CALL], style, "")
        whole = self._try([question, answer], tools=_PROBE_TOOLS, add_generation_prompt=False)
        shared = commonprefix([prompt, whole])  # noqa: RUF071
        return [whole.rpartition(_OTHER_PROBE)[2], whole.removeprefix(shared)]

    def _turn(self, message: ChatMessage, index: int) -> Turn:
        role = message.role
        if role == "developer" and not self._template.mentions(role):
            role = "system"
        turn: Turn = {"role": role, "content": message.content}
        if reasoning := message.reasoning:  # under each name that templates know it by
            turn.update(reasoning_content=reasoning, thinking=reasoning, reasoning=reasoning)
        if message.name:
            turn["name"] = message.name
        if call_id := message.tool_call_id:
            turn["tool_call_id"] = _call_id(call_id, self._call_style or _CallStyle())
        if role != "assistant" or not message.tool_calls:
            return turn
        if self._call_style is None:
            raise ChatError(f"it has no place for the tool calls of messages[{index}]")
        return _with_calls(turn, message.tool_calls, self._call_style, f"messages[{index}]")

    def _fit_roles(self, turns: list[Turn]) -> list[Turn]:
        """Changes only what the template would refuse or drop."""
        roles = [turn["role"] for turn in turns]
        if "system" in roles[1:] and not self._takes_late_system:
            leading = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
            late = [_as_user(turn) for turn in turns[leading:]]
            turns = [*_merged(turns[:leading]), *late]
        if roles[0] == "system" and not self._takes_system:
            turns = [_as_user(turn) for turn in turns]
        if not self._takes_repeats:
            turns = _merged(turns)
        return turns

    def _variables(self, chat: Chat) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if effort := chat.reasoning_effort:
            switch = "enable_thinking" if self._template.mentions("enable_thinking") else "thinking"
            variables = {"reasoning_effort": self._nearest_effort(effort), switch: effort != "none"}
        if chat.template_kwargs_json:
            given = json_object(chat.template_kwargs_json, "template_kwargs_json")
            if taken := sorted(given.keys() & self._template.own_variables):
                raise ChatError(f"its variable {taken[0]!r} is Baton's to set")
            variables |= given
        return variables

    def _nearest_effort(self, effort: str) -> str:
        """Agents send an effort whatever the model, and some templates know only two."""
        if effort not in _EFFORTS:
            return effort
        at = _EFFORTS.index(effort)
        return next(filter(self._takes_effort, (*_EFFORTS[at:], *_EFFORTS[at::-1])), effort)

    def _takes_effort(self, effort: str) -> bool:
        if effort not in self._effort_taken:
            self._effort_taken[effort] = bool(self._try([_said("user")], reasoning_effort=effort))
        return self._effort_taken[effort]

    @cached_property
    def _call_style(self) -> _CallStyle | None:
        """None: it shows no calls."""
        call = ToolCall(name=PROBE_CALL.name, arguments_json=PROBE_CALL.arguments_json)
        call.id = "call_of_another_length"
        styles = (_CallStyle(*flags) for flags in product((False, True), repeat=3))
        for style in styles if self._template.mentions("tool_calls") else ():
            text = self._try_calls([call], style)
            if _PROBE in text and repr({"key": _PROBE}) not in text:
                return style
        return None

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        text = self._try_calls([PROBE_CALL, PROBE_CALL], self._call_style or _CallStyle())
        return text.count(_PROBE) >= 2

    @cached_property
    def _takes_system(self) -> bool:
        return _PROBE in self._try([_said("system", _PROBE), _said("user")])

    @cached_property
    def _takes_late_system(self) -> bool:
        early = [_said("system", _OTHER_PROBE), _said("user"), _said("assistant")]
        text = self._try([*early, _said("system", _PROBE), _said("user")])
        return _PROBE in text and _OTHER_PROBE in text

    @cached_property
    def _takes_repeats(self) -> bool:
        return bool(self._try([_said("user"), _said("user")]))

    def _try_calls(self, calls: list[ToolCall], style: _CallStyle) -> str:
        results = [_said("tool") | {"tool_call_id": _call_id(call.id, style)} for call in calls]
        turns = [_said("user"), _with_calls(_said("assistant", ""), calls, style, ""), *results]
        return self._try(turns, tools=_PROBE_TOOLS)

    def _try(self, turns: list[Turn], **variables: Any) -> str:
        return self._template.try_turns(turns, variables)


def tool_definitions(tools: Sequence[Tool]) -> list[Turn]:
    """As OpenAI's API has them, which is how templates read them. Raises ChatError."""
    definitions = []
    for index, tool in enumerate(tools):
        function: dict[str, Any] = {"name": tool.name}
        if tool.HasField("description"):
            function["description"] = tool.description
        if tool.parameters_json:
            field = f"the parameters of tools[{index}]"
            function["parameters"] = json_object(tool.parameters_json, field)
        if tool.HasField("strict"):
            function["strict"] = tool.strict
        definitions.append({"type": "function", "function": function})
    return definitions


def json_object(text: str, field: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ChatError(f"{field} must be a JSON object: {error}") from None
    if not isinstance(value, dict):
        raise ChatError(f"{field} must be a JSON object")
    return value


def _with_calls(turn: Turn, calls: Sequence[ToolCall], style: _CallStyle, field: str) -> Turn:
    shown = []
    for index, call in enumerate(calls):
        text = call.arguments_json.strip() or "{}"
        arguments = json_object(text, f"the arguments of {field}.tool_calls[{index}]")
        function = {"name": call.name, "arguments": text if style.arguments_as_text else arguments}
        shown.append({"id": _call_id(call.id, style), "type": "function", "function": function})
    return turn | {"tool_calls": shown} | ({"content": None} if style.no_content else {})


def _call_id(given: str, style: _CallStyle) -> str:
    fits = len(given) == _SHORT_ID_CHARS and given.isascii() and given.isalnum()
    if fits or not style.short_ids:
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID_CHARS]


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Tells parallel calls as if each had been made after the result of the last."""
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str, list[Turn]] = {}
        while at < len(turns) and turns[at]["role"] == "tool":
            results.setdefault(turns[at].get("tool_call_id", ""), []).append(turns[at])
            at += 1
        for call in calls:
            yield turn | {"tool_calls": [call]}
            turn = _said("assistant", turn["content"] and "")
            if waiting := results.get(call["id"]):
                yield waiting.pop(0)
        yield from (result for waiting in results.values() for result in waiting)


def _repeats(one: Turn, other: Turn) -> bool:
    """Whether a template that wants the user and the assistant to take turns would object."""
    if other["role"] == "user":
        return one["role"] in ("user", "tool")
    return other["role"] == one["role"] != "tool" and "tool_calls" not in one | other


def _merged(turns: list[Turn]) -> list[Turn]:
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and _repeats(runs[-1][0], turn):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [
        run[0] | {"content": "\n\n".join(turn["content"] for turn in run)} if run[1:] else run[0]
        for run in runs
    ]


def _as_user(turn: Turn) -> Turn:
    return turn | {"role": "user"} if turn["role"] == "system" else turn


def _said(role: str, content: str | None = "Hi") -> Turn:
    return {"role": role, "content": content}


def _probe_tool(name: str) -> Tool:
    return Tool(name=name, description="Any", parameters_json=json.dumps(_PROBE_SCHEMA))


_PROBE_TOOLS = tool_definitions([_probe_tool(PROBE_CALL.name)])
