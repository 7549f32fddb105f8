"""Which functions are strict when their callers do not say."""

from typing import Any

_MAX_SCHEMAS = 256
_MAX_DEPTH = 10
_ANNOTATIONS = {"title", "description"}
_SCALARS = ("string", "integer", "number", "boolean", "null")


def has_strict_form(schema: object) -> bool:
    """Whether each object is closed and requires all its properties, as OpenAI's strict mode asks.

    It takes only keywords that are sure to compile, since nobody asked for this grammar.
    """
    if not (isinstance(schema, dict) and schema.get("type") == "object"):
        return False
    pending: list[tuple[object, int]] = [(schema, 0)]
    for each, depth in pending:
        inner = _inner_schemas(each) if isinstance(each, dict) else None
        if inner is None or depth > _MAX_DEPTH or len(pending) + len(inner) > _MAX_SCHEMAS:
            return False
        pending += [(one, depth + 1) for one in inner]
    return True


def _inner_schemas(schema: dict[str, Any]) -> list[object] | None:
    """None: this one does not have the form."""
    keywords, kind = schema.keys() - _ANNOTATIONS - {"type"}, schema.get("type")
    if not all(isinstance(schema.get(name, ""), str) for name in _ANNOTATIONS):
        return None
    if keywords == {"anyOf"} and kind is None:
        return schema["anyOf"] or None if isinstance(schema["anyOf"], list) else None
    if kind == "array":
        return [schema["items"]] if keywords == {"items"} else None
    if kind == "object":
        return [*schema["properties"].values()] if _is_closed(schema, keywords) else None
    kinds: list[Any] = kind if isinstance(kind, list) else [kind]
    if not (kinds and all(each in _SCALARS for each in kinds)):
        return None
    return [] if not keywords or (keywords == {"enum"} and _is_enum(schema, kinds)) else None


def _is_closed(schema: dict[str, Any], keywords: set[str]) -> bool:
    properties, required = schema.get("properties"), schema.get("required")
    return (
        keywords == {"properties", "required", "additionalProperties"}
        and schema["additionalProperties"] is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and len(required) == len(properties) <= _MAX_SCHEMAS
        and all(name in required for name in properties)
    )


def _is_enum(schema: dict[str, Any], kinds: list[str]) -> bool:
    values = schema["enum"]
    fits = "string" in kinds and isinstance(values, list) and 0 < len(values) <= _MAX_SCHEMAS
    return fits and all(isinstance(value, str) for value in values)
