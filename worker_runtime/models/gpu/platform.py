"""The platform of an NVIDIA GPU. It imports Triton only if that fast path is in use."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from worker_runtime.backend import LoadError
from worker_runtime.fast_paths import ON_GPU, FastPath, FastPaths, listed, parse_fast_paths, without
from worker_runtime.models.checkpoint.config import ModelConfig, ModelShape
from worker_runtime.models.checks.case import STAND_IN, Case
from worker_runtime.models.checks.in_use import PathsInUse, T
from worker_runtime.models.checks.isolation import Child
from worker_runtime.models.checks.sequence import Check, check_paths
from worker_runtime.models.checks.verdict import CheckError, Outcome
from worker_runtime.models.gpu import checks, green, sizes
from worker_runtime.models.gpu.lane import CudaLane
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.models.plain.runner import PlainRunner
from worker_runtime.models.torch_backend import Runner
from worker_runtime.settings import ModelSettings, Phase

log = logging.getLogger(__name__)

_NATIVE_ONLY = (
    FastPath.GRAPHS,
    FastPath.TILINGS,
    FastPath.CUDNN,
    FastPath.EARLY_LAUNCH,
    FastPath.THIN_PRODUCTS,
)


class GpuPlatform:
    def __init__(
        self,
        settings: ModelSettings,
        in_use: PathsInUse,
        make_lane: Callable[[], CudaLane],
        decode_sms: int | None = None,
    ) -> None:
        self.device = in_use.device
        self._settings = settings
        self._in_use = in_use
        self._make_lane = make_lane
        self._decode_sms = decode_sms
        torch.cuda.set_device(self.device)
        # Plain attention meets a new shape at every step, and cuDNN would plan anew for each.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @classmethod
    def whole(cls, settings: ModelSettings, device: torch.device) -> "GpuPlatform":
        paths = without(parse_fast_paths(settings.fast_paths) & ON_GPU, [FastPath.GREEN_CONTEXTS])
        return cls(settings, PathsInUse(device, paths), lambda: CudaLane(device))

    @classmethod
    def split(
        cls,
        decode: ModelSettings,
        prefill: ModelSettings,
        device: torch.device,
        decode_sms: int | None,
    ) -> tuple["GpuPlatform", "GpuPlatform"]:
        """The decode worker's and the prefill worker's. A check of one holds for both."""
        in_use = PathsInUse(device, parse_fast_paths(decode.fast_paths) & ON_GPU)
        sms = green.choose_decode_sms(device, decode_sms)
        lanes = functools.cache(lambda: green.split_lanes(in_use, sms))
        first = cls(decode, in_use, lambda: lanes()[0], sms)
        return first, cls(prefill, in_use, lambda: lanes()[1], sms)

    @property
    def fast_paths(self) -> FastPaths:
        return self._in_use.paths

    @property
    def pass_tokens(self) -> int:
        with_triton = FastPath.TRITON in self.fast_paths
        return sizes.pass_tokens(self._settings) if with_triton else PlainRunner.pass_tokens

    @functools.cached_property
    def lane(self) -> CudaLane:
        """Made on first use, which comes after the check of green contexts."""
        return self._make_lane()

    def check(self, shape: ModelShape, dtype: torch.dtype) -> None:
        """In a child process, since this one would never recover from a hang or a bad access."""
        if not isinstance(shape, ModelConfig):
            self._in_use.paths = without(self.fast_paths, _NATIVE_ONLY)
        if not self.fast_paths:
            return
        case = Case.of(self._settings, self.device, dtype, _config(shape), self._decode_sms)
        if self._decode_sms:  # one of a pair, which checks for the other too
            case = replace(case, prepared=Phase.PREFILL | Phase.DECODE)
        with Child(case.fast_path_timeout_s) as child:
            for path, verdict in check_paths(self.fast_paths, self._checker(case, child)):
                if verdict.outcome is not Outcome.OK:
                    self._in_use.drop(path, verdict)
        torch.cuda.empty_cache()

    def attempt(self, path: FastPath, prepare: Callable[[], T]) -> T | None:
        return self._in_use.attempt(path, prepare)

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def working_bytes(self, config: ModelShape, dtype: torch.dtype) -> int:
        if FastPath.TRITON not in self.fast_paths:
            total_bytes = torch.cuda.get_device_properties(self.device).total_memory
            return sizes.plain_working_bytes(self._settings, config, dtype, total_bytes)
        graphs = FastPath.GRAPHS in self.fast_paths
        return sizes.working_bytes(self._settings, config, dtype, graphs)

    def runner(self, model: Transformer, cache: Tensor) -> Runner:
        torch.cuda.synchronize(self.device)  # the weights were written on another stream
        self.lane.enter()
        # A path that one worker of a pair has no use for may still serve the other.
        self._in_use = PathsInUse(self.device, self.fast_paths)
        runner: Runner | None = None
        if FastPath.TRITON in self.fast_paths:
            from worker_runtime.models.gpu.tuning import fastest_runner

            runner = fastest_runner(model, cache, self._settings, self.lane, self._in_use)
        torch.cuda.empty_cache()
        log.info("fast paths in use: %s", listed(self.fast_paths))
        return runner or PlainRunner(model, cache, self.lane.enter)

    def _checker(self, case: Case, child: Child) -> Check:
        log.info("checking plain torch on %s", self.device)
        try:
            child.call(checks.PLAIN, case)
        except CheckError as error:
            if error.verdict.outcome is not Outcome.FAILED:
                raise LoadError(
                    f"plain torch does not work on {self.device} ({error}): "
                    "see `baton doctor`, or use --device cpu"
                ) from error
            # As on a GPU that admits one process at a time.
            log.warning("checking fast paths in this process, since a child %s", error)
            return functools.partial(checks.check_path, case)
        return functools.partial(child.call, checks.PATH, case)


def _config(shape: ModelShape) -> ModelConfig:
    """Another's forward pass uses only Baton's attention and sampling."""
    if isinstance(shape, ModelConfig):
        return shape
    return replace(
        STAND_IN,
        vocab_size=shape.vocab_size,
        context_tokens=shape.context_tokens,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim + shape.head_dim % 2,
    )
