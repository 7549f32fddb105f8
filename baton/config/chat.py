"""The flags that say how a model chats, which workers and `baton engine` share."""

from dataclasses import dataclass
from pathlib import Path

from baton.config.settings import Settings, option


@dataclass(frozen=True, kw_only=True)
class ChatSettings(Settings):
    chat_template: Path | None = option(
        None, "A Jinja file to use in place of the model's chat template."
    )
    tool_format: str | None = option(
        None,
        "How the model writes tool calls: hermes, qwen3-coder, llama3, mistral, deepseek, "
        "a plug-in's name, or none. By default, as its template shows.",
    )
    reasoning_format: str | None = option(
        None,
        "How it marks its reasoning: think, mistral, a plug-in's name, or none. "
        "By default, as its template shows.",
    )
