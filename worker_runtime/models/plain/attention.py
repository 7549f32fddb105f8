"""Paged attention in torch's own operations."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from worker_runtime.models.batch import Batch, Ints, find_slots
from worker_runtime.models.native import rope
from worker_runtime.models.native.transformer import Transformer

_GROUP_KV_TOKENS = 8192  # bounds the copy of keys and values that a group attends to
_GROUP_PADDING_TOKENS = 256  # attending to this many costs about as much as one more call
_SCORES_AT_ONCE = 2**25  # where they have to be written out


class Scoring(NamedTuple):
    """How a layer weighs its keys."""

    scale: float | None = None  # by default, one over the root of the head's size
    window: int | None = None  # a query sees this many tokens, itself among them
    softcap: float | None = None  # a score becomes `softcap * tanh(score / softcap)`
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero


STANDARD = Scoring()


class Group(NamedTuple):
    """Slices with equally many new tokens and similar lengths, which attend in one call."""

    rows: Tensor  # [slices * count]
    slots: Tensor  # [slices * length]
    mask: Tensor  # [slices, 1, count, length], added to the scores


class GatheredAttention:
    """Copies each group's keys and values out of the pool, and attends to the copy."""

    def __init__(self, model: Transformer, cache: tuple[Tensor, ...], batch: Batch) -> None:
        self._config = model.config
        self._cache = cache
        device, dtype = cache[0].device, cache[0].dtype
        self._slots = torch.from_numpy(batch.slots).to(device)
        cos, sin = rope.rotation(model.frequencies, torch.from_numpy(batch.positions).to(device))
        self._cos = torch.cat([cos, cos], dim=1)[:, None].to(dtype)
        self._sin = torch.cat([-sin, sin], dim=1)[:, None].to(dtype)
        self._groups = make_groups(batch, cache[0])

    def __call__(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
        config, cache = self._config, self._cache[layer]
        heads = qkv.view(len(qkv), -1, config.head_dim)
        qk = heads[:, : config.heads + config.kv_heads]
        if qk_norm is not None:
            torch.mul(F.rms_norm(qk, [config.head_dim], eps=config.norm_eps), qk_norm, out=qk)
        swapped = qk.roll(config.head_dim // 2, dims=2)
        qk.mul_(self._cos).addcmul_(swapped, self._sin)
        cache.index_copy_(0, self._slots, heads[:, config.heads :].view(-1, *cache.shape[1:]))
        return attend(heads[:, : config.heads], cache, self._groups, STANDARD)


def make_groups(batch: Batch, cache: Tensor, window: int | None = None) -> list[Group]:
    return [_group(batch, members, cache, window) for members in group_slices(batch)]


def attend(queries: Tensor, cache: Tensor, groups: list[Group], scoring: Scoring) -> Tensor:
    """From [rows, heads, head_dim] and a layer's [slots, 2, kv_heads, head_dim], a row for each."""
    if len(groups) == 1:
        return _attend(queries, cache, groups[0], scoring)
    out = queries.new_empty(len(queries), queries[0].numel())
    for group in groups:
        out.index_copy_(0, group.rows, _attend(queries[group.rows], cache, group, scoring))
    return out


def attention_bytes(rows: int, context_tokens: int, kv_size: int, itemsize: int) -> int:
    """The most that a pass holds at once, if a token has `kv_size` numbers in a layer."""
    tokens = max(context_tokens, _GROUP_KV_TOKENS)
    # torch may widen the copy of the KV to float32, and then scales the keys in one more.
    copy_bytes = tokens * kv_size * (itemsize + 6)
    # Masks for two windows, with the booleans behind one. A score passes through three float32s.
    return copy_bytes + rows * tokens * (2 * itemsize + 2) + _SCORES_AT_ONCE * (12 + itemsize)


def group_slices(batch: Batch) -> Iterator[Ints]:
    """The indices of each group's slices, in ascending order."""
    lengths = batch.positions[batch.first_rows] + batch.counts
    members: list[int] = []
    padding = 0
    for index in np.lexsort((-lengths, batch.counts)).tolist():
        if members:
            longest = members[0]
            padding += lengths[longest] - lengths[index]
            if (
                batch.counts[index] != batch.counts[longest]
                or padding > _GROUP_PADDING_TOKENS
                or (len(members) + 1) * lengths[longest] > _GROUP_KV_TOKENS
            ):
                yield np.sort(members)
                members, padding = [], 0
        members.append(index)
    yield np.sort(members)


def _group(batch: Batch, members: Ints, cache: Tensor, window: int | None) -> Group:
    rows = batch.first_rows[members, None] + np.arange(batch.counts[members[0]])
    positions = batch.positions[rows]
    firsts = np.maximum(positions[:, :1] - window + 1, 0) if window else np.zeros((1, 1), np.int64)
    context = firsts + np.arange((positions - firsts).max() + 1)
    # Padding repeats the sequence's own last token. An unused slot may hold NaN, which no mask
    # would hide.
    written = np.minimum(context, positions[:, -1:])
    slots = find_slots(batch.tables, batch.table_starts[rows[:, :1]], written, batch.block_tokens)

    def upload(values: Ints) -> Tensor:
        return torch.from_numpy(values).to(cache.device)

    keys_at, queries_at = upload(context)[:, None, None], upload(positions)[:, None, :, None]
    hidden = keys_at > queries_at
    if window:
        hidden |= keys_at <= queries_at - window
    mask = cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    return Group(upload(rows.ravel()), upload(slots.ravel()), mask)


def _attend(queries: Tensor, cache: Tensor, group: Group, scoring: Scoring) -> Tensor:
    slices, _, count, length = group.mask.shape
    kv_heads, head_dim = cache.shape[2:]
    kv = cache.index_select(0, group.slots).view(slices, length, 2, kv_heads, head_dim)
    keys, values = kv.permute(2, 0, 3, 1, 4).unbind()
    queries = queries.view(slices, count, -1, head_dim).transpose(1, 2)
    by_scores = scoring.softcap or scoring.sinks is not None
    if cache.is_cpu and count > 1 and not by_scores:  # this kernel holds a tile of scores at a time
        out = F.scaled_dot_product_attention(
            queries, keys, values, group.mask, scale=scoring.scale, enable_gqa=True
        )
    else:
        each = _attend_by_scores if by_scores else _attend_by_kv_head
        rows = max(1, _SCORES_AT_ONCE // (slices * queries.shape[1] * length))
        if rows >= count:
            out = each(queries, keys, values, group.mask, scoring)
        else:
            pieces = zip(
                torch.split(queries, rows, 2), torch.split(group.mask, rows, 2), strict=True
            )
            out = torch.cat([each(q, keys, values, mask, scoring) for q, mask in pieces], dim=2)
    return out.transpose(1, 2).reshape(slices * count, -1)


def _attend_by_kv_head(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring
) -> Tensor:
    """The heads that share a KV head pass for its queries, so that it is read once.

    On a GPU, `enable_gqa` with a mask would copy the keys and values for each head.
    """
    slices, heads, count, head_dim = queries.shape
    if count > 1:
        mask = mask.repeat(1, 1, heads // keys.shape[1], 1)
    shared = queries.reshape(slices, keys.shape[1], -1, head_dim)
    out = F.scaled_dot_product_attention(shared, keys, values, mask, scale=scoring.scale)
    return out.reshape(queries.shape)


def _attend_by_scores(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring
) -> Tensor:
    """For what `scaled_dot_product_attention` cannot do. The shapes are the same."""
    slices, heads, count, head_dim = queries.shape
    by_kv_head = (slices, keys.shape[1], heads // keys.shape[1] * count, -1)
    scores = (queries.reshape(by_kv_head) @ keys.mT).view(slices, heads, count, -1).float()
    scores *= scoring.scale or head_dim**-0.5
    if scoring.softcap:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    log_mass = scores.add_(mask).logsumexp(dim=3, keepdim=True)
    if scoring.sinks is not None:
        log_mass = log_mass.logaddexp(scoring.sinks.view(heads, 1, 1))
    weights = scores.sub_(log_mass).exp_().to(values.dtype)
    return (weights.view(by_kv_head) @ values).view(queries.shape)
