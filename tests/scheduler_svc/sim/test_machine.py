"""Hypothesis drives the core, and the simulator checks every invariant after every event."""

from dataclasses import replace
from random import Random

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from scheduler_svc.core.policies import BUILT_IN
from scheduler_svc.sim import fuzz
from scheduler_svc.sim.cluster import Cluster
from scheduler_svc.sim.faults import Faults

seeds = st.integers(0, 2**16)


class Machine(RuleBasedStateMachine):
    def __init__(self, policy, mode):
        super().__init__()
        self.fixed = {"policy": policy, "preemption_mode": mode}
        self.sim = None
        self.clients = []

    @initialize(seed=seeds)
    def start(self, seed):
        random = Random(seed)
        core = replace(fuzz.random_settings(random), **self.fixed)
        self.sim = Cluster(core, fuzz.PROFILE, check=True)
        for spec in fuzz.random_workers(random):
            self.sim.start_worker(spec)
        self.faults = Faults(self.sim, random)

    @rule(seed=seeds, count=st.integers(1, 4), then_ms=st.sampled_from([0, 10, 40]))
    def submit(self, seed, count, then_ms):
        random = Random(seed)
        for _ in range(count):
            self.clients.append(fuzz.random_client(random, len(self.clients)))
            self.sim.submit(self.clients[-1])
        self.wait(then_ms)

    @rule(ms=st.integers(0, 100))
    def wait(self, ms):
        self.sim.run(self.sim.clock.now_s + ms / 1e3)

    @precondition(lambda self: self.sim.live)
    @rule(pick=seeds, fault=st.sampled_from(["cancel", "stop_reading", "change_priority"]))
    def trouble_a_client(self, pick, fault):
        getattr(self.faults, fault)(Random(pick).choice(list(self.sim.live)))

    @rule(
        pick=seeds,
        fault=st.sampled_from(
            ["crash", "lose_link", "freeze", "misreport", "forget_cache", "drain"]
        ),
    )
    def trouble_a_worker(self, pick, fault):
        getattr(self.faults, fault)(Random(pick).choice(list(self.sim.workers)))

    def teardown(self):
        if self.sim:
            fuzz.settle(self.sim, self.faults, self.clients)


@pytest.mark.parametrize("mode", ["auto", "pause", "swap", "move", "recompute"])
@pytest.mark.parametrize("policy", BUILT_IN)
def test_the_invariants_hold(policy, mode):
    quick = settings(
        derandomize=True,
        max_examples=5,
        stateful_step_count=25,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(policy, mode), settings=quick)
