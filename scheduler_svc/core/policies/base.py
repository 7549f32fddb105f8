"""What a policy is, and what it may look at."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from scheduler_svc.core.messages import Role
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.request import Key
from scheduler_svc.core.state.view import ClusterView, recent_slack


class Outlook:
    """The cluster as a policy sees it. With no workers, every figure is zero."""

    def __init__(self, view: ClusterView) -> None:
        self.now_s = view.now_s
        lending, workers = view.settings.lending, view.fleet.healthy
        self._workers = [
            w for w in workers if w.role is not Role.DECODE or (lending and w.spec.can_lend)
        ]

    def block_hashes(self, request: Request) -> Sequence[int]:
        """Two prompts share a prefix as far as these agree."""
        return self._workers[0].hashes_of(request) if self._workers else ()

    def cached_tokens(self, request: Request) -> int:
        """The longest prefix of its prompt that some worker is believed to have."""
        if request.hash_blocks is None:
            return 0
        return max(
            (w.kv.cached(w.hashes_of(request)) * w.spec.block_tokens for w in self._workers),
            default=0,
        )

    def prefill_ms(self, request: Request) -> float:
        """The time that the rest of its prompt would take on a worker with nothing else to do."""
        if not self._workers:
            return 0.0
        if attempt := request.attempt:
            start = request.length - request.unfilled_tokens
            return attempt.worker.timing.prefill_ms(start, request.length)
        return self._workers[0].timing.prefill_ms(self.cached_tokens(request), request.length)

    def uncached_ms(self, request: Request) -> float:
        """The most that `prefill_ms` could be. It needs no hashing, so it is cheap."""
        return self._workers[0].timing.prefill_ms(0, request.length) if self._workers else 0.0

    def prefill_capacity(self, urgency: int) -> tuple[float, float]:
        """What the decodes leave for prompts of this urgency, where an idle worker gives 1.

        First from all workers in the long run, then from the best one in a burst.
        """
        total = best = 0.0
        for worker in self._workers:
            slack = recent_slack(worker, self.now_s)
            total += slack.steady_speed(urgency)
            best = max(best, slack.burst_speed(urgency))
        return total, best

    def start_delay_ms(self) -> float:
        """The mean wait before a batch ordered now would start."""
        waits_s = [max(0.0, worker.free_at_s - self.now_s) for worker in self._workers]
        return 1e3 * sum(waits_s) / max(1, len(waits_s))


class Policy(ABC):
    """Gives each request a key. Lower keys go first, and equal ones in order of arrival."""

    name: str = ""
    needs_cache = False

    @abstractmethod
    def key(self, request: Request, outlook: Outlook) -> Key:
        """Called once, when the request arrives."""

    def review(self, requests: Sequence[Request], outlook: Outlook) -> Sequence[Key]:
        """New keys for the prompts being prefilled and those at the front of the queue.

        Override it if keys go stale. It is called often, with a bounded number of requests.
        """
        return [request.key for request in requests]

    @property
    def reviews(self) -> bool:
        return type(self).review is not Policy.review
