"""The formats whose arguments are a JSON object."""

import json

from baton.text.formats.base import Call, Calls, ToolFormat, Tools, call_object, call_of, repeated
from baton.text.formats.reader import Malformed, Reader
from baton.text.grammars import Lark, quoted


class Hermes(ToolFormat):
    """`<tool_call>{"name": "f", "arguments": {}}</tool_call>`, which Qwen writes too."""

    opener = "<tool_call>"
    markers = ("</tool_call>",)

    def read(self, reader: Reader, tools: Tools) -> Calls:
        call = call_of((yield from reader.json_object()))
        yield from reader.expect("</tool_call>")
        yield call

    def grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        end = lark.text("}\n</tool_call>")
        call = lark.rule(rf'"\n" {call_object(lark, tools)} {end}')
        return repeated(call, lark.text("\n<tool_call>"), single)


class Llama3(ToolFormat):
    """`{"name": "f", "parameters": {}}`, as the whole answer or after `<|python_tag|>`."""

    opener = "<|python_tag|>"
    bare_start = "{"

    def read(self, reader: Reader, tools: Tools) -> Calls:
        while True:
            value = yield from reader.json_object()
            call = call_of(value)
            # With no marker, only this tells a call from an answer in JSON.
            if call.name not in tools or not value.keys() & {"parameters", "arguments"}:
                raise Malformed
            yield call
            if not ((yield from reader.accept(";")) or (yield from reader.peek("{"))):
                return

    def grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        """One call, as it was trained. The start is cut as JSON is, which may stand beside it."""
        calls = (
            f"""{quoted(json.dumps(name, ensure_ascii=False))} {quoted(', "parameters": ')} """
            + lark.json(schema)
            for name, schema in tools.items()
        )
        return rf'"{{" "\"name\"" /: ?/ {lark.either(calls)} "}}"'


class Mistral(ToolFormat):
    """`[TOOL_CALLS]f[ARGS]{}`, or in older models `[TOOL_CALLS] [{"name": "f", ...}]`."""

    opener = "[TOOL_CALLS]"
    markers = ("[ARGS]", "[CALL_ID]")

    def read(self, reader: Reader, tools: Tools) -> Calls:
        if (yield from reader.accept("[")):
            yield call_of((yield from reader.json_object()))
            while (yield from reader.accept(",")):
                yield call_of((yield from reader.json_object()))
            yield from reader.expect("]")
            return
        name = yield from reader.name()
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.name()
        yield from reader.accept("[ARGS]")
        yield Call(name, (yield from reader.json_object()))

    def grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        if self.example and "[ARGS]" not in self.example:
            call = lark.rule(rf'{call_object(lark, tools)} /(, "id": "[a-zA-Z0-9]{{9}}")?\}}/')
            return rf'/ ?\[/ {repeated(call, quoted(", "), single)} "]"'
        middle = lark.text("[ARGS]")
        if "[CALL_ID]" in self.example:
            middle = f"({lark.text('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? {middle}"
        call = lark.either(
            f"{lark.text(name)} {middle} {lark.json(schema)}" for name, schema in tools.items()
        )
        return repeated(call, lark.text(self.opener), single)


def _deepseek(words: str) -> str:
    """Its markers have full-width bars, and SentencePiece's sign for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALL, _SEPARATOR = _deepseek("tool call begin"), _deepseek("tool sep")
_CALL_END, _CALLS_END = _deepseek("tool call end"), _deepseek("tool calls end")


class DeepSeek(ToolFormat):
    """A call is `f SEPARATOR {}` from V3.1 on, and `function SEPARATOR f ```json {} ```` before."""

    opener = _deepseek("tool calls begin")
    markers = (_CALL, _SEPARATOR, _CALL_END, _CALLS_END)

    def read(self, reader: Reader, tools: Tools) -> Calls:
        yield from reader.expect(_CALL)
        while True:
            name = yield from reader.name()
            yield from reader.expect(_SEPARATOR)
            if fenced := not (yield from reader.peek("{")):
                name = yield from reader.name()
                yield from reader.expect("```json")
            arguments = yield from reader.json_object()
            if fenced:
                yield from reader.expect("```")
            yield from reader.expect(_CALL_END)
            yield Call(name, arguments)
            if not (yield from reader.accept(_CALL)):
                break
        yield from reader.expect(_CALLS_END)

    def grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        start, end, between = f"{{}}{_SEPARATOR}", _CALL_END, ""
        if "```json" in self.example:
            start, end, between = f"function{_SEPARATOR}{{}}\n```json\n", f"\n```{end}", r'"\n"'
        named = lark.either(
            f"{lark.text(start.format(name))} {lark.json(schema)}" for name, schema in tools.items()
        )
        call = lark.rule(f"{lark.text(_CALL)} {named} {lark.text(end)}")
        return f"{repeated(call, between, single)} {lark.text(_CALLS_END)}"
