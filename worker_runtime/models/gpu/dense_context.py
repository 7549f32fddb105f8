"""Hands the far context of long chunks to cuDNN, whose attention is the fastest in torch.

cuDNN reads no block tables, and builds a plan, slowly, for each shape that it meets. So it gets
copies of the keys in spans of a few fixed lengths, with the queries padded to a few fixed counts,
all of which start-up has run. A span lies wholly before its queries, and so needs no mask. The
paged kernel takes the keys that are left, and the results are folded together.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from worker_runtime.kernels.attention import Attended
from worker_runtime.kernels.fold import fold
from worker_runtime.models.batch import Batch, Ints, find_slots
from worker_runtime.models.gpu.plan import Run

# Takes [1, heads, tokens, head_dim] queries, keys and values. Returns the output and log-sum-exp.
DenseAttention = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]

ROWS = (512, 1024, 1536, 2048)
SPANS = (8192, 2048)


def cudnn_attention(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
    """The operation beneath `scaled_dot_product_attention`, which hides the log-sum-exp."""
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    return tuple(attend(queries, keys, values, None, True))


class DenseContext(NamedTuple):
    rows: tuple[int, ...] = ()  # the counts of queries to use it for, ascending
    spans: tuple[int, ...] = SPANS  # descending
    attention: DenseAttention = cudnn_attention

    def runs(self, batch: Batch) -> Iterator[Run]:
        """The batch's chunks. In those with a `begin`, the keys before it are for `fold_into`."""
        for index in np.flatnonzero(batch.counts > 1):
            first, count = int(batch.first_rows[index]), int(batch.counts[index])
            step = self.rows[-1] if self.rows else count
            for row in range(first, first + count, step):
                rows, start = min(step, first + count - row), int(batch.positions[row])
                worth_padding = self.rows and 4 * rows >= 3 * self._padded(rows)
                yield Run(row, rows, start - start % self.spans[-1] if worth_padding else 0)

    def fold_into(
        self, result: Attended, queries: Tensor, cache: Tensor, run: Run, slots: Tensor
    ) -> None:
        """`slots` are those of `context_slots`, on the device."""
        own = queries[run.first_row : run.first_row + run.rows]
        if padding := self._padded(run.rows) - run.rows:
            own = F.pad(own, (0, 0, 0, 0, 0, padding))
        # A copy's cost is by the element, so take the widest.
        by_slot = cache.view(-1, cache[0, 0].numel()).view(torch.int64)
        done = 0
        for span in self.spans:
            while run.begin - done >= span:
                kv = by_slot.index_select(0, slots[done : done + span]).view(cache.dtype)
                keys, values = kv.view(1, span, *cache.shape[2:]).permute(2, 0, 3, 1, 4)
                out, log_sum_exp, *_ = self.attention(own[None].transpose(1, 2), keys, values)
                by_head = log_sum_exp.reshape(-1, len(own)).contiguous()
                fold(result, run.first_row, run.rows, out[0].transpose(0, 1).contiguous(), by_head)
                done += span

    def _padded(self, rows: int) -> int:
        return next(size for size in self.rows if size >= rows)


def context_slots(batch: Batch, run: Run) -> Ints:
    table_start = batch.table_starts[run.first_row]
    return find_slots(batch.tables, table_start, np.arange(run.begin), batch.block_tokens)
