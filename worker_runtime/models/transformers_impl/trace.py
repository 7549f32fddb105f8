"""Learns a model's attention layers by watching it run, and refuses those that Baton lacks."""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from worker_runtime.models.plain.attention import Scoring
from worker_runtime.models.transformers_impl import interface
from worker_runtime.models.transformers_impl.architecture import refusal

_SCORING_ARGUMENTS = {"scaling", "softcap", "s_aux"}
# Eager attention ignores these outside training. Its window and causality are the mask's.
_IGNORED_ARGUMENTS = {
    "cache_position",
    "dropout",
    "is_causal",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}
_TOKENS = 7
_PROBE = 3  # the row of the token that is the same in both runs


class Layer(NamedTuple):
    """One call of the attention interface. Each has KV of its own."""

    heads: int
    kv_heads: int
    head_dim: int  # the larger of its keys' and its values'
    scoring: Scoring


class Traced(NamedTuple):
    layers: list[Layer]
    vocab_size: int
    context_tokens: int


class _MaskRule(NamedTuple):
    stand_in: Tensor  # what the model got for a mask
    arguments: dict[str, Any]  # of transformers' mask functions


class _Call(NamedTuple):
    layer: Layer  # with no window yet
    mask: int  # an index in `_Run.masks`


@torch.inference_mode()
def trace(model: Any, context_tokens: int) -> Traced:
    """Runs one token twice, among other tokens, with an attention in which each sees only itself.

    The others are first at the context's start, and then at its end. If the token's results differ,
    something besides attention tells it of other tokens or of the sequence's length.
    """
    name = type(model).__name__
    interface.use_attention(model, interface.TRACED)
    near, far = _Run(model, min(_TOKENS, context_tokens)), _Run(model, context_tokens, far=True)
    if not far.calls:
        raise refusal(name, "it never calls transformers' attention interface")
    windows = {
        index: _read_window(name, far.masks[index].arguments, context_tokens)
        for index in {call.mask for call in far.calls}
    }
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    for first, second in zip(near.probed, far.probed, strict=True):
        if (first - second).norm() > tolerance * first.norm():
            raise refusal(
                name,
                "outside attention, a token depends on other tokens or on the sequence's length, "
                "as in a recurrent layer",
            )
    layers = [
        layer._replace(scoring=layer.scoring._replace(window=windows[mask]))
        for layer, mask in far.calls
    ]
    if not any(windows.values()) and any(transformers.DynamicCache(config=model.config).is_sliding):
        # Past the window, transformers' decodes forget keys that its masks let a prompt see.
        context_tokens = min(context_tokens, model.config.get_text_config().sliding_window)
    return Traced(layers, len(far.probed[-1]), context_tokens)


class _Run:
    """One forward pass, whose last token is the last of a sequence of `length`."""

    def __init__(self, model: Any, length: int, far: bool = False) -> None:
        self._name = type(model).__name__
        self._device = model.device
        self.masks: list[_MaskRule] = []
        self.calls: list[_Call] = []
        self.probed: list[Tensor] = []  # what was computed for the probe, up to its logits
        vocab_size = model.config.get_text_config().vocab_size
        rows = np.arange(_TOKENS)
        token_ids = (vocab_size // 2 + rows + far * _TOKENS) % vocab_size
        positions = np.maximum(0, length - _TOKENS + rows)
        token_ids[_PROBE], positions[_PROBE] = vocab_size // 3, 1
        cached = max(0, length - _TOKENS)
        inputs: dict[str, Any] = {
            "attention_mask": torch.ones(
                1, cached + _TOKENS, dtype=torch.int64, device=model.device
            )
        }
        if far:
            takes_cache = "cache" in inspect.signature(model.forward).parameters
            inputs["cache" if takes_cache else "past_key_values"] = _ClaimedCache(cached)
        arrays = [torch.from_numpy(values).to(model.device) for values in (token_ids, positions)]
        logits = interface.run(model, self._attend, arrays[0], arrays[1], self._mask, **inputs)
        self.probed.append(logits[_PROBE].float())

    def _mask(self, **arguments: Any) -> Tensor:
        stand_in = torch.zeros(1, 1, _TOKENS, _TOKENS, device=self._device)
        self.masks.append(_MaskRule(stand_in, arguments))
        return stand_in

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, arguments: dict[str, Any]
    ) -> Tensor:
        given = {name for name, argument in arguments.items() if argument is not None}
        if unknown := sorted(given - _SCORING_ARGUMENTS - _IGNORED_ARGUMENTS):
            raise refusal(
                self._name, f"its attention takes {', '.join(unknown)}, which Baton lacks"
            )
        if not query.shape[2] == key.shape[2] == value.shape[2] == _TOKENS:
            raise refusal(self._name, "its attention does not have one key for each token")
        made = [index for index, rule in enumerate(self.masks) if rule.stand_in is mask]
        if not made or mask.any():
            raise refusal(self._name, "its attention has a mask or bias of its own, such as ALiBi")
        heads, kv_heads, head_dim = query.shape[1], key.shape[1], key.shape[3]
        scale = float(arguments.get("scaling") or head_dim**-0.5)
        scoring = Scoring(scale, softcap=arguments.get("softcap"), sinks=arguments.get("s_aux"))
        layer = Layer(heads, kv_heads, max(head_dim, value.shape[3]), scoring)
        self.calls.append(_Call(layer, made[0]))
        self.probed += [part[0, :, _PROBE].float() for part in (query, key, value)]
        return value.repeat_interleave(heads // kv_heads, dim=1).transpose(1, 2).contiguous()


def _read_window(name: str, mask_arguments: dict[str, Any], length: int) -> int | None:
    """Evaluates a mask's rule over the whole context, for a few queries."""
    fixed = {"q_length": 1, "kv_length": length, "kv_offset": 0, "attention_mask": None}
    no_skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def visible(position: int) -> Tensor:
        arguments: dict[str, Any] = mask_arguments | fixed | no_skips | {"q_offset": position}
        row: Any = sdpa_mask(**arguments)
        return torch.flatten(row).cpu()

    keys, window = torch.arange(length), int(visible(length - 1).sum())
    for position in (0, length // 2, length - 2, length - 1):
        row = visible(position)
        if row[position + 1 :].any():
            raise refusal(name, "its attention is bidirectional")
        if not row.equal((keys <= position) & (keys > position - window)):
            raise refusal(name, "its mask is chunked, or is otherwise not a sliding window")
    return window if window < length else None


class _ClaimedCache(transformers.DynamicCache):
    """It says that it holds some tokens, and gives back only those that it is given."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self._tokens

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self._tokens + _TOKENS, 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return key_states, value_states
