"""One model and its core. Events go in as they happen, and one plan a loop turn comes out."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from math import inf
from time import monotonic

from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.server.requests.cache_salts import CacheSalts
from scheduler_svc.server.requests.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# A timer this late means that the process was frozen, and reports may be waiting to be read.
_FROZEN_AFTER_S = 0.5
_THAW_S = 0.1


class Model:
    def __init__(
        self,
        name: str,
        aliases: tuple[str, ...],
        settings: CoreSettings,
        salts: CacheSalts,
        attempt_ids: Iterator[int],
        execute: Callable[["Model", Plan, float], None],  # also takes the plan's time
        crash: Callable[[Exception], None],
    ) -> None:
        self.name = name
        self.aliases = aliases
        self.adapters: frozenset[str] = frozenset()
        self.settings = settings
        self.salts = salts
        self.core = Scheduler(settings, attempt_ids)
        self.vocabulary: Vocabulary | None = None  # until a worker has supplied it
        self.joining = asyncio.Lock()
        self._execute = execute
        self._crash = crash
        self._policy_name = settings.policy
        self._loop = asyncio.get_running_loop()
        self._plan_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = inf

    def plan_soon(self) -> None:
        """Call it after telling the core of any event."""
        if not self._plan_due:
            self._plan_due = True
            self._loop.call_soon(self._plan)

    def _plan(self) -> None:
        now_s = monotonic()
        if now_s > self._timer_at_s + _FROZEN_AFTER_S:
            self._set_timer(inf)
            self._loop.call_later(_THAW_S, self._plan)
            return
        self._plan_due = False
        try:
            plan = self.core.plan(now_s)
            self._execute(self, plan, now_s)
        except Exception as error:  # the core's state can no longer be trusted
            self._crash(error)
            return
        # A timer that is too early costs one idle plan, which is less than moving it every time.
        if plan.wake_at_s is not None and plan.wake_at_s < self._timer_at_s:
            self._set_timer(max(plan.wake_at_s, monotonic()))
        if self.core.policy_name != self._policy_name:
            self._log_policy()

    def _set_timer(self, at_s: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at_s = None, at_s
        if at_s < inf:
            self._timer = self._loop.call_later(timer_delay_s(at_s), self._on_timer)

    def _on_timer(self) -> None:
        if monotonic() <= self._timer_at_s + _FROZEN_AFTER_S:
            self._timer, self._timer_at_s = None, inf
        self.plan_soon()

    def _log_policy(self) -> None:
        self._policy_name = self.core.policy_name
        if self._policy_name != self.settings.policy:
            log.warning(
                "model %s uses the policy %s, because %s needs a prefix cache and there is none",
                *(self.name, self._policy_name, self.settings.policy),
            )


def timer_delay_s(at_s: float) -> float:
    """uvloop rounds to milliseconds, and a timer that fired early would spin."""
    return max(at_s - monotonic(), 0.0) + 0.001
