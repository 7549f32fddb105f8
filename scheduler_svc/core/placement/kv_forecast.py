"""The part of the filter that asks whether a worker will still have room as its answers grow."""

from math import ceil
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Attempt, Request, Worker
from scheduler_svc.core.state.reasons import Cause, Wait
from scheduler_svc.core.state.view import Candidate, ClusterView


class _KnownAnswer(NamedTuple):
    """One with `ignore_eos`, whose length is known."""

    steps: int  # until it has ended at the latest
    tokens: float  # not yet granted
    blocks: int  # that only it holds


def lack(view: ClusterView, request: Request, candidate: Candidate) -> Wait | None:
    """Whether it would crowd out the requests that it cannot displace. The rest do not count."""
    worker, growth = candidate.worker, candidate.worker.growth
    if request.promoted or not worker.runners:
        return None
    own_tokens = 0.0
    if candidate.decodes:
        certain = request.ignore_eos
        to_go = growth.tokens_to_go(request.limit, worker.next_grant(request), certain)
        own_tokens = to_go * (1 if certain else growth.ratio)
    grown_blocks = (growth.expected_tokens + own_tokens) / worker.spec.block_tokens
    short = candidate.blocks + grown_blocks - worker.free_blocks
    could_be_less = growth.tokens[True] or request.ignore_eos or worker.stopping
    if short > 0 and (could_be_less or worker.has_victims_for(request)):
        short = _peak_short(view, request, candidate, own_tokens)
    return Wait(Cause.KV_FORECAST, worker.name, ceil(short)) if short > 0 else None


def _peak_short(
    view: ClusterView, request: Request, candidate: Candidate, own_tokens: float
) -> float:
    """Plays the answers forward. Those of known length end, and give their blocks back."""
    worker, cutoff = candidate.worker, view.settings.preemptible_above(request.preemptor_priority)
    freed = worker.returning_blocks(worker.hashes_of(request))
    peers: list[Attempt] = []
    for attempt in worker.attempts.values():
        if not attempt.blocks or attempt.leaving or attempt.request is request:
            continue
        if attempt.request.victim_priority > cutoff:
            freed.add(attempt.hashes, attempt.blocks)
        elif attempt.has_slot:
            peers.append(attempt)
    if not peers:
        return 0

    guessed_tokens = 0.0
    known: list[_KnownAnswer] = []
    for peer in peers:
        if peer.decodes and peer.request.ignore_eos:
            steps = _steps_left(worker, peer.request, peer.prefilled)
            own_blocks = peer.blocks - worker.kv.shared(peer.hashes)
            known.append(_KnownAnswer(steps, peer.forecast_tokens, own_blocks))
        else:
            guessed_tokens += peer.forecast_tokens * worker.growth.ratio
    if candidate.decodes and request.ignore_eos:
        known.append(
            _KnownAnswer(_steps_left(worker, request, False), own_tokens, candidate.blocks)
        )
    else:
        guessed_tokens += own_tokens

    spare = worker.free_blocks + freed.blocks - candidate.blocks
    lead_tokens = view.settings.grant_tokens // 2 + worker.spec.block_tokens
    peak_tokens = _peak_growth(known, lead_tokens, worker.spec.block_tokens)
    return (guessed_tokens + peak_tokens) / worker.spec.block_tokens - spare


def _steps_left(worker: Worker, request: Request, prefilled: bool) -> int:
    steps = request.limit - request.length
    if not prefilled:
        steps += tuning.HAND_OFF_STEPS + request.unfilled_tokens // worker.spec.batch_tokens
    return steps


def _peak_growth(known: list[_KnownAnswer], lead_tokens: int, block_tokens: int) -> float:
    """The most that these answers ever add to today's use. It peaks just before one ends."""
    known.sort()
    peak, freed_tokens = 0.0, 0
    to_go = sum(answer.tokens for answer in known)
    for ended, (steps, tokens, blocks) in enumerate(known):
        others = len(known) - ended - 1
        to_go -= tokens
        peak = max(peak, tokens + min(to_go, others * (steps + lead_tokens)) - freed_tokens)
        freed_tokens += blocks * block_tokens
    return peak
