"""Tiny random checkpoints written by transformers, and transformers' answers from any checkpoint.

    folder = write_checkpoint(tmp_path / "model", "qwen3")
    expected = reference_answer(folder, prompt_token_ids, max_tokens=20)

The tokenizer has the 256 bytes, then `<s>` and `</s>`. Importing this module imports no torch.
"""

import copy
import functools
import json
import random
from pathlib import Path

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 258
BOS_TOKEN_ID, EOS_TOKEN_ID = 256, 257
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

# Between them: groups of 3, 2 and 1, head sizes that are no power of two, tied and untied heads,
# biases, qk-norm, and a RoPE scaling whose three bands all matter within a hundred tokens.
_SHAPES = {
    "llama": {
        "hidden_size": 72,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {
        "hidden_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
    },
    "qwen3": {
        "hidden_size": 40,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 24,
    },
}
FAMILIES = tuple(_SHAPES)  # those of Baton's own forward pass

WINDOW_TOKENS = 11
_HEADS = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GEMMA = _HEADS | {
    "head_dim": 20,
    "query_pre_attn_scalar": 7,
    "sliding_window": WINDOW_TOKENS,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": False,  # or the likeliest token is always the last one again
}
_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64}
# These run through transformers' model code. The name is the model_type unless one is given.
_SHAPES |= {
    "mistral": _HEADS | {"sliding_window": WINDOW_TOKENS},
    "gemma3_text": _GEMMA,
    "gemma3": {"text_config": _GEMMA, "tie_word_embeddings": False},
    "phi3": _HEADS | {"sliding_window": 2 * WINDOW_TOKENS, "pad_token_id": None},
    "qwen3_moe": _HEADS | _EXPERTS | {"num_experts": 4},
    "gpt2": {
        "hidden_size": 48,
        "num_attention_heads": 4,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
    "yarn": _SHAPES["qwen3"] | {"model_type": "qwen3", "rope_parameters": _YARN},
}
OTHER_FAMILIES = tuple(name for name in _SHAPES if name not in FAMILIES)
_SHAPES |= {
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5},
    "gpt_oss": _GEMMA | _EXPERTS | {"num_local_experts": 4},  # it has sinks
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


def write_checkpoint(folder, family="llama", *, seed=0, shard_bytes=10**9, **config) -> Path:
    """Writes weights, config and tokenizer. `config` overrides fields of the model's config."""
    import transformers

    shared = {
        "vocab_size": VOCAB_SIZE,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": BOS_TOKEN_ID,
        "eos_token_id": EOS_TOKEN_ID,
    }
    fields = copy.deepcopy({"model_type": family} | _SHAPES.get(family, _HEADS) | config)
    if "text_config" in fields:
        fields = (
            {"vision_config": _VISION} | fields | {"text_config": shared | fields["text_config"]}
        )
    else:
        fields = shared | fields
    return write_model(folder, transformers.AutoConfig.for_model(**fields), seed, shard_bytes)


def build_model(config):
    import transformers

    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def write_model(folder, config, seed=0, shard_bytes=10**9) -> Path:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = build_model(config)
    # With the usual small weights, an answer repeats one token whatever the context is.
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if ("norm" in name.lower() or "ln_" in name) and not name.endswith("bias"):
            parameter.data = 1 + 0.2 * noise
        else:
            parameter.data = 1.5 * noise / (parameter.shape or [1])[-1] ** 0.5
    model.save_pretrained(folder, max_shard_size=shard_bytes)
    _tokenizer().save_pretrained(folder)
    return Path(folder)


def edit(path, *, without=(), **changes):
    """Changes the keys of a JSON file."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: fields[key] for key in fields if key not in without}))


def edit_weights(folder, change):
    """`change` takes the tensors by name, and changes them in place."""
    from safetensors.torch import load_file, save_file

    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def random_prompt(length, seed=0) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def reference_answer(model, prompt_token_ids, max_tokens) -> list[int]:
    """Greedy tokens in float32, going on past the end token as `ignore_eos` does."""
    return list(_answer(str(model), tuple(prompt_token_ids), max_tokens))


def reference_logits(model, token_ids):
    """Float32 logits after each of the tokens."""
    import torch

    with torch.inference_mode():
        return _reference(str(model))(torch.tensor([token_ids])).logits[0]


def reference_penalized(logits, history, prompt_tokens, sampling):
    """transformers' repetition penalty, then the other two as OpenAI's reference defines them."""
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    repeat = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    logits = repeat(torch.tensor([history]), logits[None].float())[0]
    counts = torch.tensor(history[prompt_tokens:], dtype=int).bincount(minlength=len(logits))
    return logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)


@functools.cache
def _answer(model, prompt, max_tokens):
    import torch

    ids = torch.tensor([prompt])
    out = _reference(model).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
    )
    return tuple(out[0, len(prompt) :].tolist())


@functools.lru_cache(maxsize=4)
def _reference(model):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForCausalLM
    if type(transformers.AutoConfig.from_pretrained(model)) not in auto._model_mapping:
        auto = transformers.AutoModelForImageTextToText
    # Its default attention leaves out a softcap.
    loaded = auto.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    loaded.generation_config = transformers.GenerationConfig()  # no end token and no penalties
    return loaded


def _tokenizer():
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
