"""Turns vLLM's configuration and requests into Baton's messages, and refuses what is untested.

The arguments are vLLM's own objects, which have no types where vLLM is not installed.
"""

import hashlib
import os
import socket
from itertools import takewhile
from typing import Any

from baton.errors import StartupError
from baton.net.protocol import INT32_MAX
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.vllm import xargs
from baton.vllm.settings import PluginSettings
from baton.worker.identity import identity

TESTED_VERSION = "0.35.0"
_NOMINAL_BLOCK_TOKENS = 16


def check_tested(version: str, config: Any, settings: PluginSettings) -> None:
    """Raises StartupError."""
    if config.model_config.is_diffusion:
        raise StartupError(
            "a diffusion model needs vLLM's own scheduler; leave out --scheduler-cls"
        )
    untested = [f"vLLM {version}"] if version.partition("+")[0] != TESTED_VERSION else []
    features = {
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "data parallelism": config.parallel_config.data_parallel_size > 1,
        "speculative decoding": config.speculative_config is not None,
        "a KV connector": config.kv_transfer_config is not None,
        "an encoder cache connector": config.ec_transfer_config is not None,
    }
    if not settings.observe:  # an observer changes nothing that these could depend on
        untested += [name for name, used in features.items() if used]
    if untested and not settings.allow_untested:
        raise StartupError(
            f"Baton's plug-in is untested with {' and '.join(untested)}. It uses private parts of "
            f"the scheduler of vLLM {TESTED_VERSION}. To try it anyway, set BATON_ALLOW_UNTESTED=1"
        )


def hello(scheduler: Any, settings: PluginSettings) -> pb.Hello:
    config, model = scheduler.vllm_config, scheduler.vllm_config.model_config
    name = settings.name or f"vllm-{socket.gethostname()}-{os.getpid()}"
    if settings.name and config.parallel_config.data_parallel_index:
        name += f"-{config.parallel_config.data_parallel_index}"  # the ranks share their settings
    blocks, block_tokens = _kv_blocks(scheduler)
    weights = repr((model.model, model.revision, model.dtype, model.quantization, block_tokens))
    message = pb.Hello(
        model=pb.ModelInfo(
            name=settings.served_model_name or model.served_model_name,
            weights=f"vllm-{hashlib.sha256(weights.encode()).hexdigest()[:16]}",
            context_tokens=model.max_model_len,
            vocab_size=max(model.get_vocab_size(), 1),
            block_tokens=block_tokens,
        ),
        budgets=pb.Budgets(
            kv_blocks=min(max(int(blocks * settings.kv_overcommit), 1), INT32_MAX),
            max_sequences=scheduler.max_num_active_reqs,
            batch_tokens=scheduler.max_num_scheduled_tokens,
        ),
        abilities=pb.Abilities(self_paced=True, no_tokens=True),
    )
    message.MergeFrom(identity(name, common_pb2.ROLE_MIXED, None))
    return message


def announcement(request: Any, context_tokens: int, tenant: str) -> pb.OwnRequest:
    """All but what its `vllm_xargs` say."""
    sampling = request.sampling_params
    # With no max_tokens from the client, vLLM fills in the rest of the context.
    is_open = request.num_prompt_tokens + request.max_tokens >= context_tokens
    return pb.OwnRequest(
        request_id=xargs.public_id(request.request_id),
        tenant=tenant,
        priority=min(max(request.priority, -INT32_MAX - 1), INT32_MAX),
        prompt_tokens=max(request.num_prompt_tokens, 1),
        max_tokens=0 if is_open else request.max_tokens,
        ignore_eos=bool(sampling and sampling.ignore_eos),
        traceparent=xargs.trace_header(request.trace_headers, "traceparent"),
        tracestate=xargs.trace_header(request.trace_headers, "tracestate"),
    )


def shared_blocks(scheduler: Any, request: Any) -> list[int]:
    """The hashes of the prompt's blocks that vLLM would share with other requests."""
    if not _has_plain_blocks(scheduler) or scheduler.hash_block_size != scheduler.block_size:
        return []
    limit = request.prefix_cache_hit_limit
    tokens = request.num_prompt_tokens if limit is None else limit
    hashes = request.block_hashes[: tokens // scheduler.block_size]
    if chunk_tokens := scheduler.scheduler_config.long_prefill_token_threshold:
        # Prompts then advance side by side, and vLLM looks in its cache only when one starts.
        pool = scheduler.kv_cache_manager.block_pool
        cached = list(takewhile(lambda each: pool.get_cached_block(each, [0]), hashes))
        hashes = hashes[: len(cached) + chunk_tokens // scheduler.block_size]
    return [int.from_bytes(each[:8]) for each in hashes]


def _has_plain_blocks(scheduler: Any) -> bool:
    cache = scheduler.kv_cache_config
    return len(cache.kv_cache_groups) == 1 and not cache.has_mamba_layers


def _kv_blocks(scheduler: Any) -> tuple[int, int]:
    """How many blocks there are, and the tokens in one."""
    if _has_plain_blocks(scheduler):  # vLLM keeps one as a placeholder
        return scheduler.kv_cache_config.num_blocks - 1, scheduler.block_size
    # Layers of several kinds share the blocks, or there are none. vLLM estimates what that holds.
    tokens = scheduler.cache_config.kv_cache_size_tokens
    tokens = tokens or scheduler.max_num_active_reqs * scheduler.max_model_len
    return tokens // _NOMINAL_BLOCK_TOKENS, _NOMINAL_BLOCK_TOKENS
