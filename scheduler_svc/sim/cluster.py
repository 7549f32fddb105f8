"""Connects the real core to modelled workers and clients, as the server does to real ones."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf

from baton.decode_runs import split
from baton.profile import Profile
from baton.workload.rows import PreemptionMark
from scheduler_svc.core.messages import Report, WorkerSpec
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.plan import Advance, Order, Plan
from scheduler_svc.core.state.reasons import Preempted
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.sim import invariants
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.clock import Clock, Wire
from scheduler_svc.sim.server import CoreCall, SimulatedServer
from scheduler_svc.sim.violation import require
from scheduler_svc.sim.worker import DEFAULT_LOOP, LoopSettings, SimulatedWorker

AnyWorker = SimulatedWorker | SimulatedServer


@dataclass(eq=False)
class Stream:
    """One epoch of a worker."""

    worker: AnyWorker
    core_worker: Worker  # the core's record of it
    down: Wire
    up: Wire
    open: bool = True


class Cluster:
    def __init__(self, settings: CoreSettings, profile: Profile, *, check: bool) -> None:
        self.clock = Clock()
        self.settings = settings
        self.profile = profile
        self._attempt_ids = count(1)
        self.core = Scheduler(settings, self._attempt_ids)
        self.workers: dict[str, AnyWorker] = {}
        self.loops: dict[str, LoopSettings] = {}
        self.streams: dict[str, Stream] = {}
        self.live: dict[Client, None] = {}
        self.ended = 0
        self.gaps_ms = array("f")
        self.preemptions: list[PreemptionMark] = []
        self.delay_s: Callable[[], float] = lambda: profile.message_ms / 1e3
        self.on_plan: Callable[[Plan], None] = lambda plan: None
        self._check = check
        self._needs_plan = False
        self._timer_s = inf

    def run(self, until_s: float = inf, done: Callable[[], bool] = lambda: False) -> None:
        """As in the server, all that happens at one instant leads to one plan."""
        clock = self.clock
        while True:
            if self._needs_plan and clock.next_s > clock.now_s:
                self._plan()
            if not self._needs_plan and done():
                return
            if clock.next_s > until_s or clock.next_s == inf:
                clock.now_s = clock.now_s if until_s == inf else until_s
                return
            clock.tick()

    def notify(self, event: Callable[..., object], *arguments: object) -> None:
        """Calls one of the core's event methods, with the time as its next argument."""
        event(*arguments, self.clock.now_s)
        self._needs_plan = True

    # Workers

    def start_worker(self, spec: WorkerSpec, loop: LoopSettings = DEFAULT_LOOP) -> AnyWorker:
        worker = (
            SimulatedServer(spec, self.profile, self.clock)
            if spec.self_paced
            else SimulatedWorker(spec, self.profile, self.clock, loop, self.settings.report_steps)
        )
        self.workers[spec.name], self.loops[spec.name] = worker, loop
        self.attach(worker)
        return worker

    def attach(self, worker: AnyWorker) -> None:
        name = worker.spec.name
        if old := self.streams.get(name):
            self.cut(name)
            self.notify(self.core.leave, old.core_worker)
        cached = list(worker.pool.cache), list(worker.host)
        core_worker = self.core.join(worker.spec, self.clock.now_s, *cached)
        down, up = [Wire(self.clock, lambda: self.delay_s()) for _ in range(2)]
        stream = self.streams[name] = core_worker.payload = Stream(worker, core_worker, down, up)
        worker.send = lambda report: stream.up.send(partial(self._on_report, stream, report))
        if isinstance(worker, SimulatedServer):
            worker.send_own = lambda call: stream.up.send(
                partial(self._on_own_message, stream, call)
            )
            worker.wake()
        self._needs_plan = True

    def cut(self, name: str, noticed_after_s: float = 0.0) -> None:
        """Breaks a worker's stream. The scheduler may go on ordering it for a while."""
        stream = self.streams[name]
        if stream.open:
            stream.open = False
            stream.worker.detach()
            notice = partial(self.notify, self.core.leave, stream.core_worker)
            self.clock.at(self.clock.now_s + noticed_after_s, notice, work=True)

    def restart_scheduler(self) -> None:
        """Every stream breaks, and every client resumes. The workers have to attach again."""
        for name in self.streams:
            self.cut(name)
        self.streams.clear()
        assert self._check, "only a checked run keeps what its clients received"
        self.core = Scheduler(self.settings, self._attempt_ids)
        for client in list(self.live):
            if client.request and client.request.ties and client.received:
                client.request.outcome = Outcome.CUT_OFF
                self._end(client.request)
            else:
                self._save_statistics(client)
                self.submit(client)

    def _on_report(self, stream: Stream, report: Report) -> None:
        if self.streams.get(stream.core_worker.name) is stream:
            self.notify(self.core.report, stream.core_worker, report)

    def _on_own_message(self, stream: Stream, call: CoreCall) -> None:
        worker = stream.core_worker
        if self.streams.get(worker.name) is stream and worker in self.core.state.fleet:
            self.notify(call, self.core, worker)

    def _deliver(self, stream: Stream, orders: list[Order]) -> None:
        if stream.open:
            stream.worker.receive(orders)

    # Clients

    def submit(self, client: Client) -> None:
        self.live[client] = None
        self.notify(self.core.submit, client.make_request(self.settings, self.clock.now_s))

    def cancel(self, client: Client) -> None:
        self.notify(self.core.end, client.request, Outcome.CANCELLED)

    def _plan(self) -> None:
        now_s = self.clock.now_s
        self._needs_plan = False
        plan = self.core.plan(now_s)
        for worker, orders in plan.orders.items():
            worker.payload.down.send(partial(self._deliver, worker.payload, orders))
        self._relay(plan.advanced, now_s + self.profile.message_ms / 1e3)
        for request, token in plan.relayed:
            request.payload.received.append(token)
            request.payload.weights = request.weights
        for request in plan.ended:
            if not request.owner:  # its engine sees to its client
                self._end(request)
        if plan.wake_at_s is not None and plan.wake_at_s < self._timer_s:
            self._timer_s = plan.wake_at_s
            self.clock.at(plan.wake_at_s, partial(self._wake, plan.wake_at_s))
        if self._check:
            invariants.check(self.core.state, plan, quiet=self._is_quiet())
        self.on_plan(plan)

    def _wake(self, at_s: float) -> None:
        if at_s == self._timer_s:
            self._timer_s = inf
            self._needs_plan = True

    def _is_quiet(self) -> bool:
        frozen = any(worker.frozen for worker in self.workers.values())
        return not (self.clock.work_in_flight or frozen)

    def _relay(self, advanced: list[Advance], now_s: float) -> None:
        """A gap is between two events of a client, which may each have several tokens."""
        add_gap, now_ms = self.gaps_ms.append, now_s * 1e3
        for requests, tokens_each, token_ids in advanced:
            for request in requests:
                client: Client = request.payload
                if not client.weights:
                    client.record.first_token_s = now_s
                    client.weights = request.weights
                elif now_ms > client.last_token_ms:
                    add_gap(now_ms - client.last_token_ms)
                client.last_token_ms = now_ms
            if self._check:  # otherwise the request's own output stands for what was received
                for request, piece in zip(requests, split(token_ids, tokens_each), strict=True):
                    request.payload.received.frombytes(piece)

    def _end(self, request: Request) -> None:
        client: Client = request.payload
        require(client in self.live, f"{client.name} ended twice")
        del self.live[client]
        self.ended += 1
        self._save_statistics(client)
        record = client.record
        record.outcome, record.detail = str(request.outcome), request.detail
        record.finish_s = self.clock.now_s + self.profile.message_ms / 1e3
        record.output_tokens = len(request.output)
        if self._check:
            invariants.check_answer(client, request)

    def _save_statistics(self, client: Client) -> None:
        """Keeps what only the present scheduler knows of a request."""
        request = client.request
        assert request
        if not client.record.cached_tokens:
            client.record.cached_tokens = request.cached_tokens
            if reused := request.reused:
                client.record.host_tokens = reused.host_tokens
                client.record.pulled_tokens = reused.pulled_tokens
        client.record.preemptions += request.preemptions
        self.preemptions += [
            PreemptionMark(at_s, reason.worker, reason.mode, client.name, reason.winner.id)
            for at_s, _, _, reason in request.history
            if isinstance(reason, Preempted)
        ]
