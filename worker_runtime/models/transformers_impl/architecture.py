"""Finds transformers' code for a config, and refuses what the config alone rules out."""

import inspect
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from worker_runtime.backend import LoadError
from worker_runtime.models.checkpoint.text import language_config

_ATTENTION_LAYERS = ("full_attention", "sliding_attention")
_MOST_LAYERS = 4096  # each is built before the model's size is known
_OTHER_TASK = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")


def refusal(name: str, reason: str) -> LoadError:
    return LoadError(f"{name} cannot be served: {reason}")


def build_skeleton(raw: Mapping[str, Any]) -> Any:
    """The model's text part on the meta device, where weights take no memory."""
    config = _read_config(raw)
    if config.is_encoder_decoder:
        raise refusal(config.model_type, "it is an encoder-decoder model")
    auto: Any
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    else:
        raise refusal(config.model_type, "it does not generate text")
    with torch.device("meta"):
        model = auto.from_config(
            config,
            attn_implementation="eager",
            experts_implementation=None,
            trust_remote_code=False,
        )
    drop_other_modalities(model)
    if reason := _unsupported_layers(model):
        raise refusal(type(model).__name__, reason)
    return model


def drop_other_modalities(model: Any) -> None:
    """Takes out the towers for images and sound, and their projector, which text never enters."""
    kept = (type(model.config), type(model.config.get_text_config()))
    for name, module in reversed(list(model.named_modules())):
        tower = isinstance(module, transformers.PreTrainedModel) and type(module.config) not in kept
        if tower or name.endswith("multi_modal_projector"):
            model.set_submodule(name, nn.Module())


def context_tokens(model: Any) -> int:
    """The longest sequence in which a token's RoPE depends on its position alone."""
    config = model.config.get_text_config()
    declared = getattr(config, "max_position_embeddings", None)
    if type(declared) is not int or not 1 < declared < 2**31:
        raise LoadError(
            f"config.json: max_position_embeddings must be from 2 to 2**31 - 1, not {declared!r}"
        )
    limits = [declared]
    for rope in _ropes(config):
        if rope.get("rope_type") == "longrope":
            # Past this, every token of a pass gets other frequencies. Dynamic RoPE does the same
            # past `declared`.
            return min(declared, int(rope["original_max_position_embeddings"]))
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            # Users add YaRN to a config, and leave the declared length as it was.
            limits.append(int(rope["original_max_position_embeddings"] * rope["factor"]))
    return max(limits)


def _ropes(config: Any) -> Iterator[Mapping[str, Any]]:
    """A config has one set of RoPE parameters, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    yield parameters
    yield from (nested for nested in parameters.values() if isinstance(nested, dict))


def _read_config(raw: Mapping[str, Any]) -> Any:
    family, named = raw.get("model_type"), raw.get("architectures")
    name = str(named[0] if isinstance(named, list) and named else family)
    known = isinstance(family, str) and family in transformers.CONFIG_MAPPING
    if raw.get("auto_map") and not (known and (not named or _transformers_has(name))):
        raise refusal(name, "it needs the checkpoint's remote code, which Baton never runs")
    if not known:
        raise refusal(name, f"transformers {transformers.__version__} has no model_type {family!r}")
    if _OTHER_TASK.search(name):
        raise refusal(name, "it does not generate text")
    layers = language_config(raw).get("num_hidden_layers", raw.get("n_layer"))
    if isinstance(layers, int) and layers > _MOST_LAYERS:
        raise LoadError(f"config.json: a model may have {_MOST_LAYERS} layers, not {layers}")
    # AutoConfig corrects some configs as it reads them from a folder. This one holds nothing else.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(raw))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _transformers_has(class_name: str) -> bool:
    """It may respell a class that it takes in: `PhiMoEForCausalLM` became `PhimoeForCausalLM`."""
    wanted = class_name.replace("_", "").lower()
    return any(name.replace("_", "").lower() == wanted for name in dir(transformers))


def _unsupported_layers(model: Any) -> str | None:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(kinds).difference(_ATTENTION_LAYERS)):
        return (
            f"it has {' and '.join(others)} layers, and Baton has full and sliding attention, "
            "but no other mask and no recurrent layer"
        )
    sources = {inspect.getmodule(type(module)) for module in model.modules()}
    if not any(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in sources):
        return (
            "it does not use transformers' attention interface: its layers are recurrent, "
            "or compute attention themselves, as those with ALiBi do"
        )
    return None
