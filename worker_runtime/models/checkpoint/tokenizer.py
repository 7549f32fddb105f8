"""A checkpoint's tokenizer and chat template, as transformers reads them.

transformers does not use tokenizer.json as it stands. It rebuilds the pipeline for the tokenizer's
class, and adds the tokens that the other files name. The scheduler is sent the result.
"""

import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from baton.v1 import worker_pb2
from worker_runtime.backend import LoadError
from worker_runtime.models.checkpoint.files import (
    TOOL_TEMPLATE_FILE,
    VOCABULARY_FILES,
    Checkpoint,
    first_line,
)

log = logging.getLogger(__name__)

_CONFIG_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)


def read_tokenizer(checkpoint: Checkpoint) -> worker_pb2.Tokenizer | None:
    """None: the checkpoint has none that can be used. Raises LoadError."""
    if not any(checkpoint.path(name).is_file() for name in VOCABULARY_FILES):
        return None
    stored = checkpoint.text("tokenizer.json")
    normalized = None if stored is None else _parse(stored).to_str()
    with tempfile.TemporaryDirectory() as folder:
        _copy_files(checkpoint, Path(folder))
        try:
            source, special_tokens = _load_with_transformers(folder, checkpoint.name)
        except Exception as error:  # it is not installed, or needs a package or the model's code
            outcome = "it has no tokenizer" if stored is None else "tokenizer.json is used as it is"
            why = first_line(error)
            log.warning("transformers cannot read %s, so %s: %s", checkpoint.name, outcome, why)
            if stored is None:
                return None
            source, special_tokens = stored, _stored_special_tokens(checkpoint)
    return worker_pb2.Tokenizer(
        # Where nothing changed, the digest is that of any other worker that sends the file.
        tokenizer_json=stored if stored and source == normalized else source,
        chat_template=_chat_template(checkpoint),
        tool_template=_tool_template(checkpoint),
        special_tokens=special_tokens,
    )


def _parse(source: str) -> tokenizers.Tokenizer:
    try:
        tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise LoadError(f"tokenizer.json is not a tokenizer: {first_line(error)}") from error
    return tokenizer


def _copy_files(checkpoint: Checkpoint, folder: Path) -> None:
    """transformers refuses a byte order mark, so it reads copies, with no code beside them."""
    for name in _CONFIG_FILES:
        checkpoint.json(name)  # names a broken one
    for name in (*_CONFIG_FILES, *VOCABULARY_FILES):
        if name.endswith(".model") and checkpoint.path(name).is_file():
            shutil.copyfile(checkpoint.path(name), folder / name)
        elif (text := checkpoint.text(name)) is not None:
            (folder / name).write_text(text, encoding="utf-8")


def _load_with_transformers(folder: str, name: str) -> tuple[str, dict[str, str]]:
    """The tokenizer's JSON, and the special tokens that templates know by name."""
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError):  # an architecture that it does not know
        config = PreTrainedConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = name  # by which it corrects some checkpoints' tokenizer class
    # With mistral-common installed, tekken.json would select a tokenizer that has no JSON form.
    loaded: Any = AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False, mistral_format=False
    )
    if loaded.split_special_tokens:
        log.warning("%s sets split_special_tokens, which Baton does not apply", name)
    return loaded.backend_tokenizer.to_str(), loaded.special_tokens_map


def _stored_special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    config = checkpoint.json("tokenizer_config.json")
    extra = config.get("extra_special_tokens")
    named = {**checkpoint.json("special_tokens_map.json"), **config}
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in (named | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _chat_template(checkpoint: Checkpoint) -> str:
    return (
        checkpoint.text("chat_template.jinja")
        or _named_template(checkpoint.json("tokenizer_config.json"), "default")
        or _named_template(checkpoint.json("chat_template.json"), "default")  # a processor's
    )


def _tool_template(checkpoint: Checkpoint) -> str:
    """Templates in files take the place of all those in the config."""
    in_file = checkpoint.text(TOOL_TEMPLATE_FILE)
    if in_file or checkpoint.text("chat_template.jinja"):
        return in_file or ""
    return _named_template(checkpoint.json("tokenizer_config.json"), "tool_use")


def _named_template(config: Mapping[str, Any], name: str) -> str:
    templates = config.get("chat_template")
    if isinstance(templates, list):
        templates = {t.get("name"): t.get("template") for t in templates if isinstance(t, dict)}
    template = (templates if isinstance(templates, dict) else {"default": templates}).get(name)
    return template if isinstance(template, str) else ""
