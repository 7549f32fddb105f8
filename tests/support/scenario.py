"""Runs text scenarios against the real core, with every invariant checked after every event.

A file holds scenarios, each under a `## name` heading. Commands come first, then `----`, then what
they should lead to, up to a blank line. More commands may follow. `#` starts a comment.

    settings KEY=VALUE ...      CoreSettings. Lending is off unless it is turned on here.
    tenant NAME KEY=VALUE ...
    declare PRIORITY            an entry of `priorities`
    worker NAME ROLE [blocks= slots= budget= in_flight= host= encoder= weights= can_chunk= ...]
                                tiers=true gives it every ability of the cache, and cache= blocks
    submit NAME [count= prompt= answer= max= priority= tenant= prefix= ignore_eos= image=10:110 ...]
    bring NAME on=WORKER [running= ...]     a request that came to a self_paced worker by itself
    show KIND ...               what to print from here on: place batch pull preempt end drained,
                                and of the cache: copy drop reuse
    run [ms=N | NAME=STATE]     to the end, for a time, or until a request is in a state
    cancel | hold | read NAME, priority NAME VALUE
    crash | freeze | thaw | forget | drain WORKER, transfers ok|fail|hang, delay ms=N
    end SESSION [tenant=], restart          a session ends, or the scheduler is replaced
    requests | workers          print the state

Blocks hold 16 tokens, a step takes 10 ms and a message 1 ms. A worker launches each step 2 ms
ahead, and reports each unless it has a report_ms=. To accept new output, set REWRITE_SCENARIOS=1,
and read the diff.
"""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from baton.costs import StepCosts
from baton.profile import Profile
from baton.workload.rows import TraceRow
from scheduler_svc.core.messages import Feature, Role, WorkerSpec
from scheduler_svc.core.settings import CoreSettings, Targets, TenantSettings
from scheduler_svc.core.state.plan import Batch, CopyBlocks, DropBlocks, Place, Prefetch, Pull
from scheduler_svc.core.state.reasons import Preempted
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.cluster import Cluster
from scheduler_svc.sim.worker import LoopSettings

PROFILE = Profile(StepCosts(memory_ms=10), 1000, 131_072, link_gb_s=1, host_gib=0, message_ms=1)
_LONGEST_S = 600


@dataclass
class Stanza:
    commands: list[str]
    expected: list[str]
    first_line: int  # of `expected`, from 0


@dataclass
class Scenario:
    name: str
    stanzas: list[Stanza] = field(default_factory=list)


def parse(path: Path) -> list[Scenario]:
    scenarios, commands, stanza = [], [], None
    for number, line in enumerate(path.read_text().splitlines()):
        if stanza and line:
            stanza.expected.append(line)
        elif line.startswith("## "):
            assert not commands, f"{path}:{number}: commands with no ---- after them"
            scenarios.append(Scenario(line[3:]))
        elif line == "----":
            stanza, commands = Stanza(commands, [], number + 1), []
            scenarios[-1].stanzas.append(stanza)
        elif not line:
            stanza = None
        elif command := re.sub(r"\s*#.*", "", line):
            commands.append(command)
    return scenarios


def rewrite(path: Path, name: str, outputs: list[list[str]]) -> None:
    lines = path.read_text().splitlines()
    (scenario,) = (scenario for scenario in parse(path) if scenario.name == name)
    for stanza, output in reversed(list(zip(scenario.stanzas, outputs, strict=True))):
        lines[stanza.first_line : stanza.first_line + len(stanza.expected)] = output
    path.write_text("\n".join(lines) + "\n")


