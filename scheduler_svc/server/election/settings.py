"""What can be set on the election."""

import re
from dataclasses import dataclass
from pathlib import Path

from baton.config.settings import SettingError, Settings, option

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAMESPACE_AND_NAME = re.compile(rf"(?=.{{1,63}}/.{{1,253}}$){_LABEL}/{_LABEL}(\.{_LABEL})*")


@dataclass(frozen=True, kw_only=True)
class LeaseSettings(Settings):
    """Which schedulers take turns."""

    lease: str | None = option(
        None, "NAMESPACE/NAME of a Kubernetes Lease. Its holder serves, and the others stand by."
    )
    lease_duration_s: int = option(
        10, "How long a standby waits for a leader that has gone silent.", minimum=1, maximum=3600
    )
    in_cluster: bool = option(False, "Reach the lease as this pod's service account.")
    kubeconfig: Path | None = option(None, "Or by the current context of this file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        ways = self.in_cluster + (self.kubeconfig is not None)
        if self.lease is None:
            if ways:  # or two schedulers that were meant to take turns would both serve
                raise SettingError("--in-cluster and --kubeconfig need --lease NAMESPACE/NAME")
        elif not _NAMESPACE_AND_NAME.fullmatch(self.lease):
            raise SettingError(
                "--lease must be NAMESPACE/NAME, in lower-case letters, digits and dashes, "
                f"not {self.lease[:80]!r}"
            )
        elif ways != 1:
            raise SettingError("--lease needs exactly one of --in-cluster and --kubeconfig")
