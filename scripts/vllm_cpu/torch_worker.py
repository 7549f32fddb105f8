"""vLLM's CPU worker, with torch in the place of the C++ kernels that a dense text model calls.

Each function has the name and the arguments of one in `vllm._cpu_ops`. A batch has a row for each
request. `states` has each row's index in the tables that outlive a step, and `bounds` has where
each row's tokens begin. Speculative decoding is left out.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker


class TorchWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda _nodes: None  # it binds memory to NUMA nodes
        super().__init__(*args, **kwargs)


def replaces_kernel(function):
    getattr(_cpu_ops, function.__name__)  # fails if vLLM has renamed it
    setattr(_cpu_ops, function.__name__, function)
    return function


def spans(states, bounds):
    """For each row: its index in the tables, and the slice of its tokens in the batch."""
    edges = bounds.tolist()
    return [(state, slice(*edges[row : row + 2])) for row, state in enumerate(states.tolist())]


def size(span):
    return span.stop - span.start


# The inputs of a step.


@replaces_kernel
def gather_block_table_cpu(block_table, output, states, _num_blocks, _padded_rows):
    output[: len(states)] = block_table[states.long()]


@replaces_kernel
def prepare_pos_seq_lens_cpu(states, bounds, computed, positions, lengths):
    lengths[len(states) :] = 0
    for row, (state, span) in enumerate(spans(states, bounds)):
        first = int(computed[state])
        positions[span] = torch.arange(first, first + size(span))
        lengths[row] = first + size(span)


@replaces_kernel
def compute_slot_mapping_cpu(block_table, slots, states, bounds, positions, block_size, on, pad):
    slots[:] = pad
    if on:
        for state, span in spans(states, bounds):
            blocks = block_table[state, positions[span] // block_size]
            slots[span] = blocks * block_size + positions[span] % block_size


@replaces_kernel
def prepare_prefill_inputs_cpu(inputs, _next, states, bounds, token_ids, prefill_lengths, computed):
    for state, span in spans(states, bounds):
        if (first := int(computed[state])) < prefill_lengths[state]:
            inputs[span] = token_ids[state, first : first + size(span)]


@replaces_kernel
def combine_sampled_and_draft_tokens_cpu(inputs, states, sampled, bounds, lengths, prefills, *_):
    """Feeds each decoding row its last token. Returns where the logits are wanted."""
    states, ends = states.long(), bounds[1 : len(states) + 1].long() - 1
    decoding = lengths[: len(states)] > prefills[states]
    inputs[ends[decoding]] = sampled.view(-1)[states[decoding]].to(inputs.dtype)
    return ends


# Attention. A cache is [blocks, heads, tokens of a block, head size].


@replaces_kernel
def cpu_attn_get_scheduler_metadata(**_):
    """It shares the work among threads, and here there is one."""


@replaces_kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    (tokens,) = torch.where(slots >= 0)
    block_size = key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[tokens] // block_size, :, slots[tokens] % block_size] = new[tokens]


@replaces_kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    block_size = key_cache.shape[2]
    for row, span in spans(torch.arange(len(seq_lens)), query_start_loc):
        known = torch.arange(int(seq_lens[row]))
        slots = (block_table[row, known // block_size], slice(None), known % block_size)
        causal = known <= known[len(known) - size(span) :, None]
        by_head = (
            each.transpose(0, 1) for each in (query[span], key_cache[slots], value_cache[slots])
        )
        attended = scaled_dot_product_attention(*by_head, causal, scale=scale, enable_gqa=True)
        output[span] = attended.transpose(0, 1)


# Sampling.


@replaces_kernel
def apply_logit_bias_cpu(logits, states, positions, *tables):
    allowed_count, allowed, bias_count, biased, biases, min_lengths, stop_count, _, stops, _ = (
        tables
    )
    for scores, state, position in zip(logits, states.tolist(), positions.tolist(), strict=True):
        if count := allowed_count[state]:
            kept = allowed[state, :count].long()
            scores.copy_(torch.full_like(scores, -torch.inf).index_copy(0, kept, scores[kept]))
        count = bias_count[state]
        scores.index_add_(0, biased[state, :count], biases[state, :count])
        if position + 1 < min_lengths[state]:
            scores[stops[state, : stop_count[state]]] = -torch.inf


@replaces_kernel
def gumbel_sample_cpu(logits, states, temperatures, seeds, positions, apply_temperature, *_):
    """The noise is a function of the seed and the position, as vLLM's is, but another function."""
    scores = logits.clone()
    for row, state in enumerate(states.tolist()):
        if temperature := float(temperatures[state]):
            generator = torch.Generator().manual_seed(
                hash((int(seeds[state]), int(positions[row])))
            )
            if apply_temperature:
                scores[row] /= temperature
            scores[row] -= torch.empty_like(scores[row]).exponential_(generator=generator).log()
    return scores.argmax(dim=1)


@replaces_kernel
def post_update_cpu(states, computed, last, counts, sampled, taken, _, bounds, token_ids, lengths):
    for row, (state, span) in enumerate(spans(states, bounds)):
        if state >= 0:
            computed[state] += size(span)
            for token_id in sampled[row, : taken[row]].tolist():
                token_ids[state, lengths[state]] = last[state] = token_id
                lengths[state] += 1
                if counts is not None:
                    counts[state, token_id] += 1
