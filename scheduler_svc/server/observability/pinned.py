"""How much work cannot be preempted, and why."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from scheduler_svc.core.state.entities import Worker
from scheduler_svc.server.requests.model import Model

log = logging.getLogger(__name__)

_LOG_EVERY_S = 60.0
_NAMED_REASONS = 3


class Pinned(NamedTuple):
    sequences: int
    blocks: int
    reasons: list[str]  # the commonest


def pinned_on(workers: Iterable[Worker]) -> Pinned:
    attempts = [attempt for worker in workers for attempt in worker.pinning]
    reasons = Counter(each.request.why_passed or "the caller's choice" for each in attempts)
    commonest = [reason for reason, _ in reasons.most_common(_NAMED_REASONS)]
    return Pinned(len(attempts), sum(attempt.blocks for attempt in attempts), commonest)


class PinnedLogger:
    def __init__(self) -> None:
        self._due_s = 0.0

    def tick(self, models: Iterable[Model], now_s: float) -> None:
        for model in models if now_s >= self._due_s else ():
            workers = model.core.workers
            if (pinned := pinned_on(workers)).sequences:
                self._due_s = now_s + _LOG_EVERY_S
                slots = sum(worker.spec.max_sequences for worker in workers)
                log.info(
                    "%d of the %d slots of %s are pinned, and cannot be preempted, because of %s",
                    *(pinned.sequences, slots, model.name, "; ".join(pinned.reasons)),
                )
