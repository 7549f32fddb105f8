"""Tiny checkpoints in the form of published ones: transformers 4's keys, bfloat16 and shards."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support.models.backends import generate, load
from tests.support.models.checkpoints import random_prompt, reference_answer

pytestmark = pytest.mark.slow

HIDDEN, MLP, KV, VOCAB, LAYERS = 32, 48, 16, 320, 2
SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": VOCAB,
}
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}


def mlp(prefix):
    shapes = {"gate": (MLP, HIDDEN), "up": (MLP, HIDDEN), "down": (HIDDEN, MLP)}
    return {f"{prefix}.{name}_proj": shape for name, shape in shapes.items()}


def norms(*names):
    return {f"{name}_layernorm": (HIDDEN,) for name in names}


BASE = norms("input", "post_attention") | {"self_attn.o_proj": (HIDDEN, HIDDEN)}
QKV = {f"self_attn.{n}_proj": (HIDDEN if n == "q" else KV, HIDDEN) for n in "qkv"}
QK_NORM = {"self_attn.q_norm": (8,), "self_attn.k_norm": (8,)}
LLAMA = BASE | QKV | mlp("mlp")
GEMMA = LLAMA | QK_NORM | norms("pre_feedforward", "post_feedforward")
PHI = BASE | {
    "self_attn.qkv_proj": (HIDDEN + 2 * KV, HIDDEN),
    "mlp.gate_up_proj": (2 * MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}
# More than ten, so that the experts' order as numbers is not their order as text.
MOE = BASE | QKV | QK_NORM | {"mlp.gate": (12, HIDDEN)}
MOE |= {name: shape for e in range(12) for name, shape in mlp(f"mlp.experts.{e}").items()}
PHI_MOE = BASE | QKV | {"block_sparse_moe.gate": (4, HIDDEN)}
PHI_MOE |= {f"{name}.bias": (HIDDEN,) for name in norms("input", "post_attention")}
PHI_MOE |= {
    f"block_sparse_moe.experts.{e}.{name}": (HIDDEN, MLP) if name == "w2" else (MLP, HIDDEN)
    for e in range(4)
    for name in ("w1", "w2", "w3")
}

PHI_CONFIG = SIZES | {
    "model_type": "phi3",
    "architectures": ["Phi3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
    "original_max_position_embeddings": 4096,
    "pad_token_id": 300,
}
FACTORS = {"short_factor": [1.1, 1.3, 2.0, 3.0], "long_factor": [2.0, 9.0, 30.0, 60.0]}
PHI_MOE_ROPE = {
    "type": "longrope",
    "short_mscale": 1.24,
    "long_mscale": 1.24,
    "original_max_position_embeddings": 4096,
}

# The config, a layer's weights, the context to be served, and how the weights are stored.
LAYOUTS = {
    "Mistral 7B": (
        SIZES
        | {"model_type": "mistral", "head_dim": None, "sliding_window": 20}
        | {"max_position_embeddings": 32768},
        LLAMA,
        32768,
        {},
    ),
    "Mistral Small 3.1": (
        {
            "model_type": "mistral3",
            "architectures": ["Mistral3ForConditionalGeneration"],
            "image_token_index": 10,
            "text_config": SIZES
            | {"model_type": "mistral", "rope_theta": 1e9, "sliding_window": None},
            "vision_config": TOWER | {"model_type": "pixtral", "image_size": 28},
        },
        LLAMA,
        131072,
        {"prefix": "language_model."},
    ),
    "Gemma 3 1B": (
        SIZES
        | {"model_type": "gemma3_text", "cache_implementation": "hybrid", "rope_scaling": None}
        | {"rope_local_base_freq": 10000, "rope_theta": 1000000, "max_position_embeddings": 32768}
        | {"sliding_window": 20, "sliding_window_pattern": 2},
        GEMMA,
        32768,
        {"head": False},
    ),
    "Gemma 3 4B": (
        {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "image_token_index": 10,
            "text_config": SIZES
            | {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
            | {"sliding_window": 20, "sliding_window_pattern": 2, "torch_dtype": "bfloat16"},
            "vision_config": TOWER | {"image_size": 28, "vision_use_head": False},
        },
        GEMMA,
        131072,
        {"prefix": "language_model.", "head": False},
    ),
    "Phi-3 4k": (PHI_CONFIG | {"sliding_window": 19, "rope_scaling": None}, PHI, 4096, {}),
    "Phi-3 128k": (
        PHI_CONFIG
        | {"max_position_embeddings": 131072, "sliding_window": 262144}
        | {"rope_scaling": FACTORS | {"type": "su"}},
        PHI,
        4096,
        {},
    ),
    "Phi-3.5 MoE": (
        PHI_CONFIG
        | {"model_type": "phimoe", "architectures": ["PhiMoEForCausalLM"], "num_local_experts": 4}
        | {"max_position_embeddings": 131072, "sliding_window": 131072}
        | {"rope_scaling": FACTORS | PHI_MOE_ROPE},
        PHI_MOE,
        4096,
        {"more": {"model.norm.bias": (HIDDEN,)}},
    ),
    "Qwen3 30B-A3B": (
        SIZES
        | {"model_type": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": MLP, "norm_topk_prob": True, "max_position_embeddings": 40960},
        MOE,
        40960,
        {},
    ),
    "Qwen2.5 with YaRN": (
        SIZES
        | {"model_type": "qwen2", "sliding_window": 20, "use_sliding_window": False}
        | {"rope_theta": 1e6, "max_position_embeddings": 32768}
        | {
            "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
        },
        LLAMA | {f"{name}.bias": shape[:1] for name, shape in QKV.items()},
        131072,
        {},
    ),
}


def write(folder, config, layer, prefix="", head=True, more=()):
    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "model.norm": (HIDDEN,), **dict(more)}
    shapes |= {f"model.layers.{i}.{name}": s for i in range(LAYERS) for name, s in layer.items()}
    shapes |= {"lm_head": (VOCAB, HIDDEN)} if head else {}
    generator, shards, weight_map = torch.Generator().manual_seed(0), {}, {}
    for index, (name, shape) in enumerate(shapes.items()):
        key = prefix + (name if name.endswith("bias") else f"{name}.weight")
        weight_map[key] = shard = f"model-0000{index % 3 + 1}-of-00003.safetensors"
        # A tied embedding is kept small, or the likeliest token is always the last one again.
        scale = 0.25 if head else 0.02 if "embed" in name else 0.5
        noise = scale * torch.randn(shape, generator=generator) + name.endswith("norm")
        shards.setdefault(shard, {})[key] = noise.bfloat16()
    for shard, tensors in shards.items():
        save_file(tensors, folder / shard)
    (folder / "consolidated.safetensors").write_text("Mistral's own format, which is not read")
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))


@pytest.mark.parametrize("name", LAYOUTS)
def test_greedy_tokens_are_transformers(tmp_path, name):
    config, layer, context_tokens, storage = LAYOUTS[name]
    write(tmp_path, config, layer, **storage)
    backend = load(tmp_path)
    assert backend.card.context_tokens == context_tokens
    assert {weight.dtype for weight in backend.model.module.parameters()} == {torch.float32}
    prompts = [[10, 300, 0, 5], random_prompt(50)]  # an image's token and padding are only text
    expected = [reference_answer(tmp_path, prompt, 10) for prompt in prompts]
    assert generate(backend, prompts, 10, chunk_tokens=13) == expected
    assert len(set(expected[1])) >= 3, "so plain an answer would hide a fault"
    assert load(tmp_path, dtype="bfloat16").card.context_tokens == context_tokens
