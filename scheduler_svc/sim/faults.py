"""The faults that can be injected into a simulated cluster, and their repair."""

from dataclasses import replace
from functools import partial
from random import Random

from scheduler_svc.core.messages import ProtocolViolation, Report, UpdateKind
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.cluster import AnyWorker, Cluster
from scheduler_svc.sim.violation import Violation

_ARRIVALS = (UpdateKind.PULLED, UpdateKind.SWAPPED_IN)


class Faults:
    """Each fault mends itself after a random while, except new weights, which stay."""

    def __init__(self, sim: Cluster, random: Random) -> None:
        self._sim = sim
        self._random = random
        self._down: set[str] = set()
        self.cancelled: set[Client] = set()
        self.rolled_out = False
        self.active = True
        sim.delay_s = self._delay_s
        sim.on_plan = self._replace_drained
        for worker in sim.workers.values():
            self._install_hooks(worker)

    def stop(self) -> None:
        self.active = False

    def crash(self, name: str) -> None:
        self._take_down(name, partial(self._restart, name))

    def lose_link(self, name: str) -> None:
        self._take_down(name, partial(self._sim.attach, self._sim.workers[name]))

    def freeze(self, name: str) -> None:
        """It answers heartbeats and does nothing else."""
        worker = self._sim.workers[name]
        worker.frozen = True
        self._later(partial(_thaw, worker), longest_s=3 * self._sim.settings.stall_timeout_s)

    def misreport(self, name: str) -> None:
        """It reports a token for a sequence that is not running, and must be found out."""
        sim, stream = self._sim, self._sim.streams.get(name)
        if stream is None or not stream.open or name in self._down:
            return
        idle = [
            attempt.id
            for attempt in stream.core_worker.attempts.values()
            if not attempt.released and (not attempt.has_slot or attempt.awaits in _ARRIVALS)
        ]
        report = Report(attempts=[self._random.choice(idle or [-1])], token_ids=[0])
        try:
            sim.notify(sim.core.report, stream.core_worker, report)
        except ProtocolViolation:
            sim.notify(sim.core.leave, stream.core_worker)
            self.lose_link(name)
        else:
            raise Violation(f"{name} was believed about attempt {report.attempts[0]}")

    def forget_cache(self, name: str) -> None:
        self._sim.workers[name].lose_memory()

    def drain(self, name: str) -> None:
        if stream := self._sim.streams.get(name):
            self._sim.notify(self._sim.core.drain, stream.core_worker)

    def roll_out(self) -> None:
        """Every worker is drained, and from now on comes back with other weights."""
        self.rolled_out = True
        for name in self._sim.workers:
            self._later(partial(self._retire, name))

    def kill_scheduler(self) -> None:
        self._sim.restart_scheduler()
        for name in self._sim.workers:
            self.lose_link(name)

    def cancel(self, client: Client) -> None:
        self.cancelled.add(client)
        self._sim.cancel(client)

    def stop_reading(self, client: Client) -> None:
        self._set_backpressured(client, True)
        self._later(partial(self._set_backpressured, client, False))

    def change_priority(self, client: Client) -> None:
        self._sim.notify(self._sim.core.set_priority, client.request, self._random.randint(-1, 20))

    def inject(self) -> None:
        """Injects one fault, of any kind."""
        choose = self._random.choice
        name = choose(list(self._sim.workers))
        on_worker = (
            self.crash,
            self.lose_link,
            self.freeze,
            self.misreport,
            self.forget_cache,
            self.drain,
        )
        faults = [partial(fault, name) for fault in on_worker]
        if self._sim.live:
            client = choose(list(self._sim.live))
            on_client = (self.cancel, self.stop_reading, self.change_priority)
            faults += [partial(fault, client) for fault in on_client]
        if self._random.random() < 0.1:
            choose((self.kill_scheduler, self.kill_scheduler, self.roll_out))()
        else:
            choose(faults)()

    def _install_hooks(self, worker: AnyWorker) -> None:
        worker.on_poison = partial(self.crash, worker.spec.name)
        worker.transfer_result = self._transfer_result

    def _transfer_result(self) -> str:
        if not self.active:
            return "ok"
        return self._random.choices(("ok", "fail", "hang"), weights=(18, 1, 1))[0]

    def _delay_s(self) -> float:
        slow = self.active and self._random.random() < 0.05
        return self._random.uniform(0, 0.05 if slow else 0.001)

    def _later(self, event: partial[None], longest_s: float = 0.3) -> None:
        clock = self._sim.clock
        clock.at(clock.now_s + self._random.uniform(0, longest_s), event)

    def _take_down(self, name: str, bring_up: partial[None]) -> None:
        """It may be back before the scheduler has noticed that it went."""
        if name in self._down:
            return
        self._down.add(name)
        if name in self._sim.streams:
            self._sim.cut(name, noticed_after_s=self._random.choice((0, 0, 0.2)))
        self._later(partial(self._bring_up, name, bring_up))

    def _bring_up(self, name: str, bring_up: partial[None]) -> None:
        self._down.remove(name)
        bring_up()
        if self.rolled_out:
            self._retire(name)

    def _retire(self, name: str) -> None:
        if self._sim.workers[name].spec.weights != "new":
            self.drain(name)

    def _restart(self, name: str) -> None:
        spec = self._sim.workers[name].spec
        spec = replace(spec, weights="new") if self.rolled_out else spec
        self._install_hooks(self._sim.start_worker(spec, self._sim.loops[name]))

    def _replace_drained(self, plan: Plan) -> None:
        for worker in plan.drained:
            self.crash(worker.name)

    def _set_backpressured(self, client: Client, backpressured: bool) -> None:
        self._sim.notify(self._sim.core.set_backpressured, client.request, backpressured)


def _thaw(worker: AnyWorker) -> None:
    worker.frozen = False
    worker.wake()
