"""The owner of the sessions, of where their KV is kept, and of the copies under way."""

from collections.abc import Iterator, Sequence
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.copies import CacheCopy, Route, Unsaved, patience_ms
from scheduler_svc.core.cache.ledger import KvLedger
from scheduler_svc.core.cache.session_table import Sessions
from scheduler_svc.core.cache.sessions import Session, Turn
from scheduler_svc.core.messages import BlocksCopied, Tier
from scheduler_svc.core.prediction.timing import Rate
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.fleet import Fleet
from scheduler_svc.core.state.plan import (
    BlockCopy,
    CopyBlocks,
    DemoteBlocks,
    DropBlocks,
    PlanBuilder,
    ShareBlocks,
)
from scheduler_svc.core.state.waiting.working_set import WorkingSet


class CacheState:
    def __init__(
        self, settings: CoreSettings, fleet: Fleet, builder: PlanBuilder, ids: Iterator[int]
    ) -> None:
        self.sessions = Sessions(settings.max_sessions, self._forget, settings.sessions)
        self.working_set = WorkingSet()
        self.copies: dict[int, CacheCopy[Worker]] = {}
        self.next_timeout_s = inf  # no later than the first of theirs
        self.last_on: dict[Session, Worker] = {}  # where its last turn ended
        self.kept_on: dict[Session, Worker] = {}  # whose host memory had it last
        self._settings = settings
        self._fleet = fleet
        self._next = builder
        self._ids = ids

    # Sessions

    def begin_turn(self, request: Request) -> None:
        """It hashes the prompt, so it is put off until the request is first offered room."""
        if request.hash_blocks is None or request.owner or not self._fleet.groups:
            return
        hashes = self._fleet.groups[0].example.prefix_of(request)
        session_id = request.session_id if self._settings.sessions else ""
        if session_id or len(hashes) >= tuning.SESSION_KEY_STRIDE:
            name = (request.tenant, session_id)
            turn = request.turn = self.sessions.begin_turn(name, hashes, request.arrival_s)
            turn.session.urgency = request.urgency
            turn.session.ttft_slo_ms = request.ttft_slo_ms * self._settings.sessions

    def end_turn(self, request: Request, now_s: float) -> None:
        if request.turn:
            self.sessions.end_turn(request.turn, now_s)
            self.working_set.note_idle(request.turn.session)
        if request.ends_session and self._settings.sessions:
            self.sessions.end((request.tenant, request.session_id))
            if request.turn:
                self.sessions.drop(request.turn.session)

    def leave_on(self, worker: Worker, entry: Unsaved) -> None:
        """A turn has ended there."""
        session = entry.session
        self.take_unsaved(session)
        if session.ended:
            self._demote(worker, entry.hashes, just_released=True)
        else:
            self.last_on[session] = worker
            worker.offloads.add(entry)

    def note_resident(self, turn: Turn) -> None:
        """Its prompt is on a device, so what the last turn left on another is not needed."""
        turn.set_resident(True)
        if entry := self.take_unsaved(turn.session):
            self.note_duplicate(self.last_on[turn.session], entry.hashes, just_released=False)

    def note_duplicate(self, worker: Worker, hashes: Sequence[int], just_released: bool) -> None:
        """Another device has them. They stay as long as others only while memory is plentiful."""
        if worker.shares and worker.has_host_cache and worker.host.kv.free < len(hashes):
            self._demote(worker, hashes, just_released)

    def take_unsaved(self, session: Session) -> Unsaved | None:
        worker = self.last_on.get(session)
        return worker.offloads.take(session) if worker else None

    def keep(self, session: Session, hashes: Sequence[int], worker: Worker) -> None:
        if (before := self.kept_on.get(session)) and before is not worker:
            before.host.release(session)
        self.kept_on[session] = worker
        worker.host.keep(session, hashes)

    def _forget(self, session: Session) -> None:
        self.working_set.discard(session)
        hashes = entry.hashes if (entry := self.take_unsaved(session)) else ()
        if home := self.kept_on.pop(session, None):
            hashes = hashes or home.host.kept.get(session, ())
            home.host.release(session)
        if worker := self.last_on.pop(session, None):
            self._demote(worker, hashes, just_released=False)

    def _demote(self, worker: Worker, hashes: Sequence[int], just_released: bool) -> None:
        if worker.spec.can_cache_answers and (
            tail := hashes[worker.kv.demote(hashes, just_released) :]
        ):
            self._next.order(worker, DemoteBlocks(tail))

    # Copies

    def order_drops(self, worker: Worker) -> None:
        """Before any order that needs the room, or that brings the same blocks back."""
        if (dropped := worker.host.take_dropped()) and worker in self._fleet:
            self._next.order(worker, DropBlocks(dropped))

    def start_copy(self, copy: CacheCopy[Worker], now_s: float) -> None:
        source, target, hashes = copy.source, copy.target, copy.hashes[copy.first_block :]
        size = target.spec.block_tokens
        copy_s = _rate(copy).ms(len(hashes) * size) / 1e3
        if not copy.saves:
            copy_s += target.load_wait_ms(source, now_s) / 1e3
        compute_s = target.timing.prefill_ms(copy.first_block * size, len(copy.hashes) * size) / 1e3
        patience_s = max(compute_s, tuning.LEAST_COPY_PATIENCE_S)
        limit_s = tuning.SLOW_TRANSFER * copy_s + min(patience_s, self._settings.transfer_timeout_s)
        copy.id, copy.due_s, copy.timeout_s = next(self._ids), now_s + copy_s, now_s + limit_s
        self.copies[copy.id] = copy
        copy.late_s = min(copy.timeout_s, now_s + patience_ms(copy_s * 1e3) / 1e3)
        self.next_timeout_s = min(self.next_timeout_s, copy.late_s)
        if copy.saves:
            source.offloads.saves[copy] = copy.saves
        else:
            target.loads[copy] = None
        if host := _host_end(copy):
            host.host.kv.acquire(copy.hashes, len(copy.hashes))
            self.order_drops(host)
        if source is not target:
            self._next.order(source, ShareBlocks(copy.id, hashes, limit_s * 1e3))
        remote = None if source is target else source
        self._next.order(target, CopyBlocks(copy.id, hashes, copy.target_tier, remote))

    def read(self, worker: Worker, done: BlocksCopied, now_s: float) -> None:
        """One that has been given up is ignored."""
        copy = self.copies.get(done.id)
        if copy is None or copy.target is not worker:
            return
        blocks = min(copy.first_block + done.blocks, len(copy.hashes))
        copied = min(done.copied_blocks, len(copy.hashes) - copy.first_block)
        copy.copied_tokens = copied * worker.spec.block_tokens
        copy.complete = blocks == len(copy.hashes)
        _rate(copy).observe_copy(copy.copied_tokens, done.duration_ms)
        _ledger(worker, copy.target_tier).mark_written(copy.hashes, blocks)
        # A load also stops short when its request has left, which says nothing of the source.
        attempt = worker.attempts.get(copy.attempt)
        if done.error:
            _back_off(copy, now_s)
        elif not copy.complete and (copy.saves or (attempt and not attempt.leaving)):
            self._note_gone(copy, blocks)
        self._end(copy, done.duration_ms)

    def fail_late_copies(self, now_s: float) -> None:
        if now_s < self.next_timeout_s:
            return
        for copy in [each for each in self.copies.values() if each.late_s <= now_s]:
            copy.source.offloads.saves.pop(copy, None)
            self._fleet.touch(copy.source if copy.saves else copy.target)
            if copy.timeout_s <= now_s:
                _back_off(copy, now_s)
                self._end(copy)
        times_s = (c.late_s if c.late_s > now_s else c.timeout_s for c in self.copies.values())
        self.next_timeout_s = min(times_s, default=inf)

    def fail_copies(self, worker: Worker) -> None:
        """It is lost or stalled."""
        for copy in [each for each in self.copies.values() if worker in (each.source, each.target)]:
            self._end(copy)

    def remove_worker(self, worker: Worker) -> None:
        for session in list(worker.host.kept):
            worker.host.release(session)
        for session in list(worker.offloads.unsaved):
            worker.offloads.take(session)
        for places in (self.last_on, self.kept_on):
            for session in [each for each, place in places.items() if place is worker]:
                del places[session]

    def _note_gone(self, copy: CacheCopy[Worker], blocks: int) -> None:
        source = copy.source
        if source.kv.held(copy.hashes) <= blocks:  # or a running prompt is about to write them
            source.kv.mark_missing(copy.hashes, blocks)
        if copy.target_tier is Tier.DEVICE:
            source.host.kv.mark_missing(copy.hashes, blocks)
            self.order_drops(source)

    def _end(self, copy: CacheCopy[Worker], duration_ms: float = 0.0) -> None:
        del self.copies[copy.id]
        copy.ended = True
        source, target = copy.source, copy.target
        target.loads.pop(copy, None)
        source.offloads.saves.pop(copy, None)
        entry = copy.saves
        if entry and not copy.complete and target.host.kept.get(entry.session) is copy.hashes:
            target.host.keep(entry.session, copy.hashes[: target.host.kv.cached(copy.hashes)])
        if host := _host_end(copy):
            host.host.kv.release(copy.hashes, len(copy.hashes))
            self.order_drops(host)
        size_bytes = copy.copied_tokens * target.spec.kv_bytes_per_token
        self._next.plan.block_copies.append(
            BlockCopy(copy.route, copy.copied_tokens, size_bytes, duration_ms, copy.complete)
        )
        self._fleet.touch(source if copy.route is Route.SPILL else target)
        self._next.replan()


def _back_off(copy: CacheCopy[Worker], now_s: float) -> None:
    if copy.source is not copy.target:
        peer = copy.target if copy.saves else copy.source
        peer.avoided_until_s = now_s + tuning.PEER_BACKOFF_S


def _rate(copy: CacheCopy[Worker]) -> Rate:
    on_host = Tier.HOST in (copy.source_tier, copy.target_tier)
    return copy.target.timing.copy_rate(copy.source is not copy.target, on_host)


def _ledger(worker: Worker, tier: Tier) -> KvLedger:
    return worker.kv if tier is Tier.DEVICE else worker.host.kv


def _host_end(copy: CacheCopy[Worker]) -> Worker | None:
    """The worker in whose host memory it holds its blocks."""
    if copy.target_tier is Tier.HOST:
        return copy.target
    return copy.source if copy.source_tier is Tier.HOST else None
