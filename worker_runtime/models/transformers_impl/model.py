"""A transformers model that is ready for Baton's attention, and how one is loaded."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from worker_runtime.models.checkpoint.weights import (
    RandomWeights,
    StoredWeights,
    not_stored,
    wrong_shape,
)
from worker_runtime.models.transformers_impl import architecture, interface
from worker_runtime.models.transformers_impl.trace import Layer, trace

# In hidden sizes. A dense layer needs about 20, and one that gives a token to 8 experts about 40.
_ACTIVATIONS = 64
_UNREAD_KEYS = ("_name_or_path", "transformers_version")  # they say how a config was saved
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class TransformersModel:
    """It is a `ModelShape`. All layers' KV has the shape of the widest, so as to share one pool."""

    module: Any
    attention_layers: Sequence[Layer]
    vocab_size: int
    context_tokens: int
    identity: str  # it changes with the config and with any weight

    @property
    def name(self) -> str:
        return type(self.module).__name__

    @property
    def layers(self) -> int:
        return len(self.attention_layers)

    @property
    def heads(self) -> int:
        return max(layer.heads for layer in self.attention_layers)

    @property
    def kv_heads(self) -> int:
        return max(layer.kv_heads for layer in self.attention_layers)

    @property
    def head_dim(self) -> int:
        return max(layer.head_dim for layer in self.attention_layers)

    @property
    def activations_per_token(self) -> int:
        return _ACTIVATIONS * int(self.module.get_input_embeddings().weight.shape[1])

    def weight_elements(self, on_gpu: bool) -> int:
        return int(self.module.num_parameters())


def load_weights(
    raw: Mapping[str, Any],
    skeleton: Any,
    files: Sequence[Path] | None,
    device: torch.device,
    dtype: torch.dtype,
) -> TransformersModel:
    """With no `files`, the weights are random."""
    weights: StoredWeights | RandomWeights
    if files is None:
        weights = RandomWeights(_HOST, dtype)
        tensors = {name: weights.read(name, *p.shape) for name, p in skeleton.named_parameters()}
    else:
        weights = StoredWeights(files, _HOST, dtype)
        tensors = weights.read_all()
    module, missing = _fill(skeleton, tensors, dtype)
    if missing and files is not None:  # transformers would make them up
        raise not_stored(min(missing))
    del tensors
    for tensor in (*module.parameters(), *module.buffers()):
        # A copy, so that the model does not change or fault if a mapped file is replaced.
        tensor.data = tensor.data.to(device, copy=True)
    layers, vocab_size, context_tokens = trace(module, architecture.context_tokens(module))
    config = json.dumps({k: v for k, v in raw.items() if k not in _UNREAD_KEYS}, sort_keys=True)
    identity = f"{config} {weights.digest()}"
    model = TransformersModel(module, layers, vocab_size, context_tokens, identity)
    if any(model.kv_heads % layer.kv_heads or layer.heads % model.kv_heads for layer in layers):
        raise architecture.refusal(model.name, "its layers' KV heads do not fit one pool")
    return model


def _fill(skeleton: Any, tensors: dict[str, Any], dtype: torch.dtype) -> tuple[Any, set[str]]:
    """transformers renames, fuses and ties the tensors. Also returns the names that it lacked.

    It is not shown the checkpoint's folder, where it would look for code, pickles and adapters.
    """
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    module, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation=interface.EAGER,
        experts_implementation=None,
        use_kernels=False,  # they are code from the Hub
        ignore_mismatched_sizes=True,  # so that it reports them
        output_loading_info=True,
    )
    architecture.drop_other_modalities(module)
    used = module.state_dict().keys()
    for name, stored, expected in sorted(report["mismatched_keys"]):
        if name in used:
            raise wrong_shape(name, stored, expected)
    return module, used & report["missing_keys"]
