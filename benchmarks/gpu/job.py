"""One job of a run: what it is told, and its process's entry point."""

import contextlib
import json
import pkgutil
import random
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.results import Results

# By module and function, so that a job imports only what it uses.
_FUNCTIONS = {
    "doctor": "checks:doctor",
    "tests": "checks:tests",
    "mixed": "serving:mixed",
    "split": "serving:split",
    "split-sm-target": "serving:split_with_sm_target",
    "split-connections": "serving:split_with_connections",
    "generate": "reference:generate",
    "logits": "reference:logits",
    "steps": "step_times:baton",
    "plain": "step_times:plain",
    "host": "host_loads:measure",
    "cpu": "cpu:throughput",
}


class Job(NamedTuple):
    name: str
    run: float  # when the command began, in Unix seconds
    folder: str
    model: str
    device: str
    shrink: int  # divides batches and lengths
    fast_paths: str

    @property
    def results(self) -> Results:
        return Results(Path(self.folder))

    @property
    def is_tiny(self) -> bool:
        return self.shrink > 1

    @property
    def output_tokens(self) -> int:
        return max(self.size(128), 2)

    def size(self, full: int) -> int:
        return -(-full // self.shrink)

    def prompts(self, vocab_size: int, count: int = 64, tokens: int = 1024) -> list[list[int]]:
        """New ones each time, so that a prefix cache gains nothing."""
        length = self.size(tokens)
        return [random.choices(range(vocab_size), k=length) for _ in range(self.size(count))]

    def config(self) -> dict[str, Any]:
        """The model's config.json."""
        from worker_runtime.models.checkpoint.config import BUILT_IN
        from worker_runtime.models.checkpoint.files import Checkpoint

        return dict(BUILT_IN.get(self.model) or Checkpoint(self.model, print).config())

    def model_settings(self) -> dict[str, Any]:
        """What every worker and backend of the run is given."""
        sizes = {"max_sequences": self.size(256), "batch_tokens": self.size(2048)}
        given = {"model": self.model, "device": self.device, "fast_paths": self.fast_paths}
        return given | sizes | {"random_weights": True}

    def record(self, **figures: float | str) -> None:
        self.results.add(self.run, self.name, figures)


class Failures:
    """Lets a job go on to its next figure after an error. The job still fails in the end."""

    def __init__(self) -> None:
        self._failed: list[str] = []

    def __enter__(self) -> "Failures":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._failed and kind is None:
            raise RuntimeError(f"not measured: {', '.join(self._failed)}")

    @contextlib.contextmanager
    def measuring(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            traceback.print_exc()
            self._failed.append(what)


if __name__ == "__main__":
    _job = Job(*json.loads(sys.argv[1]))
    pkgutil.resolve_name(f"benchmarks.gpu.{_FUNCTIONS[_job.name]}")(_job)
