"""Policies order the prompts of one tenant within one priority."""

from baton.config.settings import SettingError
from scheduler_svc.core import plugins
from scheduler_svc.core.policies.base import Outlook, Policy
from scheduler_svc.core.policies.deadline import Deadline
from scheduler_svc.core.policies.prefix import HeaviestBranch, LongestPrefix
from scheduler_svc.core.policies.simple import FirstCome, LongestOutput, Random, ShortestPrompt
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.request import Key

__all__ = ["BUILT_IN", "Key", "Outlook", "Policy", "Request", "load_policy"]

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
    name = settings.policy
    policy = BUILT_IN[name]() if name in BUILT_IN else _plug_in(name)
    return FirstCome() if policy.needs_cache and not settings.prefix_cache else policy


def _plug_in(name: str) -> Policy:
    kind = plugins.load("baton.policies", "--policy", name, BUILT_IN)
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise SettingError(f"--policy {name}: {kind!r} is not a subclass of Policy")
    try:
        policy = kind()
    except Exception as error:
        raise SettingError(f"--policy {name} could not be loaded: {error!r}") from error
    policy.name = name
    return policy
