"""Policies order the prompts of one tenant within one priority."""

from importlib.metadata import entry_points

from baton.config.settings import SettingError
from scheduler_svc.core.policies.base import Outlook, Policy
from scheduler_svc.core.policies.deadline import Deadline
from scheduler_svc.core.policies.prefix import HeaviestBranch, LongestPrefix
from scheduler_svc.core.policies.simple import FirstCome, LongestOutput, Random, ShortestPrompt
from scheduler_svc.core.request import Key, Request
from scheduler_svc.core.settings import CoreSettings

__all__ = ["BUILT_IN", "Key", "Outlook", "Policy", "Request", "load_policy"]

ENTRY_POINT_GROUP = "baton.policies"

BUILT_IN: dict[str, type[Policy]] = {
    policy.name: policy
    for policy in (
        Deadline,
        FirstCome,
        LongestPrefix,
        HeaviestBranch,
        LongestOutput,
        ShortestPrompt,
        Random,
    )
}


def load_policy(settings: CoreSettings) -> Policy:
    """One that needs the prefix cache gives way to `fcfs` when the cache is off."""
    policy = (
        BUILT_IN[settings.policy]() if settings.policy in BUILT_IN else _plug_in(settings.policy)
    )
    return FirstCome() if policy.needs_cache and not settings.prefix_cache else policy


def _plug_in(name: str) -> Policy:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        known = ", ".join([*BUILT_IN, *sorted(installed.names)])
        raise SettingError(f"--policy must be one of {known}, not {name!r}")
    try:
        policy = installed[name].load()()
    except Exception as error:
        raise SettingError(f"--policy {name} could not be loaded: {error!r}") from error
    if not isinstance(policy, Policy):
        raise SettingError(f"--policy {name}: {installed[name].value} is not a subclass of Policy")
    policy.name = name
    return policy