class Stage:
    """Each public method but `play` is a command."""

    def __init__(self):
        self._settings = CoreSettings(lending=False)
        self._sim = None
        self._clients = {}
        self._attempts = {}
        self._told = {}
        self._shown = {"preempt", "end"}
        self._output = []

    def play(self, commands):
        self._output = []
        for command in commands:
            verb, *words = command.split()
            pairs = dict(word.split("=") for word in words if "=" in word)
            options = {k: v if ":" in v else yaml.safe_load(v) for k, v in pairs.items()}
            getattr(self, verb)(*(word for word in words if "=" not in word), **options)
        return self._output

    @property
    def sim(self):
        if self._sim is None:
            self._sim = Cluster(self._settings, PROFILE, check=True)
            self._sim.on_plan = self._narrate
        return self._sim

    def settings(self, **changes):
        assert self._sim is None, "settings come first"
        self._settings = replace(self._settings, **changes)

    def tenant(self, name, **options):
        self.settings(tenants={**self._settings.tenants, name: TenantSettings(**options)})

    def declare(self, priority):
        self.settings(priorities={**self._settings.priorities, int(priority): Targets()})

    def worker(
        self,
        name,
        role,
        blocks=1000,
        slots=16,
        budget=512,
        in_flight=2,
        host=0,
        encoder=0,
        weights="w1",
        token_ms=0.0,
        kv_bytes=PROFILE.kv_bytes_per_token,
        features="tokens",
        report_ms=0,
        overlap=True,
        tiers=False,
        cache=0,
        **abilities,
    ):
        if tiers:
            abilities |= {"can_cache_answers": True, "can_cache_on_host": True, "can_share": True}
        if abilities.get("self_paced"):
            abilities |= {"can_chunk": False, "can_pause": False, "can_cache": False}
        costs = replace(PROFILE.costs, memory_token_ms=token_ms)
        self.sim.profile = replace(PROFILE, costs=costs, kv_bytes_per_token=kv_bytes)
        spec = WorkerSpec(
            name=name,
            role=Role(role),
            weights=weights,
            context_tokens=PROFILE.context_tokens,
            block_tokens=16,
            kv_bytes_per_token=kv_bytes,
            kv_blocks=blocks,
            max_sequences=slots,
            batch_tokens=budget,
            costs=costs,
            batches_in_flight=in_flight,
            host_blocks=host,
            host_cache_blocks=cache,
            encoder_tokens=encoder,
            features=frozenset(map(Feature, features.split(":"))),
            **abilities,
        )
        self.sim.start_worker(spec, LoopSettings(report_ms, overlap))

    def submit(self, name, count=None, prompt=16, answer=2, prefix="", image="", needs="", **row):
        streams = row.pop("streams", True)
        row["max_tokens"] = row.pop("max", answer)
        hash_ids = [int(part) for part in str(prefix).split(":") if part]
        spans = [range(*map(int, image.split(":")))] if image else []
        for each in [f"{name}{n}" for n in range(count)] if count else [name]:
            trace_row = TraceRow(self.sim.clock.now_s, prompt, answer, hash_ids, **row)
            self._clients[each] = Client(len(self._clients), trace_row, each, spans)
            self._clients[each].streams = streams
            if needs:
                self._clients[each].needs = frozenset(map(Feature, needs.split(":")))
            self.sim.submit(self._clients[each])

    def bring(self, name, on, prompt=16, answer=2, running=False, **row):
        trace_row = TraceRow(self.sim.clock.now_s, prompt, answer, max_tokens=answer, **row)
        self._clients[name] = Client(len(self._clients), trace_row, name)
        self.sim.workers[on].add_own_request(self._clients[name], running)

    def poison(self, name):
        self._clients[name].poison = True
        for worker in self.sim.workers.values():
            worker.on_poison = lambda worker=worker: self._bounce(worker)

    def show(self, *kinds):
        self._shown = set(kinds)

    def run(self, ms=None, **states):
        sim = self.sim

        def reached():
            if states:
                requests = {name: self._clients[name].request for name in states}
                return all(r and r.state == states[name] for name, r in requests.items())
            return ms is None and not sim.live and not sim.clock.work_in_flight

        sim.run(sim.clock.now_s + (_LONGEST_S if ms is None else ms / 1e3), reached)
        assert ms is not None or reached(), f"never reached {states or 'the end'}"

    def cancel(self, name):
        self.sim.cancel(self._clients[name])

    def hold(self, name):
        self.sim.notify(self.sim.core.set_backpressured, self._clients[name].request, True)

    def read(self, name):
        self.sim.notify(self.sim.core.set_backpressured, self._clients[name].request, False)

    def priority(self, name, value):
        self.sim.notify(self.sim.core.set_priority, self._clients[name].request, int(value))

    def crash(self, name, noticed_ms=0):
        self.sim.cut(name, noticed_ms / 1e3)

    def freeze(self, name):
        self.sim.workers[name].frozen = True

    def thaw(self, name):
        self.sim.workers[name].frozen = False
        self.sim.workers[name].wake()

    def forget(self, name):
        self.sim.workers[name].lose_memory()

    def drain(self, name):
        self.sim.notify(self.sim.core.drain, self.sim.streams[name].core_worker)

    def transfers(self, fate):
        for worker in self.sim.workers.values():
            worker.transfer_result = lambda: fate

    def end(self, session_id, tenant=""):
        self.sim.notify(self.sim.core.end_session, tenant, session_id)

    def restart(self):
        self.sim.restart_scheduler()
        for worker in self.sim.workers.values():
            self.sim.attach(worker)

    def delay(self, ms):
        self.sim.delay_s = lambda: ms / 1e3

    def requests(self):
        core = self.sim.core
        for request in core.requests(100):
            where = f" on {request.attempt.worker.name}" if request.attempt else ""
            why = f": {wait}" if (wait := core.why_waiting(request)) else ""
            self._output.append(
                f"{request.id} {request.state}{where} tokens={len(request.output)}{why}"
            )

    def workers(self):
        for worker in self.sim.core.workers:
            self._output.append(
                f"{worker.name} {worker.health} blocks={worker.kv.used} slots={worker.slots_used}"
            )

    def _bounce(self, worker):
        self._say("crash", f"crash {worker.spec.name}")
        self.sim.cut(worker.spec.name)
        self.sim.clock.at(self.sim.clock.now_s + 0.05, lambda: self.sim.attach(worker), work=True)

    def _say(self, kind, line):
        if kind in self._shown:
            at = f"{self.sim.clock.now_s * 1e3:.0f} ms: " if "time" in self._shown else ""
            self._output.append(at + line)

    def _narrate(self, plan):
        for name, client in self._clients.items():
            told = self._told.setdefault(name, [])
            for record in client.request.history if client.request else ():
                why = record.reason
                if isinstance(why, Preempted) and not any(why is earlier for earlier in told):
                    told.append(why)
                    self._say(
                        "preempt",
                        f"preempt {name} on {why.worker} mode={why.mode} for={why.winner.id} "
                        f"short_by={why.short_blocks}",
                    )
        for request in plan.ended:
            cached = f" cached={request.cached_tokens}" if request.cached_tokens else ""
            detail = f": {request.detail}" if request.detail else ""
            tokens = f"tokens={len(request.output)}{cached}"
            self._say("end", f"end {request.id} {request.outcome} {tokens}{detail}")
            self._say("reuse", f"{request.id}: {request.reused}")
        for worker, orders in plan.orders.items():
            for order in orders:
                self._narrate_order(worker.name, order)
        for worker in plan.drained:
            self._say("drained", f"drained {worker.name}")

    def _narrate_order(self, worker, order):
        match order:
            case Place(attempt, request):
                self._attempts[attempt] = request.id
                if request.source is None:
                    self._say("place", f"place {request.id} on {worker}")
            case Pull(attempt, source):
                self._say("pull", f"pull {self._attempts[attempt]} {source.name} -> {worker}")
            case Prefetch(source, attempt, first, hashes):
                blocks = f"{self._attempts[attempt]}[{first}:{first + len(hashes)}]"
                self._say("pull", f"prefetch blocks {blocks} {source.name} -> {worker}")
            case CopyBlocks(_, hashes, to, source):
                origin = f" from {source.name}" if source else ""
                self._say("copy", f"copy {len(hashes)} blocks{origin} to {worker}'s {to}")
            case DropBlocks(hashes):
                self._say("drop", f"drop {len(hashes)} blocks from {worker}'s host")
            case Batch(chunks):
                ranges = [
                    f"{self._attempts[c.attempt]}[{c.start}:{c.end}]{'+encode' * len(c.encode)}"
                    for c in chunks
                ]
                self._say("batch", f"batch {worker} {' '.join(ranges)}")
