"""Qwen3-Coder's format, in which a string has no quotes. Only the schema tells "1" from 1."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from baton.text.formats.base import Call, Calls, ToolFormat, Tools, repeated
from baton.text.formats.reader import Reader, Reading
from baton.text.grammars import ANY_TEXT, GrammarError, Lark, quoted, regex

Schema: TypeAlias = Mapping[str, Any]

_PARAMETER, _PARAMETER_END, _FUNCTION_END = "<parameter=", "</parameter>", "</function>"
# For one parameter, since references can loop.
_MAX_SCHEMA_NODES = 256
_MAX_REFERENCES_IN_A_ROW = 8
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template writes them
_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_ALL_TYPES = sorted(set().union(*_TYPES.values()))


class Qwen3Coder(ToolFormat):
    """`<tool_call><function=f><parameter=city>Paris</parameter></function></tool_call>`."""

    opener = "<tool_call>"
    markers = ("</tool_call>", "<function=", _FUNCTION_END, _PARAMETER, _PARAMETER_END)

    def read(self, reader: Reader, tools: Tools) -> Calls:
        yield from reader.expect("<function=")
        name = yield from reader.name()
        yield from reader.expect(">")
        root, arguments = tools.get(name, {}), {}
        properties = _properties(_resolve(root, root))
        while (yield from reader.accept(_PARAMETER)):
            key = yield from reader.name()
            yield from reader.expect(">")
            arguments[key] = _typed((yield from _read_value(reader)), properties.get(key), root)
        yield from reader.expect(_FUNCTION_END)
        yield from reader.expect("</tool_call>")
        yield Call(name, arguments)

    def grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        functions = lark.either(
            lark.text(f"\n<function={name}>\n") + " " + _parameters(lark, schema)
            for name, schema in tools.items()
        )
        call = lark.rule(functions + " " + lark.text(f"{_FUNCTION_END}\n</tool_call>"))
        return repeated(call, lark.text("\n<tool_call>"), single)


def _read_value(reader: Reader) -> Reading[str]:
    """The closing tag ends a value only before another tag of the call, so a value may hold it."""
    pieces = [(yield from reader.until(_PARAMETER_END))]
    while not (yield from reader.peek(_PARAMETER, _FUNCTION_END)):
        pieces.append((yield from reader.until(_PARAMETER_END)))
    return _PARAMETER_END.join(pieces).removeprefix("\n").removesuffix("\n")


def _typed(text: str, schema: object, root: Schema) -> Any:
    """What the text spells in JSON, if the schema allows that and it is no string."""
    types = {each["type"] for each in _alternatives(schema, root)} - {"string"}
    if not types:
        return text
    try:
        word = text.strip()
        value = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value if types & _TYPES[type(value)] else text


def _alternatives(schema: object, root: Schema) -> Iterator[Schema]:
    """Schemas of one type each, of which a value must fit one."""
    pending = [schema]
    for _ in range(_MAX_SCHEMA_NODES):
        if not pending:
            return
        each = dict(_resolve(pending.pop(), root))
        if isinstance(options := each.pop("anyOf", None) or each.pop("oneOf", None), list):
            pending += [each | dict(_resolve(option, root)) for option in options]
            continue
        if "const" in each:
            each["enum"] = [each.pop("const")]
        declared = each.get("type", _ALL_TYPES)
        for name in _ALL_TYPES:
            if name not in (declared if isinstance(declared, list) else [declared]):
                continue
            if not isinstance(each.get("enum"), list):
                yield each | {"type": name}
            elif values := [value for value in each["enum"] if name in _TYPES[type(value)]]:
                yield each | {"type": name, "enum": values}


def _resolve(schema: object, root: Schema) -> Schema:
    """Follows references within the tool's schema, and an `allOf` of one."""
    for _ in range(_MAX_REFERENCES_IN_A_ROW):
        match schema:
            case {"$ref": str(reference), **rest}:
                target: Any = root
                for key in reference.split("/")[1:]:
                    target = target.get(key) if isinstance(target, Mapping) else None
                schema = {**target, **rest} if isinstance(target, Mapping) else rest
            case {"allOf": [dict(only)], **rest}:
                schema = {**only, **rest}
            case _:
                break
    return schema if isinstance(schema, Mapping) else {}


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _parameters(lark: Lark, root: Schema) -> str:
    schema = _resolve(root, root)
    if unions := sorted(schema.keys() & {"anyOf", "oneOf", "allOf"}):
        raise GrammarError(f"has {unions[0]} at its top, which the qwen3-coder format cannot hold")
    required, expressions = schema.get("required", []), []
    properties = {**dict.fromkeys(required), **_properties(schema)}
    if not properties and schema.get("additionalProperties") is not False:
        value = _value(lark, schema.get("additionalProperties"), root)
        return rf'({lark.text(_PARAMETER)} /[\w.-]+/ ">\n" {value} "\n")*'
    for key, each in properties.items():
        start = lark.text(f"{_PARAMETER}{key}>\n")
        optional = "" if key in required else "?"
        expressions.append(rf'({start} {_value(lark, each, root)} "\n"){optional}')
    return " ".join(expressions)


def _value(lark: Lark, schema: object, root: Schema) -> str:
    """A value and its closing tag."""
    options, end = [], lark.text(f"\n{_PARAMETER_END}")
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    for each in _alternatives(schema, root):
        if each["type"] == "string":
            options.append(lark.until(_PARAMETER_END, rf'({_string(each)}) "\n"'))
            continue
        refers = '"$ref"' in json.dumps(each)
        options.append(f"{lark.json({**each, **definitions} if refers else each)} {end}")
        options += [
            f"{quoted(word)} {end}"
            for word, value in _PYTHON_WORDS.items()
            if each["type"] in _TYPES[type(value)] and value in each.get("enum", [value])
        ]
    if not options:
        raise GrammarError("has a parameter that no value fits")
    return lark.either(options)


def _string(schema: Schema) -> str:
    if "enum" in schema:
        return " | ".join(map(quoted, schema["enum"]))
    terms = [ANY_TEXT]
    if schema.keys() & {"minLength", "maxLength"}:
        terms = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
    if pattern := schema.get("pattern"):  # which may match anywhere, unless it is anchored
        before = "" if pattern.startswith("^") else ANY_TEXT
        after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else ANY_TEXT
        core = pattern.removeprefix("^")[: None if after else -1]
        terms.append(f"({before} {regex(core)} {after})")
    return " & ".join(terms)
