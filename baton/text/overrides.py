"""Applies --chat-template, --tool-format and --reasoning-format to a model's tokenizer."""

from pathlib import Path

from baton.config.chat import ChatSettings
from baton.config.settings import SettingError
from baton.encoding import decode
from baton.text.chat import ChatError, ChatTemplate
from baton.text.formats.registry import REASONING_FORMATS, TOOL_FORMATS, UnknownFormat
from baton.v1.worker_pb2 import Tokenizer

MAX_TEMPLATE_BYTES = 2**20


def read_overrides(settings: ChatSettings) -> Tokenizer:
    """Only the fields that the flags set. Raises SettingError."""
    overrides = Tokenizer(
        tool_format=settings.tool_format or "", reasoning_format=settings.reasoning_format or ""
    )
    try:
        TOOL_FORMATS.named(overrides.tool_format or "none")
        REASONING_FORMATS.named(overrides.reasoning_format or "none")
    except UnknownFormat as error:
        raise SettingError(str(error)) from None
    if settings.chat_template:
        overrides.chat_template = _read_template(settings.chat_template)
    return overrides


def overridden(tokenizer: Tokenizer, overrides: Tokenizer) -> Tokenizer:
    result = Tokenizer()
    result.CopyFrom(tokenizer)
    result.MergeFrom(overrides)
    if overrides.chat_template:  # what was said of the old template does not hold for this one
        result.tool_template, result.tool_format = "", overrides.tool_format
    return result


def _read_template(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(data) > MAX_TEMPLATE_BYTES:
            raise ChatError(f"it has more than {MAX_TEMPLATE_BYTES:,} bytes")
        source = decode(data).replace("\r\n", "\n")
        ChatTemplate(source, {}).check()
    except (OSError, UnicodeError, ChatError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise SettingError(f"--chat-template {path} cannot be used: {cause}") from None
    return source
