from math import inf

import pytest

from baton.config.settings import SettingError
from scheduler_svc.core.policies import BUILT_IN, Request
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.settings import CoreSettings
from tests.support.scenario import Stage


def test_the_example_policy_loads_from_its_entry_point_and_orders_the_queue(install):
    install(example="policy")
    commands = [
        "settings policy=least-work",
        "worker m0 mixed slots=1",
        "submit wordy prompt=10 max=300",
        "submit lengthy prompt=200 max=10",
        "submit brief prompt=50 max=50",
        "show place",
        "run",
    ]
    placed = [line.split()[1] for line in Stage().play(commands)]
    assert placed == ["brief", "lengthy", "wordy"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fifo", "must be one of deadline, fcfs, .*broken, other, not 'fifo'"),
        ("broken", "could not be loaded: ModuleNotFoundError"),
        ("other", "object'> is not a subclass of Policy"),
    ],
)
def test_a_policy_that_cannot_be_used_is_refused_with_the_cause(install, name, message):
    install({"baton.policies": {"broken": "no_such_module:Policy", "other": "builtins:object"}})
    with pytest.raises(SettingError, match=message):
        Scheduler(CoreSettings(policy=name))


@pytest.mark.parametrize("policy", ["lpm", "dfs-weight"])
def test_prefix_policies_fall_back_with_the_cache_off(policy):
    assert Scheduler(CoreSettings(policy=policy)).policy_name == policy
    assert Scheduler(CoreSettings(policy=policy, prefix_cache=False)).policy_name == "fcfs"


def test_dfs_weight_walks_a_tree_deeper_than_the_stack():
    class Chains:
        def block_hashes(self, request):
            return range(request.prompt_tokens)

    policy = BUILT_IN["dfs-weight"]()
    requests = [Request(str(n), n, 0.0, serial=n, key=(inf,)) for n in range(1, 1025)]
    keys = policy.review(requests, Chains())
    assert keys[:1022] == [(place,) for place in range(1023, 1, -1)]
