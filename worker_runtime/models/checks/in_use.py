"""The fast paths that a process uses, from which each is dropped as it fails."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from worker_runtime.backend import LoadError
from worker_runtime.fast_paths import FastPath, FastPaths, without
from worker_runtime.models.checks.verdict import Outcome, Verdict

log = logging.getLogger(__name__)

T = TypeVar("T")


class PathsInUse:
    def __init__(self, device: torch.device, paths: FastPaths) -> None:
        self.device = device
        self.paths = paths

    def drop(self, path: FastPath, verdict: Verdict) -> None:
        self.paths = without(self.paths, [path])
        # Most paths do not apply somewhere, but serving without Triton is far slower.
        expected = verdict.outcome is Outcome.NOT_APPLICABLE and path is not FastPath.TRITON
        level = logging.INFO if expected else logging.WARNING
        log.log(level, "serving without fast path %s (%s)", path, verdict)

    def attempt(self, path: FastPath, prepare: Callable[[], T]) -> T | None:
        """What `prepare` returns, or None if the path is not in use or now fails."""
        if path not in self.paths:
            return None
        log.info("trying fast path %s", path)
        try:
            prepared = prepare()
            self._wait()  # a kernel's error comes late, and would be laid on the next path
            return prepared
        except Exception as error:  # what Triton and CUDA's libraries raise has no common base
            # Plain torch needs no less memory than Triton, so that is for the user to settle.
            if path is FastPath.TRITON and isinstance(error, torch.OutOfMemoryError):
                raise
            verdict = Verdict.of(error)
        try:
            self._wait()
        except RuntimeError as error:
            raise LoadError(
                f"fast path {path} left {self.device} unusable ({verdict}): "
                f"start again with --fast-paths auto,-{path}"
            ) from error
        self.drop(path, verdict)
        return None

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
