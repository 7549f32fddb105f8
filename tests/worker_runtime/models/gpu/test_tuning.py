import dataclasses

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

from worker_runtime.models.checks.verdict import CheckError
from worker_runtime.models.gpu.tuning import choose


@dataclasses.dataclass(frozen=True)
class Variant:
    ms: float = 10
    out: float = 1
    runs: bool = True

    def __call__(self):
        if not self.runs:
            raise OutOfResources(2, 1, "shared memory")
        return torch.full((1, 4), float(self.out))


def best_of(*variants):
    changes = [lambda _, variant=variant: variant for variant in variants]
    return choose(Variant(), changes, lambda ops: ops, lambda run: run.ms, limit=0.02)


@pytest.mark.parametrize(
    ("candidate", "kept"),
    [
        (Variant(ms=9, out=1.01), True),
        (Variant(ms=9.99), False),
        (Variant(ms=1, runs=False), False),
    ],
)
def test_a_variant_is_kept_only_if_it_fits_and_is_faster(candidate, kept):
    assert best_of(candidate, Variant(ms=11)) == (candidate if kept else Variant())


@pytest.mark.parametrize(("out", "said"), [(1.5, "off by 50.0%"), (torch.nan, "NaN")])
def test_a_variant_that_disagrees_fails_its_whole_path(out, said):
    with pytest.raises(CheckError, match=said):
        best_of(Variant(ms=9), Variant(ms=1, out=out))
