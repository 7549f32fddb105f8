"""A format of tool calls for Baton: <function=get_weather>{"city": "Paris"}</function>"""

from baton.text.formats import Call, Calls, Lark, Reader, ToolFormat, Tools


class FunctionTag(ToolFormat):
    opener = "<function="

    def read(self, reader: Reader, tools: Tools) -> Calls:
        name = yield from reader.name()
        yield from reader.expect(">")
        arguments = yield from reader.json_object()
        yield from reader.expect("</function>")
        yield Call(name, arguments)

    def grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        call = lark.either(
            f"{lark.text(name + '>')} {lark.json(schema)} {lark.text('</function>')}"
            for name, schema in tools.items()
        )
        return call if single else f"{call} ({lark.text(self.opener)} {call})*"
