"""Tiny random checkpoints written by transformers, and transformers' answers from any checkpoint.

    folder = write_checkpoint(tmp_path / "model", "qwen3")
    expected = reference_answer(folder, prompt_token_ids, max_tokens=20)

The tokenizer has the 256 bytes, then `<s>` and `</s>`. Importing this module imports no torch.
"""

import functools
import random
from pathlib import Path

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
FAMILIES = tuple(_SHAPES)


def write_checkpoint(folder, family="llama", *, seed=0, shard_bytes=10**9, **config) -> Path:
    """Writes weights, config and tokenizer. `config` overrides fields of the model's config."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    shared = {
        "vocab_size": VOCAB_SIZE,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": BOS_TOKEN_ID,
        "eos_token_id": EOS_TOKEN_ID,
    }
    fields = shared | _SHAPES[family] | config
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **fields)
    )
    # With the usual small weights, an answer repeats one token whatever the context is.
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            parameter.data = 1 + 0.2 * noise
        else:
            parameter.data = 1.5 * noise / parameter.shape[-1] ** 0.5
    model.save_pretrained(folder, max_shard_size=shard_bytes)
    _tokenizer().save_pretrained(folder)
    return Path(folder)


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
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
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
