"""Where transformers' model code calls Baton, for each layer's attention and for its masks."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import transformers
from torch import Tensor

EAGER = "eager"  # transformers' own attention, in plain arithmetic
PAGED = "baton_paged"  # it has no mask function, so the model builds no masks
TRACED = "baton_traced"


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, arguments: dict[str, Any]
    ) -> Tensor:
        """From [1, heads, tokens, head_dim] tensors, makes [1, tokens, heads, head_dim]."""


# Not arguments of the model, since not all models pass those on. A pair's threads have one each.
_attention: ContextVar[Attention] = ContextVar("attention")
_make_mask: ContextVar[Callable[..., Tensor] | None] = ContextVar("make_mask")


def use_attention(model: Any, implementation: str) -> None:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = implementation


def run(
    model: Any,
    attention: Attention,
    token_ids: Tensor,
    positions: Tensor,
    make_mask: Callable[..., Tensor] | None = None,
    **inputs: Any,
) -> Tensor:
    """The logits of one forward pass. `make_mask` is for a model that uses TRACED."""
    attention_token, mask_token = _attention.set(attention), _make_mask.set(make_mask)
    try:
        inputs |= {"input_ids": token_ids[None], "position_ids": positions[None]}
        logits: Tensor = model(**inputs, use_cache=False, return_dict=True).logits[0]
        return logits
    finally:
        _attention.reset(attention_token)
        _make_mask.reset(mask_token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any
) -> tuple[Tensor, None]:
    return _attention.get()(query, key, value, attention_mask, arguments), None


def _mask(**arguments: Any) -> Tensor | None:
    make = _make_mask.get()
    return make(**arguments) if make else None


transformers.AttentionInterface.register(PAGED, _attend)
transformers.AttentionInterface.register(TRACED, _attend)
transformers.AttentionMaskInterface.register(TRACED, _mask)
