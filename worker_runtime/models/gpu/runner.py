"""Runs forward passes on a GPU, and replays the small ones from CUDA graphs."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from worker_runtime.backend import Sampling, Slice
from worker_runtime.kernels import sampling
from worker_runtime.models.batch import Batch, Ints
from worker_runtime.models.gpu import sizes
from worker_runtime.models.gpu.dense_context import context_slots
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.models.gpu.plan import Plan, fits, graph_room, pack, pad_plan, unpack
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.models.sampling import sampler
from worker_runtime.models.staging import Staging
from worker_runtime.models.torch_backend import Stream
from worker_runtime.settings import ModelSettings

_SPLIT_CONTEXT_TOKENS = 1100  # attention over so many is split into parts, and merged
_GRAPH_PLAN_INTS = 1 << 21  # a step with more blocks than this is far too long to need a graph


class Lane(Stream, Protocol):
    """A stream that can also capture and time."""

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records a function whose inputs stay at fixed addresses, and returns its replay."""

    def time_ms(self, run: Callable[[], Tensor], graphed: bool) -> float: ...


class Graph(NamedTuple):
    room: Plan[int]
    inputs: Plan[Tensor]
    replay: Callable[[], Tensor]


class GpuRunner:
    overlaps = True
    pick = staticmethod(sampling.pick)

    def __init__(
        self, model: Transformer, cache: Tensor, settings: ModelSettings, ops: GpuOps, lane: Lane
    ) -> None:
        self.pass_tokens = sizes.pass_tokens(settings)
        self.ops = ops
        self.graphs: list[Graph] = []
        self._model = model
        self._cache = cache
        self._settings = settings
        self._lane = lane
        self._warm_up()

    def capture_graphs(self) -> None:
        """If it fails, steps go on without graphs."""
        self._graph_input = self._cache.new_zeros(_GRAPH_PLAN_INTS, dtype=torch.int32)
        # Largest first, so that the others fit in the memory that it leaves in their shared pool.
        graphs = [self._capture(room) for room in sorted(self._rooms(), reverse=True)]
        # Decodes alone must never take a graph that has chunks' kernels.
        self.graphs = sorted(graphs, key=lambda graph: (graph.room.chunk_parts > 0, graph.room))

    def enter(self) -> None:
        self._lane.enter()

    def forward(self, batch: Batch, staging: Staging, previous: Tensor) -> Tensor:
        plan, far_runs = self.ops.plan(batch)
        graph = None if far_runs else self._graph_for(plan)
        if graph is None:
            inputs = unpack(staging.upload(pack(plan)), plan)
            far = [(run, staging.upload(context_slots(batch, run))) for run in far_runs]
            batch.feed(inputs.token_ids, previous)
            hidden = self.ops.forward(self._model, self._cache, inputs, far, inputs.sampled_rows)
        else:
            staging.upload(pack(pad_plan(plan, graph.room)), into=self._graph_input)
            batch.feed(graph.inputs.token_ids, previous)
            rows = graph.inputs.sampled_rows[: len(plan.sampled_rows)]
            hidden = graph.replay().index_select(0, rows)
        return self._model.logits(hidden, self.ops)

    def _graph_for(self, plan: Plan[Ints]) -> Graph | None:
        if len(plan.tables) > _GRAPH_PLAN_INTS // 2:  # the rest of a plan is far smaller
            return None
        return next((graph for graph in self.graphs if fits(plan, graph.room)), None)

    def _rooms(self) -> Iterator[Plan[int]]:
        settings, geometry = self._settings, self.ops.geometry
        for rows in sizes.decode_graph_rows(settings):
            yield graph_room(rows, rows, False, geometry)
        for rows in sizes.mixed_graph_rows(settings):
            yield graph_room(rows, min(rows, settings.max_sequences), True, geometry)

    def _capture(self, room: Plan[int]) -> Graph:
        plan = pad_plan(self.ops.plan(self._batch([Slice([0], 0, [0], None)]))[0], room)
        packed = torch.from_numpy(pack(plan))
        self._graph_input[: len(packed)].copy_(packed)
        inputs = unpack(self._graph_input, plan)
        run = functools.partial(self.ops.forward, self._model, self._cache, inputs)
        return Graph(room, inputs, self._lane.capture(run))

    def _warm_up(self) -> None:
        """Compiles every kernel, and runs the largest pass, so that a lack of memory shows now."""
        far = min(_SPLIT_CONTEXT_TOKENS, self._model.config.context_tokens)
        samplings = [Sampling(1.0, top_k=2, top_p=0.5)]
        staging, no_tokens = Staging(self._cache.device), self._cache.new_empty(0, dtype=torch.long)
        for start, rows in ((far, 1), (far, 2), (0, self.pass_tokens)):
            batch = self._batch([Slice([0] * rows, start, [0] * (start + rows), samplings[0])])
            logits = self.forward(batch, staging, no_tokens)
        for kind in (logits, logits.float()):  # penalized logits are float32
            sampler.sample(kind, samplings, [0], self.pick, staging)
        staging.end()
        staging.wait()

    def _batch(self, slices: list[Slice]) -> Batch:
        return Batch.of(slices, self._cache.shape[2])
