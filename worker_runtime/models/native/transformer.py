"""The forward pass. It is the same on every device, and `Ops` supplies the arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from worker_runtime.models.checkpoint.config import ModelConfig
from worker_runtime.models.checkpoint.weights import Weights
from worker_runtime.models.native import rope

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

Pack = Callable[[Tensor], Any]  # see `Platform.pack`

# Takes a layer's index, its fused QKV rows and its qk-norm weights. Writes the new keys and values
# to the pool, and returns each token's attention output.
Attention = Callable[[int, Tensor, Tensor | None], Tensor]


class Linear(NamedTuple):
    weight: Any  # [outputs, inputs], packed
    bias: Tensor | None


class Ops(Protocol):
    def linear(self, x: Tensor, linear: Linear) -> Tensor: ...

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        """The SwiGLU of the product's two halves."""

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The RMS norm of `x + residual`, and that sum."""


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
    """It holds only weights, so two workers can share it."""

    def __init__(self, config: ModelConfig, weights: Weights, pack: Pack) -> None:
        self.config = config
        table = (config.vocab_size, config.hidden_size)
        only_head = config.tied_embeddings and EMBEDDING not in weights and HEAD in weights
        self._embedding = weights.read(HEAD if only_head else EMBEDDING, *table)
        self._layers = [_read_layer(config, weights, pack, i) for i in range(config.layers)]
        self._norm = weights.read("model.norm.weight", config.hidden_size)
        head = self._embedding if config.tied_embeddings else weights.read(HEAD, *table)
        self._head = Linear(pack(head), None)
        self.frequencies = rope.frequencies(config).to(head.device)

    def forward(
        self, token_ids: Tensor, ops: Ops, attention: Attention, rows: Tensor | None
    ) -> Tensor:
        """The input of `logits` for the tokens at `rows`, or for all of them."""
        eps = self.config.norm_eps
        x = F.embedding(token_ids, self._embedding)
        residual = torch.zeros_like(x)
        for index, layer in enumerate(self._layers):
            x, residual = ops.add_norm(x, residual, layer.attention_norm, eps)
            x = attention(index, ops.linear(x, layer.qkv), layer.qk_norm)
            if rows is not None and layer is self._layers[-1]:
                # All KV is written, so the other tokens have nothing more to give.
                x, residual = x.index_select(0, rows), residual.index_select(0, rows)
                if not len(rows):
                    return residual
            x, residual = ops.add_norm(ops.linear(x, layer.out), residual, layer.mlp_norm, eps)
            x = ops.linear(ops.gated(x, layer.gate_up), layer.down)
        return ops.add_norm(x, residual, self._norm, eps)[0]

    def logits(self, hidden: Tensor, ops: Ops) -> Tensor:
        if not len(hidden):
            return hidden.new_empty(0, self.config.vocab_size)
        return ops.linear(hidden, self._head)


def _read_layer(config: ModelConfig, weights: Weights, pack: Pack, index: int) -> Layer:
    def read(name: str, *shape: int) -> Tensor:
        return weights.read(f"model.layers.{index}.{name}", *shape)

    def fused(module: str, inputs: int, biased: bool, **outputs: int) -> Linear:
        """Projections of one input become one matrix, and so one multiplication."""
        parts = [(f"{module}.{name}_proj", size) for name, size in outputs.items()]
        weight = torch.cat([read(f"{name}.weight", size, inputs) for name, size in parts])
        bias = torch.cat([read(f"{name}.bias", size) for name, size in parts]) if biased else None
        return Linear(pack(weight), bias)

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
