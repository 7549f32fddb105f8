"""Times a few steps at start-up, so that the scheduler can predict steps from the first one on."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from baton.costs import StepCosts, StepShape
from baton.profile import fit_costs
from worker_runtime.backend import Backend, Sampling, Slice
from worker_runtime.settings import ModelSettings, Phase

# Each probe runs twice, so calibration takes about twice this, plus any compiling of kernels.
_BUDGET_MS = 600.0
_GROWTH = 4


class _Probe(NamedTuple):
    sequences: int
    start: int
    tokens: int  # 1 is a decode

    def shape(self) -> StepShape:
        if self.tokens == 1:
            return StepShape(self.sequences, self.sequences * (self.start + 1))
        return StepShape().with_chunk(self.start, self.start + self.tokens)


def calibrate(backend: Backend, settings: ModelSettings) -> StepCosts:
    """Grows each dimension of a step in turn, while time is left. It overwrites the KV pool."""
    sweeps = _sweeps(backend, settings)
    samples = []
    left_ms = _BUDGET_MS
    while sweeps:
        sweep = sweeps.pop(0)
        probe = next(sweep, None)
        if probe is None:
            continue
        ms = _time(backend, probe, settings.block_tokens)
        samples.append((probe.shape(), ms))
        left_ms -= ms
        if 2 * ms < left_ms:
            sweeps.append(sweep)
    return fit_costs(samples)


def _sweeps(backend: Backend, settings: ModelSettings) -> list[Iterator[_Probe]]:
    room = backend.kv.blocks * settings.block_tokens
    longest = min(room, backend.card.context_tokens)
    chunk = min(settings.batch_tokens, 16)
    # Every worker times plain chunks, even one that will only decode: the scheduler asks it what
    # computing a victim again would cost, to choose between that and a swap.
    sweeps = [[_Probe(1, 0, n) for n in _sizes(chunk, min(settings.batch_tokens, longest))]]
    if Phase.DECODE in settings.phases:
        few = min(4, settings.max_sequences)
        sweeps.append([_Probe(count, 0, 1) for count in _sizes(1, settings.max_sequences)])
        sweeps.append([_Probe(few, start, 1) for start in _sizes(256, 16_384)])
    if Phase.PREFILL in settings.phases:
        sweeps.append([_Probe(1, start, chunk) for start in _sizes(512, 16_384)])

    def fits(probe: _Probe) -> bool:
        end = probe.start + probe.tokens
        blocks = probe.sequences * -(-end // settings.block_tokens)
        return end <= longest and blocks <= backend.kv.blocks

    return [filter(fits, sweep) for sweep in sweeps]


def _sizes(size: int, largest: int) -> Iterator[int]:
    while size < largest:
        yield size
        size *= _GROWTH
    yield largest


def _time(backend: Backend, probe: _Probe, block_tokens: int) -> float:
    each = -(-(probe.start + probe.tokens) // block_tokens)
    slices = [
        Slice([0] * probe.tokens, probe.start, list(range(first, first + each)), Sampling())
        for first in range(0, probe.sequences * each, each)
    ]
    times_ms = []
    for _ in range(2):  # the first may compile a kernel or touch new pages
        started = time.perf_counter()
        backend.launch(slices)()
        times_ms.append((time.perf_counter() - started) * 1000)
    return min(times_ms)
