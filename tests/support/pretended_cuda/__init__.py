"""A pretended NVIDIA GPU, on which the product's CUDA code runs unchanged.

    subprocess.run([sys.executable, "-m", "baton_cli", "decode", ...], env=environment())
    environment(faults={"capture": "error"}, capability=(8, 9))     # see `Machine`
    python -m tests.support.pretended_cuda pytest -m gpu ...        # any module, from a shell

Each Python process with that environment gets the GPU when it imports torch, and so do its
children. Tensors on it are really the CPU's, and kernels run in Triton's interpreter, so use a tiny
model with `--kv-tokens 256 --max-sequences 4 --batch-tokens 16`. Its times mean nothing: each is
shorter than the last, so that start-up keeps every variant that it tries.

It is strict where CUDA is. `tensors`, `streams`, `graphs`, `kernels` and `driver` each say how.
"""

import dataclasses
import functools
import json
import os
from pathlib import Path

_VARIABLE = "PRETENDED_CUDA"


@dataclasses.dataclass
class Machine:
    gpus: int = 1
    capability: tuple[int, int] = (9, 0)
    sms: int = 16
    memory_gib: float = 4
    driver_cuda: int = 13000  # as cuDriverGetVersion gives it
    torch_cuda: str | None = "13.0"
    missing: tuple[str, ...] = ()  # modules that cannot be imported
    # From a place to "wrong", "error", "illegal", "hang" or "crash". A place is a kernel's name,
    # "capture", "replay", "cudnn", "early", "green", "cublas", "ipc" or "context".
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    # Which processes meet the faults: "all", "checks" (the product's children) or "workers".
    faults_in: str = "all"
    # A folder in which processes keep kernels' results for one another, which saves much time.
    remembered: str | None = None


def environment(**machine):
    here = Path(__file__).parent
    path = [here / "site", here.parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        _VARIABLE: json.dumps(dataclasses.asdict(Machine(**machine))),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1",
    }


def is_pretended():
    return _VARIABLE in os.environ


@functools.cache
def machine():
    return Machine(**json.loads(os.environ[_VARIABLE]))
