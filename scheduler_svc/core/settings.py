"""What can be set on the core."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.config.settings import SettingError, Settings, option


@dataclass(frozen=True, kw_only=True)
class TenantSettings(Settings):
    weight: float = option(1.0, "Its share, relative to other tenants.", minimum=1e-6)
    kv_quota_tokens: int | None = option(
        None, "Most KV that its requests may hold together.", minimum=2
    )
    cache_group: str | None = option(None, "Tenants of one group share cached prefixes.")
    requests_per_minute: int | None = option(None, "Most requests in a minute.", minimum=1)
    tokens_per_minute: int | None = option(
        None, "Most tokens of prompts and answers in a minute.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class Targets(Settings):
    ttft_slo_ms: float = option(0.0, "Target time to the first token. 0 is none.", minimum=0)
    tpot_slo_ms: float = option(0.0, "Target mean time a later token. 0 is none.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class CoreSettings(Settings):
    policy: str = option(
        "deadline",
        "Order within a priority: deadline, fcfs, lpm, dfs-weight, lof, sjf, random, or a plug-in.",
    )
    score: tuple[str, ...] = option(
        (), "A plug-in whose score is added to the built-in ones when a worker is chosen."
    )
    shortlist: int = option(
        2,
        "Workers of each kind that an index offers for a request. 0 weighs all, as --score does.",
        minimum=0,
        maximum=2**20,
    )
    higher_priority_first: bool = option(False, "Treat a higher priority value as more urgent.")
    preemption_threshold: int = option(
        0, "A victim must be less urgent by more than this.", minimum=0
    )
    preemption_mode: str = option(
        "auto",
        "How a victim yields, where that is possible. auto takes the cheapest.",
        choices=("auto", "pause", "swap", "move", "recompute"),
    )
    lending: bool = option(True, "Let each role help with the other's phase when it falls behind.")
    lend_after_ms: float = option(
        50.0, "Prefill is behind once its backlog would take this long.", minimum=0
    )
    max_stall_ms: float = option(
        80.0,
        "Chunks stretch a step to this at most, or to double, or to one full batch.",
        minimum=0,
    )
    max_wait_s: float = option(30.0, "Wait after which a request is overdue.", minimum=0)
    overdue_share: float = option(
        0.05,
        "Share of time, slots and KV for overdue requests. One always fits.",
        minimum=0,
        maximum=1,
    )
    pinned_headroom: float = option(
        0.2,
        "Share of a server's slots and KV kept from pinned replies, beside more urgent traffic.",
        minimum=0,
        maximum=1,
    )
    prefix_cache: bool = option(True, "Reuse the KV of equal prompt prefixes.")
    answer_cache: bool = option(True, "Cache answers too, for the next turn to find.")
    host_cache: bool = option(True, "Keep prefixes in the workers' host memory.")
    prefix_pulls: bool = option(True, "Copy cached prefixes between workers.")
    sessions: bool = option(
        True, "Evict by when a conversation will be back, and under overload make whole ones wait."
    )
    max_sessions: int = option(
        32_768, "Sessions of one model that are remembered. The oldest are forgotten.", minimum=1
    )
    share_cache: bool = option(False, "Let all tenants share cached prefixes.")
    grant_tokens: int = option(
        32,
        "Tokens that a sequence may decode ahead of its reports. 1 is lock-step.",
        minimum=1,
        maximum=4096,
    )
    reserve_clip_tokens: int = option(
        4096, "Admission expects no answer to be longer than this.", minimum=0
    )
    max_prompt_share: float = option(
        1.0, "Most of a batch's token budget that one prompt may take.", minimum=0.001, maximum=1
    )
    max_partial_prompts: int = option(
        2, "Most prompts in a batch that are there only in part.", minimum=1
    )
    max_waiting_requests: int = option(
        200_000, "Requests of one model that may wait to start.", minimum=1
    )
    max_waiting_tokens: int = option(
        256_000_000, "Tokens of one model that may wait to start.", minimum=1
    )
    max_tenant_waiting_requests: int = option(
        150_000, "Requests of one tenant and model that may wait to start.", minimum=1
    )
    max_tenant_waiting_tokens: int = option(
        192_000_000, "Tokens of one tenant and model that may wait to start.", minimum=1
    )
    transfer_timeout_s: float = option(
        10.0,
        "A KV transfer is given up after this, plus ten times its predicted time.",
        minimum=0.01,
    )
    stall_timeout_s: float = option(
        10.0, "A worker loses its work when a step is this long overdue.", minimum=0.01
    )
    tenants: Mapping[str, TenantSettings] = field(default_factory=dict)
    priorities: Mapping[int, Targets] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.policy:
            raise SettingError("--policy must name a policy, such as deadline or fcfs")

    @property
    def workers_weighed(self) -> int:
        """No index knows which workers a plug-in's score would favour."""
        return self.shortlist if self.shortlist and not self.score else sys.maxsize

    @property
    def report_steps(self) -> int:
        """The most steps in one report. A grant is renewed when twice as many are left."""
        return max(1, self.grant_tokens // 4)

    def urgency(self, priority: int) -> int:
        """The priority with the direction flag applied: lower is always more urgent."""
        return -priority if self.higher_priority_first else priority

    def preemptible_above(self, preemptor_priority: float) -> float:
        """Such a request may displace those whose `victim_priority` is above this."""
        return preemptor_priority + self.preemption_threshold

    def tenant(self, name: str) -> TenantSettings:
        return self.tenants.get(name, _DEFAULT_TENANT)

    def cache_salt(self, tenant: str) -> str:
        """Prompts share cached blocks only if their salts are equal."""
        group = self.tenant(tenant).cache_group
        if group is not None:
            return f"group:{group}"
        return "" if self.share_cache else f"tenant:{tenant}"


_DEFAULT_TENANT = TenantSettings()
