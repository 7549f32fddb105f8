"""What can be set on a decode worker."""

from dataclasses import dataclass

from baton.config.settings import option
from worker_runtime.settings import Phase, WorkerSettings


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(WorkerSettings):
    lending: bool = option(
        True,
        "Let the scheduler have this worker prefill too. Without that or --mixed, it prepares for "
        "no long chunk.",
    )
    mixed: bool = option(False, "Prefill too, whether or not lending is on.")

    @property
    def phases(self) -> Phase:
        return Phase.PREFILL | Phase.DECODE if self.lending or self.mixed else Phase.DECODE
