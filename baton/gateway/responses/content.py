"""Translates the content of a message, or of a tool's result, into a chat message's."""

from typing import Any

from baton.gateway.http.errors import invalid
from baton.gateway.responses.shapes import Node, without_nulls

Content = str | list[dict[str, Any]]

_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_NO_MEDIA = "this model's workers take only text; serve the model with `baton engine` to send more"


def read_content(item: Node, field: str, takes_media: bool) -> Content:
    """It is a list only if it has more than text."""
    if isinstance(given := item.get(field), str):
        return given
    if not isinstance(given, list):
        raise invalid(item.path_of(field), "must be a string or a list of parts")
    parts = [_part(each, takes_media) for each in item.children(field)]
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(part: Node, takes_media: bool) -> dict[str, Any]:
    kind = part.text("type")
    if kind in _TEXT_FIELDS:
        return {"type": "text", "text": part.text(_TEXT_FIELDS[kind])}
    if kind not in _MEDIA:
        raise part.unsupported_type(f"use input_text, output_text, {', '.join(_MEDIA)}")
    if not takes_media:
        raise part.unsupported_type(_NO_MEDIA)
    for field in ("file_id", "file_url"):
        if part.get(field) is not None:
            raise part.unsupported(
                field, "Baton puts no stored or fetched file in a prompt, so send the data"
            )
    return _MEDIA[kind](part)


def _image(part: Node) -> dict[str, Any]:
    detail = part.optional_text("detail")
    image = {"url": part.text("image_url"), "detail": "high" if detail == "original" else detail}
    return {"type": "image_url", "image_url": without_nulls(image)}


def _file(part: Node) -> dict[str, Any]:
    file = {"file_data": part.text("file_data"), "filename": part.optional_text("filename")}
    return {"type": "file", "file": without_nulls(file)}


def _audio(part: Node) -> dict[str, Any]:
    if part.get("input_audio") is not None:
        audio = part.child("input_audio")
        data, kind = audio.text("data"), audio.text("format")
    else:
        head, _, data = part.text("audio_url").partition(";base64,")
        if not (head.startswith("data:audio/") and data):
            raise invalid(part.path_of("audio_url"), "must be a data URL of audio, in base64")
        kind = head.removeprefix("data:audio/").replace("mpeg", "mp3").removeprefix("x-")
    return {"type": "input_audio", "input_audio": {"data": data, "format": kind}}


_MEDIA = {"input_image": _image, "input_file": _file, "input_audio": _audio}
