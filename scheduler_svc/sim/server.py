"""A modelled inference server: a self-paced worker that may have requests of its own."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from baton.costs import StepShape
from baton.profile import Profile
from baton.workload.rows import StepMark
from scheduler_svc.core.messages import OwnEvent, Relayed, Report, Update, UpdateKind, WorkerSpec
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.plan import Evict, Order, Place, Pull, Release, Run, SwapIn, SwapOut
from scheduler_svc.sim.client import Client, block_hashes, next_token
from scheduler_svc.sim.clock import Clock
from scheduler_svc.sim.pool import BlockPool
from scheduler_svc.sim.violation import Violation, require

# A message about a request of the server's own, as the call on the core that it leads to.
CoreCall = Callable[[Scheduler, Worker, float], None]

_TOKENS_A_STEP = 2  # as when two steps' tokens reach a worker together


@dataclass(slots=True, eq=False)
class _Sequence:
    place: Place
    client: Client
    written: int
    last_token: int
    end: int
    waits: bool  # for a pull, to be released after its hand-off, or since it was evicted
    unsent: list[Relayed] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Own:
    client: Client
    running: bool
    written: int = 0
    request: Request | None = None  # in this epoch


class SimulatedServer:
    def __init__(self, spec: WorkerSpec, profile: Profile, clock: Clock) -> None:
        self.spec = spec
        self.pool = BlockPool(0)  # its memory is its own business
        self.host: dict[int, None] = {}
        self.marks: list[StepMark] = []
        self.send: Callable[[Report], None] | None = None
        self.send_own: Callable[[CoreCall], None] = lambda call: None
        self.on_poison: Callable[[], None] = lambda: None
        self.transfer_result: Callable[[], str] = lambda: "ok"
        self.frozen = False
        self.own: list[_Own] = []
        self._clock = clock
        self._step_s = profile.costs.step_ms(StepShape(1)) / 1e3
        self._sequences: dict[int, _Sequence] = {}
        self._tickets: dict[bytes, Client] = {}
        self._inbox: list[Order] = []
        self._updates: list[Update] = []
        self._busy = False

    def add_own_request(self, client: Client, running: bool) -> None:
        self.own.append(_Own(client, running))
        self.wake()

    def receive(self, orders: Sequence[Order]) -> None:
        self._inbox += orders
        self.wake()

    def detach(self) -> None:
        """With no scheduler it runs all of its own."""
        self.send, self.send_own = None, lambda call: None
        for kept in (self._sequences, self._tickets, self._inbox, self._updates):
            kept.clear()
        for own in self.own:
            own.running, own.request = True, None
        self.wake()

    def lose_memory(self) -> None:
        """It evicts one sequence of each kind unasked."""
        for attempt in list(self._sequences)[-1:]:
            self._end(attempt, UpdateKind.RELEASED)
        for own in [own for own in self.own if own.running and own.request][-1:]:
            self._stop(own)
        self.wake()

    def wake(self) -> None:
        if self._busy or self.frozen:
            return
        for own in self.own:
            if self.send and own.request is None:
                self._announce(own)
        inbox, self._inbox = self._inbox, []
        for order in inbox:
            self._apply_order(order)
        self._report(Report())
        if any(own.running for own in self.own) or any(
            not s.waits for s in self._sequences.values()
        ):
            self._busy = True
            self._clock.at(self._clock.now_s + self._step_s, self._step, work=True)

    def _apply_order(self, order: Order) -> None:
        match order:
            case Place(attempt, request, written):
                require(request.needs <= self.spec.features, "it was given what it cannot serve")
                client: Client = request.payload
                tokens = client.received if request.opaque else request.output[:written]
                written, last_token = len(tokens), tokens[-1] if tokens else 0
                most = request.limit - request.prompt_tokens
                end = client.answer_tokens if request.opaque else min(most, client.answer_tokens)
                sequence = _Sequence(order, client, written, last_token, end, order.awaits_pull)
                self._sequences[attempt] = sequence
                running = sum(not each.waits for each in self._sequences.values())
                require(running <= self.spec.max_sequences, "ordered past its sequence slots")
            case Pull():
                self._pull(order)
            case Release(attempt):
                if attempt in self._sequences:
                    self._end(attempt, UpdateKind.RELEASED)
            case SwapOut(attempt) | SwapIn(attempt):
                require(self.spec.can_evict, "it was ordered to evict, and cannot")
                if evicted := self._sequences.get(attempt):
                    require(evicted.place.request.ties, "only a passthrough is evicted")
                    evicted.waits = out = isinstance(order, SwapOut)
                    kind = UpdateKind.SWAPPED_OUT if out else UpdateKind.SWAPPED_IN
                    self._updates.append(Update(attempt, kind))
            case Run(request) | Evict(request):
                for own in [own for own in self.own if own.request is request]:
                    if isinstance(order, Run):
                        own.running = True
                    elif own.running:
                        self._stop(own)
            case _:
                raise Violation(f"a self-paced worker was ordered {order}")

    def _pull(self, order: Pull) -> None:
        sequence = self._sequences[order.attempt]
        source: SimulatedServer = order.source.payload.worker
        require(order.ticket, "a pull has no ticket")
        owner = source._tickets.pop(order.ticket, None)
        require(owner in (None, sequence.client), "a request pulled another's KV")
        spent = owner is None and order.source_attempt in source._sequences
        require(not spent, "a ticket was used twice")
        sequence.waits = owner is None or self.transfer_result() != "ok"
        kind = UpdateKind.PULL_FAILED if sequence.waits else UpdateKind.PULLED
        self._updates.append(Update(order.attempt, kind))

    def _step(self) -> None:
        self._busy = False
        attempts: list[int] = []
        tokens: list[int] = []
        relayed: list[Relayed] = []
        for attempt, sequence in list(self._sequences.items()):
            if sequence.place.hand_off and not sequence.waits:
                sequence.waits, ticket = True, b"%d" % attempt
                self._tickets[ticket] = sequence.client
                self._updates.append(Update(attempt, UpdateKind.PREFILLED, ticket=ticket))
            for _ in range(
                0 if sequence.waits else min(_TOKENS_A_STEP, sequence.end - sequence.written)
            ):
                seed = sequence.client.seed(self.spec.weights)
                sequence.last_token = next_token(sequence.last_token, seed)
                sequence.written += 1
                if sequence.place.request.opaque:
                    sequence.unsent.append(Relayed(attempt, sequence.written, sequence.last_token))
                else:
                    attempts.append(attempt)
                    tokens.append(sequence.last_token)
            if sequence.written == sequence.end:
                sequence.unsent[-1:] = [
                    _with_usage(each, sequence) for each in sequence.unsent[-1:]
                ]
            if sequence.client.streams or sequence.written == sequence.end:
                relayed += sequence.unsent
                sequence.unsent.clear()
            if sequence.written == sequence.end and not sequence.waits:
                self._end(attempt, UpdateKind.FINISHED)
        self._report(Report(attempts=attempts, token_ids=tokens, relayed=relayed))
        for own in [own for own in self.own if own.running]:
            self._advance(own)
        self.wake()

    def _end(self, attempt: int, kind: UpdateKind) -> None:
        del self._sequences[attempt]
        self._tickets.pop(b"%d" % attempt, None)
        self._updates.append(Update(attempt, kind))

    def _report(self, report: Report) -> None:
        report, self._updates = report._replace(updates=self._updates), []
        if self.send and any(report):
            self.send(report)

    # Its own requests

    def _announce(self, own: _Own) -> None:
        client = own.client
        own.request = client.request = request = Request(
            *(client.name, client.row.input_length, self._clock.now_s, client.row.priority),
            tenant=client.row.tenant,
            ttft_slo_ms=client.row.ttft_slo_ms,
            max_tokens=client.row.max_tokens,
            hash_blocks=partial(block_hashes, client.row, 0),
            output=array("i", [0]) * own.written,
            needs=frozenset(),
            payload=client,
        )
        self.send_own(partial(_submit, request))
        if own.running:
            self._event(own, OwnEvent.STARTED)

    def _advance(self, own: _Own) -> None:
        own.written += 1
        if request := own.request:
            counts = [(request, own.written)]
            self.send_own(lambda core, worker, now_s: core.count(worker, counts, now_s))
        if own.written >= own.client.answer_tokens:
            self.own.remove(own)
            self._event(own, OwnEvent.FINISHED)

    def _stop(self, own: _Own) -> None:
        own.running = False
        self._event(own, OwnEvent.STOPPED)

    def _event(self, own: _Own, event: OwnEvent) -> None:
        if request := own.request:
            self.send_own(lambda core, _, now_s: core.own_event(request, event, now_s))


def _submit(request: Request, core: Scheduler, owner: Worker, now_s: float) -> None:
    request.owner = owner
    core.submit(request, now_s)


def _with_usage(piece: Relayed, sequence: _Sequence) -> Relayed:
    """The real length of a passthrough's prompt is half or double the estimate."""
    estimate = sequence.client.row.input_length
    return piece._replace(prompt_tokens=estimate // 2 if estimate % 2 else 2 * estimate)
