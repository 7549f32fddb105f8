"""Reads the form that a file is uploaded in, and stores the file as it arrives."""

import asyncio
import contextlib
import warnings
from collections.abc import AsyncIterator
from typing import Any, NamedTuple, cast

from aiohttp import BodyPartReader, MultipartReader, StreamReader, web
from aiohttp.http import HttpProcessingError
from aiohttp.multipart import BadContentDispositionHeader, BadContentDispositionParam

from baton.gateway.http import limits
from baton.gateway.http.errors import ApiError, invalid, shortened
from baton.gateway.http.paging import whole_number
from baton.gateway.storage.file_writer import FileWriter

PURPOSES = ("batch", "assistants", "fine-tune", "vision", "user_data", "evals")
MAX_FORM_BYTES = 2**14  # what a form is allowed beside its file, when its length is judged
MAX_FILENAME_CHARS = 255

_ANCHOR, _SECONDS = "expires_after[anchor]", "expires_after[seconds]"
_FIELDS = ("file", "purpose", _ANCHOR, _SECONDS)
_MIN_LIFETIME_S, _MAX_LIFETIME_S = 3600, 30 * 86_400  # as at OpenAI
_MAX_VALUE_BYTES = 256
_MAX_LINES = 256
_READ_BYTES = 2**16
# aiohttp's parser has no one error for a form that is broken.
_MALFORMED = (
    ValueError,
    AssertionError,
    RuntimeError,
    HttpProcessingError,
    web.RequestPayloadError,
)

# They would put a caller's words in the log. The caller is told instead.
warnings.simplefilter("ignore", BadContentDispositionHeader)
warnings.simplefilter("ignore", BadContentDispositionParam)


class Form(NamedTuple):
    filename: str
    purpose: str
    lifetime_s: int | None


async def read_form(request: web.Request, writer: FileWriter) -> Form:
    """The fields may come in any order. Raises ApiError."""
    values: dict[str, str] = {}
    async for part in _parts(request):
        if (name := part.name or "") not in _FIELDS or name in values:
            message = f"the form takes {', '.join(_FIELDS)}, once each, and not {shortened(name)!r}"
            raise ApiError(400, "invalid_body", message)
        if name == "file":
            values[name] = _filename(part)
            async for piece in _pieces(part):
                await writer.write(piece)
        else:
            values[name] = await _value(name, part)
        if name == "purpose":  # which usually comes first, and so spares the upload
            check_purpose(values[name], PURPOSES)
    for name in ("file", "purpose"):
        if name not in values:
            raise invalid(name, "is missing from the form")
    return Form(values["file"], values["purpose"], _lifetime_s(values))


def check_purpose(purpose: str, known: tuple[str, ...]) -> None:
    if purpose not in known:
        raise invalid("purpose", f"must be one of {', '.join(known)}")


class _FewLines:
    """A request's body. The parser reads all but the values by lines, and would read any number."""

    def __init__(self, content: StreamReader) -> None:
        self._content = content
        self._lines = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)

    async def readline(self, **options: Any) -> bytes:
        self._lines += 1
        if self._lines > _MAX_LINES:
            raise ValueError
        return await self._content.readline(**options)


async def _parts(request: web.Request) -> AsyncIterator[BodyPartReader]:
    async with _reading():
        if request.content_type != "multipart/form-data":
            raise ValueError
        reader = MultipartReader(request.headers, cast(StreamReader, _FewLines(request.content)))
    while True:
        async with _reading():
            if isinstance(part := await reader.next(), MultipartReader):
                raise ValueError
        if part is None:
            return
        yield part


async def _pieces(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        async with _reading():
            piece = await part.read_chunk(_READ_BYTES)
        yield piece


@contextlib.asynccontextmanager
async def _reading() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(limits.BODY_TIMEOUT_S):
            yield
    except TimeoutError:
        message = f"no more of the file came for {limits.BODY_TIMEOUT_S:g} s"
        raise ApiError(408, "body_timeout", message) from None
    except _MALFORMED:
        message = "the body must be whole multipart/form-data, with the fields file and purpose"
        raise ApiError(400, "invalid_body", message) from None


async def _value(name: str, part: BodyPartReader) -> str:
    value = b""
    async for piece in _pieces(part):
        if len(value := value + piece) > _MAX_VALUE_BYTES:
            raise invalid(name, f"has more than {_MAX_VALUE_BYTES} bytes")
    return value.decode(errors="replace")


def _filename(part: BodyPartReader) -> str:
    """It is only ever a label, never a path."""
    name = part.filename or "upload"
    if len(name) > MAX_FILENAME_CHARS or "\0" in name:
        raise invalid("file", f"must have a name of up to {MAX_FILENAME_CHARS} characters, no NUL")
    return name.encode(errors="replace").decode()


def _lifetime_s(values: dict[str, str]) -> int | None:
    if _ANCHOR not in values and _SECONDS not in values:
        return None
    if values.get(_ANCHOR, "created_at") != "created_at":
        raise invalid(_ANCHOR, "must be created_at")
    return whole_number(_SECONDS, values.get(_SECONDS, ""), _MIN_LIFETIME_S, _MAX_LIFETIME_S)
