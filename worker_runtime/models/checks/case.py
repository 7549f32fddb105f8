"""What a check runs on: a worker's settings, and a few layers of its model's shape."""

from dataclasses import dataclass, fields, replace

from worker_runtime.models.checkpoint.config import BUILT_IN, ModelConfig, parse_config
from worker_runtime.settings import ModelSettings, Phase

_LAYERS = 2
_LLAMA = parse_config(BUILT_IN["llama3-8b"])
# For want of a model. Attention is compiled as for most, and the rest is small.
STAND_IN = replace(_LLAMA, vocab_size=4096, hidden_size=256, mlp_size=512, heads=4, kv_heads=1)


@dataclass(frozen=True, kw_only=True)
class Case(ModelSettings):
    """Its `device` and `dtype` are never auto."""

    config: ModelConfig
    prepared: Phase
    decode_sms: int | None

    @property
    def phases(self) -> Phase:
        return self.prepared

    @classmethod
    def of(
        cls,
        settings: ModelSettings,
        device: object,
        dtype: object,
        config: ModelConfig,
        decode_sms: int | None = None,
    ) -> "Case":
        given = {field.name: getattr(settings, field.name) for field in fields(ModelSettings)}
        given |= {"device": str(device), "dtype": str(dtype).removeprefix("torch.")}
        config = replace(config, layers=min(config.layers, _LAYERS))
        return cls(**given, config=config, prepared=settings.phases, decode_sms=decode_sms)
