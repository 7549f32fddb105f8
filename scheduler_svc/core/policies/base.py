"""What a policy is, and what it may look at."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.request import Key
from scheduler_svc.core.state.view import ClusterView, recent_slack
from scheduler_svc.core.state.worker_group import for_prompts


class Outlook:
    """The cluster as a policy sees it. With no workers, every figure is zero."""

    def __init__(self, view: ClusterView) -> None:
        self.now_s = view.now_s
        self._fleet = view.fleet
        self._groups = [group for group in view.fleet.groups if group.prefills]
        self._example = next(iter(self._groups[0].workers)) if self._groups else None

    @cached_property
    def _sample(self) -> list[tuple[Worker, float]]:
        """Workers from the least to the most loaded, each with the number that it stands for."""
        sample, most = [], tuning.OUTLOOK_WORKERS
        for group in self._groups:
            if (size := len(group.workers)) <= most:
                sample += [(worker, 1.0) for worker in group.workers]
            else:
                index, share = group.sorted_by(for_prompts), size / most
                sample += [(index[int((place + 0.5) * share)], share) for place in range(most)]
        return sample

    def block_hashes(self, request: Request) -> Sequence[int]:
        """Two prompts share a prefix as far as these agree."""
        return self._example.prefix_of(request) if self._example else ()

    def cached_tokens(self, request: Request) -> int:
        """The longest prefix of its prompt that some worker is believed to have."""
        if request.hash_blocks is None:
            return 0
        holders = self._fleet.prefixes.holders(self.block_hashes(request))[: tuning.PREFIX_HOLDERS]
        # A prefix that is too short for the index is on many workers, or matters little.
        workers = [*filter(self._fleet.prefills, holders)] or [each for each, _ in self._sample]
        on_host = [w.host.kv.cached(w.hashes_of(request)) * w.spec.block_tokens for w in workers]
        return max([*on_host, *(worker.cached_tokens(request) for worker in workers)], default=0)

    def prefill_ms(self, request: Request) -> float:
        """The time that the rest of its prompt would take on a worker with nothing else to do."""
        if not self._example:
            return 0.0
        if attempt := request.attempt:
            start = request.length - request.unfilled_tokens
            return attempt.worker.timing.prefill_ms(start, request.length)
        return self._example.timing.prefill_ms(self.cached_tokens(request), request.length)

    def uncached_ms(self, request: Request) -> float:
        """The most that `prefill_ms` could be. It needs no hashing, so it is cheap."""
        return self._example.timing.prefill_ms(0, request.length) if self._example else 0.0

    def prefill_capacity(self, urgency: int) -> tuple[float, float]:
        """What the decodes leave for prompts of this urgency, where an idle worker gives 1.

        First from all workers in the long run, then from the best one in a burst.
        """
        total = best = 0.0
        for worker, count in self._sample:
            slack = recent_slack(worker, self.now_s)
            total += count * slack.steady_speed(urgency)
            best = max(best, slack.burst_speed(urgency))
        return total, best

    def start_delay_ms(self) -> float:
        """The mean wait before a batch ordered now would start."""
        waits_ms = [count * worker.wait_ms(self.now_s) for worker, count in self._sample]
        return sum(waits_ms) / max(1, self._fleet.capacity.prefillers)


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
