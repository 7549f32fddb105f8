"""The forward pass. It is the same on every device, and `Ops` supplies the arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from worker_runtime.models import rope
from worker_runtime.models.config import ModelConfig
from worker_runtime.models.weights import Weights

Linear = Callable[[Tensor], Tensor]

# Takes a layer's index, its fused QKV rows and its qk-norm weights. Writes the new keys and values
# to the pool, and returns each token's attention output.
Attention = Callable[[int, Tensor, Tensor | None], Tensor]


class Ops(Protocol):
    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Prepares an [outputs, inputs] matrix once, in the layout that multiplies fastest."""

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The RMS norm of `x + residual`, and that sum."""

    def swiglu(self, gate_up: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [heads + kv_heads, head_dim]
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Transformer:
    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops) -> None:
        self.config = config
        self._ops = ops
        table = (config.vocab_size, config.hidden_size)
        self._embedding = weights.read("model.embed_tokens.weight", *table)
        self._layers = [_read_layer(config, weights, ops, i) for i in range(config.layers)]
        self._norm = weights.read("model.norm.weight", config.hidden_size)
        head = self._embedding if config.tied_embeddings else weights.read("lm_head.weight", *table)
        self.head = ops.linear(head, None)
        self.frequencies = rope.frequencies(config).to(head.device)

    def forward(self, token_ids: Tensor, attention: Attention, rows: Tensor | None) -> Tensor:
        """The input of `head` for the tokens at `rows`, or for all of them."""
        ops, eps = self._ops, self.config.norm_eps
        x = F.embedding(token_ids, self._embedding)
        residual = torch.zeros_like(x)
        for index, layer in enumerate(self._layers):
            x, residual = ops.add_norm(x, residual, layer.attention_norm, eps)
            x = attention(index, layer.qkv(x), layer.qk_norm)
            if rows is not None and layer is self._layers[-1]:
                # All KV is written, so the other tokens have nothing more to give.
                x, residual = x.index_select(0, rows), residual.index_select(0, rows)
                if not len(rows):
                    return residual
            x, residual = ops.add_norm(layer.out(x), residual, layer.mlp_norm, eps)
            x = layer.down(ops.swiglu(layer.gate_up(x)))
        return ops.add_norm(x, residual, self._norm, eps)[0]


def _read_layer(config: ModelConfig, weights: Weights, ops: Ops, index: int) -> Layer:
    def read(name: str, *shape: int) -> Tensor:
        return weights.read(f"model.layers.{index}.{name}", *shape)

    def fused(module: str, inputs: int, biased: bool, **outputs: int) -> Linear:
        """Projections of one input become one matrix, and so one multiplication."""
        parts = [(f"{module}.{name}_proj", size) for name, size in outputs.items()]
        weight = torch.cat([read(f"{name}.weight", size, inputs) for name, size in parts])
        bias = torch.cat([read(f"{name}.bias", size) for name, size in parts]) if biased else None
        return ops.linear(weight, bias)

    def head_norm(name: str, heads: int) -> Tensor:
        return read(f"self_attn.{name}_norm.weight", config.head_dim).expand(heads, -1)

    hidden, mlp = config.hidden_size, config.mlp_size
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qk_norm = None
    if config.qk_norm:
        qk_norm = torch.cat([head_norm("q", config.heads), head_norm("k", config.kv_heads)])
    return Layer(
        attention_norm=read("input_layernorm.weight", hidden),
        qkv=fused("self_attn", hidden, config.qkv_bias, q=q, k=kv, v=kv),
        qk_norm=qk_norm,
        out=fused("self_attn", q, config.out_bias, o=hidden),
        mlp_norm=read("post_attention_layernorm.weight", hidden),
        gate_up=fused("mlp", hidden, config.mlp_bias, gate=mlp, up=mlp),
        down=fused("mlp", mlp, config.mlp_bias, down=hidden),
    )
