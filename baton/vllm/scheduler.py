"""vLLM's scheduler, which starts a request only once Baton admits it, and preempts when told to.

Until then a request is held: vLLM knows it and counts it as waiting, but it is in none of
vLLM's queues. Everything else, such as batching and the KV cache, stays vLLM's own.
"""

import logging
import os
import time
from collections.abc import Sequence
from typing import Any

import vllm.outputs
from vllm.config import KVEventsConfig, VllmConfig
from vllm.utils.network_utils import get_open_zmq_ipc_path
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from baton.net import pairing
from baton.vllm import messages, xargs
from baton.vllm.admission import AdmissionController
from baton.vllm.connection import SchedulerConnection
from baton.vllm.pairing import Pairing
from baton.vllm.settings import PluginSettings, read_settings

log = logging.getLogger(__name__)

_ABORTED = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)
_REPLAY_STEPS = 1000  # of KV events, which vLLM keeps in memory


class BatonScheduler(AsyncScheduler):  # type: ignore[misc]  # without vLLM, its base is Any
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        _log_through_vllm()
        self._settings = read_settings(os.environ, vllm_config.additional_config)
        messages.check_tested(vllm.__version__, vllm_config, self._settings)
        self._held: set[Request] = set()
        self._logged_errors: set[str] = set()
        self._adds_events = _add_kv_events(vllm_config, self._settings)
        super().__init__(vllm_config, *args, **kwargs)
        self._record_kv_events(False)
        self.network = SchedulerConnection(self._settings, messages.hello(self, self._settings))
        self._admission = AdmissionController(self, self.network, self._settings)
        self._pairing = Pairing(self)
        self._worker_key = self._settings.target().key

    # What vLLM calls.

    def add_request(self, request: Request) -> None:
        is_new = request.request_id not in self.requests
        super().add_request(request)
        # A session of streamed input keeps its KV between turns, and its prompt grows.
        if not is_new or request.resumable:
            return
        extra = (request.sampling_params and request.sampling_params.extra_args) or {}
        if pairing.CONTROL in extra and not self._settings.observe:
            self._fail(request, "baton", self._take_control(extra).to_message())
        elif self.network.stays_away and isinstance(extra.get(pairing.TAG), str):
            self._pairing.add(request, extra[pairing.TAG])
        else:
            self._add_own(request, extra)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        only_held = bool(self._held) and not any(super().get_request_counts())
        self._admission.before_step(only_held=only_held)
        self._pairing.before_step()
        output = super().schedule(*args, **kwargs)
        for request_id in output.preempted_req_ids or ():
            self._admission.preempted(request_id)
        self._admission.after_step()
        return output

    def get_request_counts(self) -> tuple[int, int]:
        """Held requests keep the engine stepping, or it would sleep through their admission."""
        running, waiting = super().get_request_counts()
        return running, waiting + len(self._held)

    def shutdown(self) -> None:
        self._admission.close()
        super().shutdown()

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        # vLLM would have picked the base class by this setting.
        base = AsyncScheduler if self.scheduler_config.async_scheduling else Scheduler
        base._update_after_schedule(self, scheduler_output)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """Every request ends here, however it ends."""
        self._held.discard(request)
        self._admission.end(request.request_id, finished=request.status not in _ABORTED)
        self._pairing.end(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    # New requests.

    def _add_own(self, request: Request, extra: dict[str, Any]) -> None:
        announcement = messages.announcement(request, self.max_model_len, self._settings.tenant)
        if self.cache_config.enable_prefix_caching:
            announcement.block_hashes.extend(messages.shared_blocks(self, request))
        try:
            announcement.MergeFrom(xargs.from_xargs(extra))
        except xargs.XargsError as error:
            if not self._settings.observe:
                self._fail(request, "validation_error", str(error))
                return
            if str(error) not in self._logged_errors:
                self._logged_errors.add(str(error))
                log.warning("outside observe mode a request would be refused: %s", error)
        self._admission.add(request, announcement)

    def _take_control(self, extra: dict[str, Any]) -> pairing.Answer:
        if self.parallel_config.data_parallel_size > 1:
            return pairing.Answer(refusal="it would reach only one of the data-parallel engines")
        text, signature = extra[pairing.CONTROL], extra.get(pairing.SIGNATURE)
        try:
            control = pairing.Control.parse(text, signature, self._worker_key())
        except ValueError as error:
            return pairing.Answer(refusal=str(error))
        self.network.stay_away(pairing.LEASE_S)
        self._pairing.control(control)
        self._record_kv_events(True)
        return pairing.Answer(max_sequences=self.max_num_active_reqs)

    def _record_kv_events(self, wanted: bool) -> None:
        """Events that the plug-in added cost nothing until a `baton engine` can read them."""
        if self._adds_events:
            self.kv_cache_manager.block_pool.enable_kv_cache_events = wanted

    def _fail(self, request: Request, code: str, message: str) -> None:
        """This is how a bad grammar gets back to its client, after the next step."""
        self.hold([request])
        error = vllm.outputs.RequestError(code=code, message=message)
        self.grammar_compile_error_reqs[request.request_id] = error

    # What the admission controller and the pairing call.

    def has_started(self, request: Request) -> bool:
        return bool(request.status == RequestStatus.RUNNING or self._holds_kv_blocks(request))

    def hold(self, requests: Sequence[Request]) -> None:
        for queue in (self.waiting, self.kv_holding_waiting, self.async_kv_waiting):
            if queue:
                queue.remove_requests(requests)
        self.deferred_waiting.difference_update(requests)
        self._held.update(requests)

    def release(self, request: Request) -> None:
        if request in self._held:
            self._held.remove(request)
            self._enqueue_waiting_request(request)

    def preempt(self, request: Request) -> bool:
        """Tokens that are still on the device reach the client, before the request runs again."""
        if request.status != RequestStatus.RUNNING:
            return False  # a connector is loading its KV, and vLLM cannot call that off
        self.running.remove(request)
        self._preempt_request(request, time.monotonic(), self.requires_kv_delivery)
        return True


def _add_kv_events(config: VllmConfig, settings: PluginSettings) -> bool:
    """They hold prompts, so they go to sockets like vLLM's own, which only its user can open."""
    can_pair = not settings.observe and config.parallel_config.data_parallel_size == 1
    if config.kv_events_config or config.kv_transfer_config or not can_pair:
        return False
    config.kv_events_config = KVEventsConfig(
        enable_kv_cache_events=True,
        endpoint=get_open_zmq_ipc_path(),
        replay_endpoint=get_open_zmq_ipc_path(),
        buffer_steps=_REPLAY_STEPS,
    )
    return True


def _log_through_vllm() -> None:
    ours, theirs = logging.getLogger("baton"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.level)
