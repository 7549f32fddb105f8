"""vLLM's real engine loop around a pretended device. It needs build/tools/vllm/bin/python.

    with Replica(cluster.address, kv_blocks=64, max_num_seqs=4) as replica:
        answer = replica.submit("a", prompt_tokens=20, max_tokens=8, priority=10)
        wait_until(lambda: answer.finish_reason)
        assert answer.token_ids == answer.expected()

The next token is a hash of the KV that is read through the request's block table. So one wrong,
lost or repeated token or block changes the answer.
"""

import queue
import threading
import time
import zlib
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tests.support.cluster import wait_until
from tests.support.fakes import vllm_config as base

# isort: split
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore, EngineCoreProc, EngineShutdownState
from vllm.v1.executor.abstract import Executor

PLUGIN = "baton.vllm.BatonScheduler"


def next_token(context: np.ndarray) -> int:
    return zlib.crc32(context.tobytes()) % base.VOCAB_SIZE


class _Due(Future):
    """A result that the device has at a given time."""

    def __init__(self, value, at_s=0.0):
        super().__init__()
        self.set_result(value)
        self._at_s = at_s

    def result(self, timeout=None):
        time.sleep(max(0.0, self._at_s - time.monotonic()))
        return super().result()


@dataclass
class _Sequence:
    token_ids: list[int]
    blocks: list[int]


class FakeExecutor(Executor):
    """Like a real runner, it knows only what the scheduler's outputs tell it."""

    step_s = 0.0

    def _init_executor(self):
        self.steps = 0  # that computed something
        self.started_at: dict[str, int] = {}  # the steps before a request's first
        self._sequences: dict[str, _Sequence] = {}
        self._free_at_s = 0.0
        self._sampled = deque()

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        answers = {
            "get_kv_cache_layer_configs": [{"layer": base.LAYER}],
            "get_supported_kv_cache_layouts": [["LBNHC"]],
            "determine_available_memory": [2**30],
            "get_supported_tasks": [("generate",)],
            "compile_or_warm_up_model": [],
        }
        return answers.get(method, [None])

    def check_health(self):
        pass

    def initialize_from_config(self, kv_cache_configs):
        self._kv = np.zeros((kv_cache_configs[0].num_blocks, base.BLOCK_TOKENS), np.int32)

    def execute_model(self, step, non_block=False):
        for request_id in step.finished_req_ids | step.preempted_req_ids:
            self._sequences.pop(request_id, None)
        if not step.total_num_scheduled_tokens:
            return _Due(base.make_output([], []))
        starts = self._update(step)
        ids = list(step.num_scheduled_tokens)
        spans = {i: range(starts[i], starts[i] + step.num_scheduled_tokens[i]) for i in ids}
        for request_id, span in spans.items():  # all writes come first, as a prefix may be shared
            self._write(self._sequences[request_id], span)
        tokens = [self._sample(self._sequences[i], spans[i].stop) for i in ids]
        self.steps += 1
        self._free_at_s = max(self._free_at_s, time.monotonic()) + self.step_s
        self._sampled.append(_Due(base.make_output(ids, tokens), self._free_at_s))
        return _Due(None)

    def sample_tokens(self, grammar_output, non_block=False):
        sampled = self._sampled.popleft()
        return sampled if non_block else sampled.result()

    def _update(self, step) -> dict[str, int]:
        """Returns the position from which each request is computed."""
        old = step.scheduled_cached_reqs
        for request_id, blocks in zip(old.req_ids, old.new_block_ids, strict=True):
            self._sequences[request_id].blocks += blocks[0] if blocks else []
        starts = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            self._sequences[new.req_id] = _Sequence([*new.prefill_token_ids], [*new.block_ids[0]])
            self.started_at.setdefault(new.req_id, self.steps)
            starts[new.req_id] = new.num_computed_tokens
        return starts

    def _write(self, sequence, span):
        for position in span:
            block, slot = divmod(position, base.BLOCK_TOKENS)
            self._kv[sequence.blocks[block], slot] = sequence.token_ids[position]

    def _sample(self, sequence, length) -> list[int]:
        if length < len(sequence.token_ids):
            return []
        sequence.token_ids.append(next_token(self._kv[sequence.blocks].ravel()[:length]))
        return sequence.token_ids[-1:]


