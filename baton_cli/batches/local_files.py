"""The file that a batch comes from, and those that its results go to."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from baton.config.settings import SettingError
from baton.gateway.batches.input_file import LineSplitter, TextLine
from baton_cli.runs.outputs import check_paths

_ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
_SEARCHED_LINES = 100
_CHUNK_BYTES = 2**16


class Destination(NamedTuple):
    results: Path
    errors: Path
    may_overwrite: bool

    @classmethod
    def beside(cls, results: Path, may_overwrite: bool) -> "Destination":
        results = results.expanduser()
        name = results.name.removesuffix(".jsonl").removesuffix(".results")
        return cls(results, results.parent / f"{name}.errors.jsonl", may_overwrite)

    def check(self, source: Path | None) -> None:
        """Raises SettingError."""
        outputs = {"--output": self.results, "the errors beside --output": self.errors}
        check_paths(outputs, {"requests": source})
        for path in outputs.values():
            if path.exists() and not path.is_file():
                raise SettingError(f"{str(path)!r} is not a plain file; name another --output")
            if os.path.lexists(path) and not self.may_overwrite:
                raise SettingError(f"{str(path)!r} exists; name another --output, or --overwrite")


def open_source(path: Path) -> IO[bytes]:
    """It is read twice, so it cannot be a pipe."""
    try:
        if path.exists() and not path.is_file():
            raise SettingError(f"{str(path)!r} is not a plain file")
        return path.open("rb")
    except OSError as error:
        raise SettingError(f"cannot read {str(path)!r}: {error.strerror}") from None


def find_endpoint(file: IO[bytes]) -> str:
    """The first good `url` near its start. What is wrong with a line is the gateway's to say."""
    for line in islice(_lines(file), _SEARCHED_LINES):
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            if (url := json.loads(b"".join(line.pieces or ()))["url"]) in _ENDPOINTS:
                return str(url)
    return _ENDPOINTS[0]


def _lines(file: IO[bytes]) -> Iterator[TextLine]:
    splitter = LineSplitter()
    with contextlib.suppress(UnicodeError):
        while chunk := file.read(_CHUNK_BYTES):
            yield from splitter.split(chunk)
        yield from splitter.split(b"")


@contextlib.contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """A name beside it, so that no half of a download is taken for the whole."""
    partial = path.with_name(f".baton-{secrets.token_hex(6)}.partial")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)
