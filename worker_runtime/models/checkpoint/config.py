"""A model's shape, read from a Hugging Face config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from worker_runtime.backend import LoadError

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# What transformers takes for a key that a config leaves out.
_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_DEFAULTS = {
    "llama": _LLAMA_DEFAULTS,
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}

BUILT_IN: Mapping[str, Mapping[str, Any]] = {
    "llama3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 256,  # the first id past the byte tokenizer's
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }
}


class HeadShape(Protocol):
    @property
    def heads(self) -> int: ...

    @property
    def kv_heads(self) -> int: ...

    @property
    def head_dim(self) -> int: ...


class ModelShape(HeadShape, Protocol):
    """The sizes that memory is planned from, whoever's forward pass runs the model."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def context_tokens(self) -> int: ...

    @property
    def layers(self) -> int: ...

    @property
    def activations_per_token(self) -> int:
        """A bound on the elements that are alive at once in a layer."""

    def weight_elements(self, on_gpu: bool) -> int: ...


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context_tokens: int


@dataclass(frozen=True)
class ModelConfig:
    """What Baton's own forward pass needs. Its repr is part of the weights' fingerprint."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_tokens: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    tied_embeddings: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_parameters(self) -> int:
        """Elements in one layer's matrices."""
        return self.hidden_size * (self.qkv_size + self.heads * self.head_dim + 3 * self.mlp_size)

    @property
    def activations_per_token(self) -> int:
        return 4 * self.hidden_size + 3 * self.qkv_size + 3 * self.mlp_size

    def weight_elements(self, on_gpu: bool) -> int:
        # A CPU keeps a packed copy of a tied embedding for the head.
        tables = 1 if self.tied_embeddings and on_gpu else 2
        return self.layers * self.layer_parameters + tables * self.vocab_size * self.hidden_size


def refuse_quantization(raw: Mapping[str, Any]) -> None:
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise LoadError(
            f"quantization {method or quantization!r} is not supported: "
            "use a float32, float16 or bfloat16 checkpoint"
        )
    if isinstance(text_config := raw.get("text_config"), dict):
        refuse_quantization(text_config)


def native_lacks(raw: Mapping[str, Any]) -> str | None:
    """Names what the model has and Baton's own forward pass does not, if there is anything."""
    family, named = raw.get("model_type"), raw.get("architectures")
    if not any(family == f and (not named or named == [a]) for f, a in ARCHITECTURES.items()):
        shown = named[0] if isinstance(named, list) and named else named or family
        return f"architecture {shown!r} (model_type {family!r})"
    if (activation := raw.get("hidden_act", "silu")) != "silu":
        return f"hidden_act {activation!r}"
    # Qwen configs carry a window's size even when they do not use it.
    windowed = raw.get("sliding_window") if family == "llama" else raw.get("use_sliding_window")
    if isinstance(kinds := raw.get("layer_types"), list):
        windowed = any(kind != "full_attention" for kind in kinds)
    if windowed:
        return f"sliding window attention (sliding_window {raw.get('sliding_window')!r})"
    if not raw.get("is_causal", True):
        return "bidirectional attention (is_causal false)"
    rope = _rope_parameters(raw)
    if raw.get("per_layer_config") or any(isinstance(value, dict) for value in rope.values()):
        return "settings that differ from layer to layer"
    if rope["rope_type"] not in ("default", "llama3"):
        return f"rope type {rope['rope_type']!r}"
    if _number(rope, "partial_rotary_factor", 1) != 1:
        return "partial_rotary_factor"
    return None


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Refuses whatever Baton's own forward pass would get wrong, rather than ignore it."""
    if lacking := native_lacks(raw):
        raise LoadError(f"Baton's own forward pass lacks {lacking}: use --model-impl auto")
    family = raw["model_type"]
    raw = {**_DEFAULTS[family], **raw}
    hidden_size, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
    kv_heads = _count(raw, "num_key_value_heads", heads)
    head_dim = _count(raw, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise LoadError(f"config.json: {heads} heads cannot share {kv_heads} KV heads evenly")
    if head_dim % 2:
        raise LoadError(f"config.json: head_dim must be even for RoPE, not {head_dim}")
    rope_theta, rope_scaling = _rope(raw)
    attention_bias = family != "qwen2" and bool(raw.get("attention_bias"))
    return ModelConfig(
        vocab_size=_count(raw, "vocab_size"),
        hidden_size=hidden_size,
        mlp_size=_count(raw, "intermediate_size"),
        layers=_count(raw, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_tokens=_count(raw, "max_position_embeddings"),
        norm_eps=_number(raw, "rms_norm_eps", 1e-6),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        qkv_bias=family == "qwen2" or attention_bias,
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
        qk_norm=family == "qwen3",
    )


def _rope_parameters(raw: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`, and 4 wrote `rope_theta` and `rope_scaling`."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise LoadError(f"config.json: the RoPE parameters must be an object, not {given!r}")
    original = "original_max_position_embeddings"
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": raw.get("rope_theta"),
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        **given,
        # For this key alone, transformers prefers the outer value.
        original: raw.get(original, given.get(original, raw.get("max_position_embeddings"))),
    }


def _rope(raw: Mapping[str, Any]) -> tuple[float, Llama3Scaling | None]:
    rope = _rope_parameters(raw)
    theta = _number(rope, "rope_theta", 10000)
    if rope["rope_type"] == "default":
        return theta, None
    scaling = Llama3Scaling(
        _number(rope, "factor"),
        _number(rope, "low_freq_factor"),
        _number(rope, "high_freq_factor"),
        _count(rope, "original_max_position_embeddings"),
    )
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise LoadError("config.json: high_freq_factor must be above low_freq_factor")
    return theta, scaling


def _count(raw: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if type(value) is not int or not 0 < value < 2**31:
        raise LoadError(f"config.json: {key} must be a positive 32-bit integer, not {value!r}")
    return value


def _number(raw: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise LoadError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)
