"""Writes a checkpoint shaped like SmolLM2 as a float16 GGUF file, for tests against llama-server.

usage: convert_to_gguf.py HUB_NAME_OR_FOLDER FILE
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def add_shape(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])


def add_tokenizer(writer, config, tokenizer, chat_template):
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    types = gguf.TokenType
    added = {
        token["content"]: types.CONTROL if token["special"] else types.USER_DEFINED
        for token in tokenizer["added_tokens"]
    }
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [added.get(token, types.NORMAL) for token in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template)


def add_weights(writer, config, path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in sorted(safetensors.deserialize(path.read_bytes())):
        assert tensor["dtype"] == "BF16", f"{name} is {tensor['dtype']}"
        # numpy has no bfloat16, which is the upper half of a float32.
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        values = bits.view(np.float32).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = interleave_halves(values, head_size)
        if values.ndim > 1:
            values = values.astype(np.float16)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values)


def interleave_halves(rows, head_size):
    """The checkpoint rotates row i of a head with row i + half, and llama.cpp with row i + 1."""
    order = np.arange(len(rows)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return rows[order.ravel()]


def main(model, output):
    *small, weights = (
        Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))
        for name in FILES
    )
    config, tokenizer, text = (json.loads(path.read_bytes()) for path in small)
    writer = gguf.GGUFWriter(output, "llama")
    add_shape(writer, config)
    add_tokenizer(writer, config, tokenizer, text["chat_template"])
    add_weights(writer, config, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
