"""What can be set on a pair of workers, beside what can be set on each."""

from dataclasses import dataclass

from baton.config.settings import Settings, option


@dataclass(frozen=True, kw_only=True)
class PairSettings(Settings):
    """How a prefill and a decode worker in one process share their GPU."""

    decode_sms: int | None = option(
        None,
        "SMs of a split GPU that decode; CUDA may round it up. By default, about 36% of them.",
        minimum=1,
    )
    prefill_kv_share: float = option(
        0.25,
        "The prefill worker's share of a pair's KV memory, unless --kv-tokens sets each one's.",
        minimum=0.01,
        maximum=0.99,
    )
