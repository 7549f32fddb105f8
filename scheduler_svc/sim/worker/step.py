"""One modelled step, from its launch to its end."""

from dataclasses import dataclass
from math import inf

from baton.costs import StepShape
from scheduler_svc.sim.worker.memory import ModelledSequence

Chunks = dict[ModelledSequence, range]  # the positions that are really computed


@dataclass(slots=True, eq=False)
class ModelledStep:
    decodes: list[ModelledSequence]
    chunks: Chunks
    has_batch: bool  # though nothing may be left of its chunks
    shape: StepShape
    duration_ms: float = 0.0
    launch_next_s: float = inf

    def has(self, sequence: ModelledSequence) -> bool:
        return sequence in self.chunks or sequence in self.decodes
