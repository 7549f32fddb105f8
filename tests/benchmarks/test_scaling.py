"""The probes check their own premises, such as that a turn was cached or a request refused."""

import pytest

from benchmarks import decision_cost
from benchmarks.scaling import probes


@pytest.mark.parametrize(
    ("probe", "arguments"),
    [
        (probes.cached_turn, (5000, 1)),
        (probes.refusal, (20, 3)),
        (probes.restart_after_death, (2, 3)),
        (probes.logprobs_request, (2,)),
    ],
)
def test_a_probe_builds_its_case_and_times_the_core(probe, arguments):
    assert probe(*arguments) > 0


def test_tenants_at_their_quotas_stay_waiting_while_decisions_are_timed(monkeypatch):
    monkeypatch.setattr(decision_cost, "TENANTS", decision_cost.TENANTS[:5])
    sim, arrive = decision_cost.behind_quotas(20)
    capped = [client for client in sim.live if client.row.tenant]
    for _ in range(decision_cost.ROUNDS + 1):
        decision_cost.run_round(sim, arrive, decision_cost.ROUND_DECISIONS)
    assert all(client in sim.live for client in capped)
    assert [bool(client.record.first_token_s) for client in capped] == [True] * 5 + [False] * 20
