"""A simulated cluster whose core is timed. It uses only names that the release has too."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from time import process_time

from baton.profile import BUILT_IN
from scheduler_svc.core.messages import Role, WorkerSpec
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.cluster import Cluster

PROFILE = BUILT_IN["h100-llama3-8b"]
# As in the goodput suites.
_WORKER = WorkerSpec(
    name="worker",
    role=Role.MIXED,
    weights="weights",
    context_tokens=PROFILE.context_tokens,
    block_tokens=16,
    kv_bytes_per_token=PROFILE.kv_bytes_per_token,
    kv_blocks=400_000 // 16,
    max_sequences=256,
    batch_tokens=2048,
    costs=PROFILE.costs,
    host_blocks=int(PROFILE.host_gib * 2**30) // (16 * PROFILE.kv_bytes_per_token),
    can_prefetch=True,
)


class TimedCluster(Cluster):
    def __init__(self, settings: CoreSettings | None = None, profile=PROFILE) -> None:
        super().__init__(settings or CoreSettings(), profile, check=False)
        self.calls_s: dict[str, list[float]] = defaultdict(list)  # CPU time, by method
        for name in ("submit", "report", "plan", "leave"):
            setattr(self.core, name, self._timed(name, getattr(self.core, name)))

    def add_worker(self, **changes: object) -> None:
        self.start_worker(replace(_WORKER, costs=self.profile.costs, **changes))

    def add_fleet(self, workers: int, **changes: object) -> None:
        """Half prefill and half decode."""
        for role in (Role.PREFILL, Role.DECODE):
            for number in range(workers // 2):
                self.add_worker(name=f"{role}-{number}", role=role, **changes)

    def run_for(self, duration_s: float) -> None:
        self.run(until_s=self.clock.now_s + duration_s)

    def take_cpu_s(self) -> float:
        """All that the core has spent since this was last called."""
        cpu_s = sum(map(sum, self.calls_s.values()))
        self.calls_s.clear()
        return cpu_s

    def _timed(self, name: str, method: Callable[..., object]) -> Callable[..., object]:
        def run(*arguments: object) -> object:
            began_s = process_time()
            result = method(*arguments)
            self.calls_s[name].append(process_time() - began_s)
            return result

        return run
