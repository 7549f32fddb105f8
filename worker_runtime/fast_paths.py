"""The optional ways to run faster than plain torch, and how `--fast-paths` chooses among them."""

from collections.abc import Iterable
from enum import StrEnum

from baton.config.settings import SettingError


class FastPath(StrEnum):
    """Each comes after the one that it needs."""

    TRITON = "triton"
    GRAPHS = "graphs"
    TILINGS = "tilings"
    CUDNN = "cudnn"
    EARLY_LAUNCH = "early-launch"
    THIN_PRODUCTS = "thin-products"
    GREEN_CONTEXTS = "green-contexts"
    CUBLAS_SM_TARGET = "cublas-sm-target"
    CUDA_IPC = "cuda-ipc"
    PACKED_WEIGHTS = "packed-weights"


FastPaths = frozenset[FastPath]

NEEDS = {
    FastPath.GRAPHS: FastPath.TRITON,
    FastPath.TILINGS: FastPath.TRITON,
    FastPath.CUDNN: FastPath.TRITON,
    FastPath.EARLY_LAUNCH: FastPath.TRITON,
    FastPath.THIN_PRODUCTS: FastPath.TRITON,
    FastPath.CUBLAS_SM_TARGET: FastPath.GREEN_CONTEXTS,
}
ON_CPU = frozenset({FastPath.PACKED_WEIGHTS})
ON_GPU = frozenset(FastPath) - ON_CPU
AUTO = frozenset(FastPath) - {FastPath.CUBLAS_SM_TARGET}  # which has not been measured


def parse_fast_paths(text: str) -> FastPaths:
    """Reads the list from left to right. One that starts by leaving out starts from `auto`."""
    words = [word.strip() for word in text.split(",")]
    paths = AUTO if words[0].startswith("-") else frozenset()
    for word in words:
        if word == "auto":
            paths |= AUTO
        elif word.startswith("-"):
            paths = without(paths, [_named(word[1:])])
        elif word != "none":
            paths |= with_needs(_named(word))
        elif len(words) > 1:
            raise SettingError(f"--fast-paths none must stand alone, not in {text!r}")
    return paths


def with_needs(path: FastPath) -> FastPaths:
    return frozenset({path, NEEDS.get(path, path)})


def without(paths: FastPaths, left_out: Iterable[FastPath]) -> FastPaths:
    """Also takes away the paths that need one of those."""
    gone = set(left_out)
    return frozenset(path for path in paths if gone.isdisjoint(with_needs(path)))


def listed(paths: FastPaths) -> str:
    """As `--fast-paths` takes them."""
    return ",".join(path for path in FastPath if path in paths) or "none"


def _named(name: str) -> FastPath:
    try:
        return FastPath(name)
    except ValueError:
        raise SettingError(
            f"--fast-paths has no {name!r}: use auto, none, or some of {', '.join(FastPath)}"
        ) from None
