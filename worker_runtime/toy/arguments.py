"""Arguments for the toy model's calls, made up from a tool's JSON Schema."""

import json
import math
from collections.abc import Iterator
from typing import Any

ANY_LETTER = "\ufffc"  # the model's hash picks it, so that a fault in the KV shows in a call

_STRING_CHARS = 8
_MAX_STRING_CHARS = 1024
_MAX_VALUES = 200  # a schema may refer to itself

_Schema = dict[str, Any]


def example_arguments(schema: _Schema) -> str:
    """A JSON object with the required properties. It ignores `pattern` and `format`."""
    value = _example({"type": "object", **schema}, schema, iter(range(_MAX_VALUES)))
    return json.dumps(value, ensure_ascii=False)


def _example(schema: Any, root: _Schema, budget: Iterator[int]) -> Any:
    if next(budget, None) is None or not isinstance(schema, dict):
        return None
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return _example(target, root, budget)
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _example(options[0], root, budget)
    kind = schema.get("type", "object" if "properties" in schema else "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            known, required = schema.get("properties", {}), schema.get("required", [])
            names = [name for name in dict.fromkeys([*known, *required]) if name in required]
            return {name: _example(known.get(name, {}), root, budget) for name in names}
        case "array":
            count = min(_within(1, schema, "minItems", "maxItems"), _MAX_VALUES)
            return [_example(schema.get("items", {}), root, budget) for _ in range(count)]
        case "string":
            chars = _within(_STRING_CHARS, schema, "minLength", "maxLength")
            return ANY_LETTER * min(chars, _MAX_STRING_CHARS)
        case "integer" | "number":
            return _number(schema)
        case "boolean":
            return True
    return None


def _number(schema: _Schema) -> int:
    number = _within(1, schema, "minimum", "maximum")
    if number <= schema.get("exclusiveMinimum", -math.inf):
        return int(math.floor(schema["exclusiveMinimum"]) + 1)
    if number >= schema.get("exclusiveMaximum", math.inf):
        return int(math.ceil(schema["exclusiveMaximum"]) - 1)
    return number


def _within(wanted: int, schema: _Schema, least: str, most: str) -> int:
    wanted = max(wanted, math.ceil(schema.get(least, wanted)))
    return int(min(wanted, math.floor(schema.get(most, wanted))))
