"""Tries architectures of the installed transformers, each as a tiny random checkpoint.

    python -m tests.support.models.architectures [MODEL_TYPE ...]

With no names, it tries every causal language model. It prints a line for each.
"""

import sys
import tempfile

import torch
import transformers

from tests.support.models import backends, checkpoints
from worker_runtime.backend import LoadError

EXACT = "exact"
_MOST_PARAMETERS = 20_000_000
# A default config keeps its other fields, and takes those of these that it has.
_SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 4),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "num_key_value_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["head_dim", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "v_head_dim", "rotary_dim"], 8),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], checkpoints.VOCAB_SIZE),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], checkpoints.EOS_TOKEN_ID),
    "sliding_window": checkpoints.WINDOW_TOKENS,
    "decoder_layers": 2,
    "depth": 1,
    "num_kv_shared_layers": 0,
    "tie_word_embeddings": False,
}


def small_config(model_type):
    return transformers.AutoConfig.for_model(
        model_type, **_shrunk(transformers.AutoConfig.for_model(model_type))
    )


def _shrunk(default):
    stored = default.to_dict()
    fields = {name: value for name, value in _SMALL.items() if name in stored}
    if "kv_lora_rank" in stored:  # latent attention has keys for every head
        fields["num_key_value_heads"] = 4
        fields.pop("head_dim", None)
    if default.model_type.endswith(("_vl_text", "_vl_moe_text")):
        fields["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            fields[name] = {"model_type": part.model_type, **_shrunk(part)}
    return fields


def write_small(folder, model_type):
    config = small_config(model_type)
    with torch.device("meta"):
        parameters = checkpoints.build_model(config).num_parameters()
    if parameters > _MOST_PARAMETERS:
        raise ValueError(f"it still has {parameters} parameters")
    return checkpoints.write_model(folder, config)


def verdict(folder):
    """EXACT, or the refusal, or else what is wrong."""
    try:
        backend = backends.load(folder, model_impl="transformers")
    except LoadError as error:
        return f"refused: {error}"
    prompts = [checkpoints.random_prompt(length) for length in (1, 17, 60)]
    answers = backends.generate(backend, prompts, 6, chunk_tokens=13)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = checkpoints.reference_logits(folder, prompt + answer[:-1])
        if answer != logits[len(prompt) - 1 :].argmax(1).tolist():
            return "WRONG: its tokens are not transformers'"
    return EXACT


def main(model_types):
    transformers.logging.set_verbosity_error()
    every = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    for model_type in model_types or every:
        with tempfile.TemporaryDirectory() as folder:
            try:
                write_small(folder, model_type)
            except Exception as error:
                print(f"{model_type}: not tried, for want of a small config: {error!r:.120}")
            else:
                print(f"{model_type}: {verdict(folder)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
