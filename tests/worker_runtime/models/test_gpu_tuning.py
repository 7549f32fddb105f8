import dataclasses

import pytest
import torch

pytest.importorskip("triton")

from worker_runtime.models.gpu.tuning import Trial, choose


@dataclasses.dataclass(frozen=True)
class Variant:
    ms: float = 10
    out: float = 1
    runs: bool = True

    def __call__(self):
        if not self.runs:
            raise RuntimeError("out of shared memory")
        return torch.full((4,), float(self.out))


class Lane:
    def time_ms(self, run, graphed):
        return run.ms


@pytest.mark.parametrize(
    ("candidate", "kept"),
    [
        (Variant(ms=9, out=1.01), True),
        (Variant(ms=9.99), False),
        (Variant(ms=1, out=1.5), False),
        (Variant(ms=1, out=torch.nan), False),
        (Variant(ms=1, runs=False), False),
    ],
)
def test_a_variant_is_kept_only_if_it_runs_agrees_and_is_faster(candidate, kept):
    changes = [lambda _: candidate, lambda _: Variant(ms=11)]
    chosen = choose(Variant(), changes, Trial(lambda ops: ops, error=0.02), Lane())
    assert chosen == (candidate if kept else Variant())
