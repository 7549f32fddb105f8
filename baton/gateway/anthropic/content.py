"""Translates what a user or a tool says into the content parts of Chat Completions."""

from collections.abc import Iterable
from typing import Any

from baton.gateway.anthropic.objects import Object

ContentPart = dict[str, Any]

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_USER_BLOCKS = "text, image, document, search_result and tool_result"


def text_part(text: str) -> ContentPart:
    return {"type": "text", "text": text}


def read_parts(block: Object) -> list[ContentPart]:
    match block.text("type"):
        case "text":
            return [text_part(block.text("text"))]
        case "image":
            return [_image(block)]
        case "document":
            return _document(block)
        case "search_result":
            return _search_result(block)
    raise block.unsupported("type", f"a user's blocks are {_USER_BLOCKS}")


def read_texts(blocks: Iterable[Object]) -> list[str]:
    return [block.text("text") for block in blocks if block.one_of("type", ["text"])]


def as_content(parts: list[ContentPart]) -> str | list[ContentPart]:
    """Text alone is one string, which every server's template takes."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _image(block: Object) -> ContentPart:
    source = block.child("source")
    match source.text("type"):
        case "base64":
            url = f"data:{source.one_of('media_type', _IMAGE_TYPES)};base64,{source.text('data')}"
        case "url":
            url = source.text("url")
        case _:
            raise source.unsupported("type", "send the image as base64 or url")
    return {"type": "image_url", "image_url": {"url": url}}


def _document(block: Object) -> list[ContentPart]:
    source = block.child("source")
    match source.text("type"):
        case "text":
            parts = [text_part(source.text("data"))]
        case "content":
            parts = [_text_or_image(each) for each in source.blocks("content")]
        case "base64":
            media_type = source.one_of("media_type", ["application/pdf"])
            data = f"data:{media_type};base64,{source.text('data')}"
            parts = [{"type": "file", "file": {"filename": "document.pdf", "file_data": data}}]
        case _:
            raise source.unsupported("type", "send the document as text, content or base64")
    return _enclosed(block, ("title", "context"), parts)


def _text_or_image(block: Object) -> ContentPart:
    is_image = block.one_of("type", ("text", "image")) == "image"
    return _image(block) if is_image else text_part(block.text("text"))


def _search_result(block: Object) -> list[ContentPart]:
    parts = [text_part(text) for text in read_texts(block.blocks("content"))]
    return _enclosed(block, ("title", "source"), parts)


def _enclosed(block: Object, labels: Iterable[str], parts: list[ContentPart]) -> list[ContentPart]:
    """Tags tell the model where it ends, and the user's own words begin."""
    if block.child("citations", {}).flag("enabled"):
        raise block.unsupported("citations", "only Anthropic's models write them")
    tag = block.text("type")
    heads = [f"{label}: {value}" for label in labels if (value := block.text(label, ""))]
    return [*map(text_part, [f"<{tag}>", *heads]), *parts, text_part(f"</{tag}>")]
