"""vLLM's real scheduler with no device and no weights. It needs build/tools/vllm/bin/python."""

import json
import logging
import os
import tempfile
from pathlib import Path

# vLLM reads these as it is imported. They keep it quiet, and off the network.
os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(VLLM_CONFIGURE_LOGGING="0")
logging.getLogger("vllm").setLevel(logging.ERROR)

# ruff: noqa: E402
import torch
from vllm import ModelRegistry, config
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK_TOKENS = 16
CONTEXT_TOKENS = 8192
VOCAB_SIZE = 32_000
LAYER = FullAttentionManager.layer_config(
    AttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=1, dtype=torch.float32)
)

_SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
_MODEL = tempfile.TemporaryDirectory()
Path(_MODEL.name, "config.json").write_text(
    json.dumps(
        {"architectures": ["FakeForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
        | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT_TOKENS}
        | _SHAPE
    )
)
init_none_hash(sha256)
_HASHER = get_request_block_hasher(BLOCK_TOKENS, sha256)


class FakeForCausalLM(torch.nn.Module):
    """Only looked at. To look at a model of its own, vLLM would import itself in a subprocess."""

    def __init__(self, *, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


ModelRegistry.register_model("FakeForCausalLM", FakeForCausalLM)


def make_config(*, kv_blocks, context_tokens=CONTEXT_TOKENS, whole=None, **scheduling):
    """`whole` has fields of VllmConfig, and `scheduling` of SchedulerConfig."""
    defaults = {"policy": "priority", "max_num_batched_tokens": 8192, "async_scheduling": False}
    return config.VllmConfig(
        device_config=config.DeviceConfig("cpu"),
        model_config=config.ModelConfig(
            model=_MODEL.name,
            served_model_name="fake",
            dtype="float32",
            max_model_len=context_tokens,
            skip_tokenizer_init=True,
            enforce_eager=True,
        ),
        scheduler_config=config.SchedulerConfig(
            max_model_len=context_tokens, is_encoder_decoder=False, **defaults | scheduling
        ),
        cache_config=config.CacheConfig(
            block_size=BLOCK_TOKENS,
            enable_prefix_caching=True,
            num_gpu_blocks_override=kv_blocks + 1,  # vLLM keeps one block as a placeholder
        ),
        **whole or {},
    )


def make_scheduler(**options):
    """A scheduler with no engine around it. It takes the arguments of `make_config`."""
    whole = make_config(**options)
    blocks = whole.cache_config.num_gpu_blocks = whole.cache_config.num_gpu_blocks_override
    layers = {"layer": LAYER.spec}
    group = KVCacheGroup(layers, LAYER.manager_config, BLOCK_TOKENS, LAYER.spec.dcp_sharded)
    cache = KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=[group])
    return whole.scheduler_config.get_scheduler_cls()(
        whole, cache, StructuredOutputManager(whole), BLOCK_TOKENS
    )


def make_sampling(max_tokens, xargs=None, **fields):
    """`xargs` arrive as the `vllm_xargs` of an HTTP request would."""
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=xargs, **fields)


def make_request(request_id, prompt, sampling, **fields):
    """This hashes the prompt."""
    return Request(request_id, prompt, sampling, None, block_hasher=_HASHER, **fields)


def make_output(request_ids, token_ids):
    return ModelRunnerOutput(req_ids=request_ids, sampled_token_ids=token_ids)
