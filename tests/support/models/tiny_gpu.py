"""A model and settings small enough for the pretended GPU."""

import json

# Its contexts are long enough to be split, and its sizes suit a thin product.
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 24,
    "max_position_embeddings": 80,
    "eos_token_id": 257,
}
SETTINGS = {"random_weights": True, "kv_tokens": 256, "max_sequences": 2, "batch_tokens": 8}


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder
