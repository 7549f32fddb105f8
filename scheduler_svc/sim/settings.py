"""What can be set on a simulated cluster."""

from dataclasses import dataclass, replace

from baton.config.settings import Settings, option
from baton.decode_runs import REPORT_INTERVAL_MS
from baton.profile import Profile, load_profile


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(Settings):
    profile: str = option("h100-llama3-8b", "A built-in profile, or a file from `baton profile`.")
    prefill: int = option(2, "Prefill workers.", minimum=0, maximum=4096)
    decode: int = option(2, "Decode workers.", minimum=0, maximum=4096)
    kv_tokens: int = option(400_000, "Tokens of KV on each worker.", minimum=1)
    host_gib: float | None = option(
        None,
        "Host memory of each worker, for swaps and the cache. By default, the profile's.",
        minimum=0,
        maximum=2**20,
    )
    link_gb_s: float | None = option(
        None, "KV bandwidth in and out of each. By default, the profile's.", minimum=1e-6
    )
    block_tokens: int = option(16, "Tokens in a KV block.", minimum=1, maximum=4096)
    max_sequences: int = option(256, "Sequences that may run at once on each.", minimum=1)
    batch_tokens: int = option(2048, "Prompt tokens in one step.", minimum=1)
    batches_in_flight: int = option(2, "Batches ordered and not yet reported.", minimum=1)
    chunking: bool = option(True, "Compute long prompts in chunks.")
    overlap: bool = option(True, "Launch each step while the one before still runs.")
    report_interval_ms: float = option(
        REPORT_INTERVAL_MS,
        "Steps that only decode are reported together, this often. 0 reports each.",
        minimum=0,
        maximum=1000,
    )
    check: bool = option(False, "Check the invariants after every event. Much slower.")

    def load_profile(self) -> Profile:
        profile = load_profile(self.profile)
        host_gib = profile.host_gib if self.host_gib is None else self.host_gib
        return replace(profile, host_gib=host_gib, link_gb_s=self.link_gb_s or profile.link_gb_s)