class _Engine(EngineCoreProc):
    """Its queues lead to the test, in place of sockets to an API server."""

    def __init__(self, config, on_outputs):
        self.input_queue, self._deferred_inputs = queue.Queue(), deque()
        self.output_queue = queue.Queue()
        self.output_queue.put_nowait = lambda item: on_outputs(item[1].outputs)
        self.engines_running = self.reject_new_requests = False
        self.publish_dp_lb_stats = self.enable_fault_tolerance = False
        self.process_input_queue_block = True
        self.shutdown_state = EngineShutdownState.RUNNING
        EngineCore.__init__(self, config, FakeExecutor, collect_stats=False)

    def _handle_client_request(self, request_type, request):
        if request_type is None:
            request()
        else:
            super()._handle_client_request(request_type, request)


@dataclass
class Answer:
    request: Any
    arrived_at_step: int = 0
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Any = None
    error: Any = None

    def expected(self) -> list[int]:
        """What it is when it runs alone."""
        tokens = list(self.request.prompt_token_ids)
        for _ in range(self.request.max_tokens):
            tokens.append(next_token(np.array(tokens, np.int32)))
        return tokens[self.request.num_prompt_tokens :]


class Replica:
    """With no `address` it is plain vLLM. `baton` has the plug-in's settings.

    As a context manager it runs vLLM's loop on a thread. Otherwise it moves only by `step`.
    """

    def __init__(self, address=None, *, baton=None, step_ms=2.0, kv_blocks=2048, **options):
        options = {"async_scheduling": True, "context_tokens": 1024} | options
        if address:
            # On a loaded machine a healthy scheduler can be slower to answer than the default.
            settings = {"scheduler": address, "silence_timeout_s": 60} | (baton or {})
            whole = options.get("whole", {}) | {"additional_config": {"baton": settings}}
            options |= {"scheduler_cls": PLUGIN, "whole": whole}
        self.answers: dict[str, Answer] = {}
        self.engine = _Engine(base.make_config(kv_blocks=kv_blocks, **options), self._take)
        self.scheduler, self.device = self.engine.scheduler, self.engine.model_executor
        self.device.step_s = step_ms / 1000
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def step(self):
        """One turn of vLLM's loop. It blocks if there is nothing to do."""
        self.engine._process_input_queue()
        self.engine._process_engine_step()

    def wait_attached(self):
        wait_until(lambda: self.scheduler.network.epoch, "the plug-in to attach")

    def call(self, function):
        """Runs it on the engine's thread, between two steps."""
        result = Future()
        self.engine.input_queue.put((None, lambda: result.set_result(function())))
        return result.result(timeout=60)

    def submit(self, name, prompt_tokens, max_tokens, *, prefix=(), xargs=None, **fields) -> Answer:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        prompt = [*prefix, *random.integers(base.VOCAB_SIZE, size=prompt_tokens).tolist()]
        sampling = base.make_sampling(max_tokens, xargs)
        return self.add(base.make_request(name, prompt, sampling, **fields))

    def add(self, request) -> Answer:
        answer = self.answers[request.request_id] = Answer(request)

        def add():
            answer.arrived_at_step = self.device.steps
            self.engine.add_request(request)

        self.engine.input_queue.put((None, add))
        return answer

    def abort(self, name):
        self.engine.input_queue.put((EngineCoreRequestType.ABORT, [name]))

    def steps_waited(self, name) -> int:
        """The steps that were scheduled after it arrived, and went without it."""
        return self.device.started_at[name] - self.answers[name].arrived_at_step

    def close(self):
        """As on SIGTERM: live requests are aborted."""
        if self.engine.shutdown_state is EngineShutdownState.RUNNING:
            self.engine.shutdown_state = EngineShutdownState.REQUESTED
            self.engine.input_queue.put((EngineCoreRequestType.WAKEUP, None))
            if self._thread.is_alive():
                self._thread.join(60)
            self.scheduler.shutdown()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.close()

    def _run(self):
        with suppress(SystemExit):
            self.engine.run_busy_loop()

    def _take(self, outputs):
        for output in outputs:
            answer = self.answers[output.request_id]
            answer.token_ids += output.new_token_ids
            answer.error = output.error
            if output.finish_reason is not None:
                answer.finish_reason = str(output.finish_reason)
