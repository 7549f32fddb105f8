"""What can be set on a prefill worker."""

from dataclasses import dataclass

from baton.config.settings import option
from worker_runtime.settings import Phase, WorkerSettings


@dataclass(frozen=True, kw_only=True)
class PrefillSettings(WorkerSettings):
    lending: bool = option(
        True,
        "Let the scheduler have this worker decode too. Without that, it spends no time or memory "
        "on decode graphs.",
    )

    @property
    def phases(self) -> Phase:
        return Phase.PREFILL | Phase.DECODE if self.lending else Phase.PREFILL
