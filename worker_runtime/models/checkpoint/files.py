"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from worker_runtime.backend import LoadError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
]
_RARELY_NEEDED_FILES = [
    *VOCABULARY_FILES[1:],
    "added_tokens.json",
    "chat_template.json",
    TOOL_TEMPLATE_FILE,
]


class Checkpoint:
    """Weights are fetched last and on demand, so an unsupported model costs no large download."""

    def __init__(self, model: str, progress: Callable[[str], None]) -> None:
        self._model = model
        self._progress = progress
        self._folder = Path(os.path.expanduser(model))
        self._on_hub = not model or not os.path.isdir(self._folder)  # Path's would raise
        if self._on_hub:
            progress(f"looking up {model}")
            with _hub(model):
                self._folder = Path(_download_small_files(model))

    @property
    def name(self) -> str:
        return self._model

    def path(self, name: str) -> Path:
        return self._folder / name

    def text(self, name: str) -> str | None:
        """The file's contents, or None if the checkpoint has no such file."""
        path = self._folder / name
        try:
            return path.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise LoadError(f"cannot read {path}: {error}") from error

    def json(self, name: str) -> Mapping[str, Any]:
        """The file's object, which is empty if the checkpoint has no such file."""
        text = self.text(name)
        try:
            value = {} if text is None else json.loads(text)
        except ValueError as error:
            raise LoadError(f"{self._folder / name} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise LoadError(f"{self._folder / name} must hold a JSON object")
        return value

    def config(self) -> Mapping[str, Any]:
        if config := self.json("config.json"):
            return config
        raise LoadError(f"{self._model} has no config.json: give --model a Hugging Face checkpoint")

    def weight_files(self) -> list[Path]:
        return [self._weight_file(name) for name in self._weight_names()]

    def _weight_names(self) -> list[str]:
        name = self.config().get("transformers_weights")
        if name is None:
            whole = (self._folder / _WEIGHTS).is_file() or not self.json(_INDEX)
            name = _WEIGHTS if whole else _INDEX
        if not (isinstance(name, str) and Path(name).name == name):
            raise LoadError("config.json: transformers_weights must name a file in its folder")
        if not name.endswith(".index.json"):
            return [name]
        self._weight_file(name)
        index = self.json(name)
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(shard, str) and Path(shard).name == shard for shard in shards.values()
        ):
            raise LoadError(f"{self._folder / name}: weight_map must name files in its folder")
        return sorted(set(shards.values()))

    def _weight_file(self, name: str) -> Path:
        path = self._folder / name
        if self._on_hub and not path.is_file():
            self._progress(f"downloading {name}")
            with _hub(self._model, name):
                # A snapshot's folder is named for its commit, so all files are of one revision.
                revision = self._folder.name
                path = Path(huggingface_hub.hf_hub_download(self._model, name, revision=revision))
        if not path.is_file():
            raise _no_weights(self._model, name)
        return path


def _download_small_files(model: str) -> str:
    download = partial(huggingface_hub.snapshot_download, model, revision=_served_commit(model))
    try:
        return download(allow_patterns=_SMALL_FILES + _RARELY_NEEDED_FILES)
    except hub_errors.LocalEntryNotFoundError:  # offline, a cache without the rare ones will do
        return download(allow_patterns=_SMALL_FILES, local_files_only=True)


def _served_commit(model: str) -> str | None:
    """A mirror's API may name a commit that it cannot list, so a file is asked instead."""
    try:
        return Path(huggingface_hub.hf_hub_download(model, "config.json")).parent.name
    except hub_errors.EntryNotFoundError:  # a repository may hold a tokenizer alone
        return None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _no_weights(model: str, name: str) -> LoadError:
    return LoadError(
        f"{model} has no {name}: weights must be safetensors files, or pass --random-weights"
    )


@contextmanager
def _hub(model: str, name: str = "config.json") -> Iterator[None]:
    """Turns the many ways in which a download fails into one line."""
    disable_progress_bars()
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise LoadError(f"{model} is gated: accept its licence and set HF_TOKEN") from error
    except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError) as error:
        raise LoadError(
            f"{model!r} is neither a folder nor a model on the Hugging Face Hub: "
            "check --model, and set HF_TOKEN if the model is private"
        ) from error
    except hub_errors.LocalEntryNotFoundError as error:
        raise LoadError(
            f"{model!r} is not a folder, and its {name} is not cached and cannot be downloaded: "
            "check --model, the network and HF_HUB_OFFLINE"
        ) from error
    except hub_errors.EntryNotFoundError as error:
        raise _no_weights(model, name) from error
    except Exception as error:  # the Hub's HTTP library, and so its errors, vary by version
        raise LoadError(f"cannot download {model}: {first_line(error)}") from error
