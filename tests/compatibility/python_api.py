"""Compares the public Python names of two source trees, with griffe."""

import functools
from pathlib import Path

import griffe

PACKAGES = (
    "baton",
    "baton_cli",
    "decode_worker",
    "prefill_worker",
    "scheduler_svc",
    "worker_runtime",
)

# Public although they are in no `__all__`.
ALSO_PUBLIC = (
    "baton.vllm.scheduler.BatonScheduler",  # `baton.vllm` gives it on demand
    "baton_cli.main.main",
    "decode_worker.serve",
    "prefill_worker.serve",
    # The `serve` functions cannot be called without these.
    "scheduler_svc.core.settings.CoreSettings",
    "worker_runtime.settings.WorkerSettings",
)

# A policy is given these objects to read. How the core makes and tracks them is its own affair.
PRIVATE_MEMBERS = {
    "scheduler_svc.core.policies.Outlook": "__init__",
    "scheduler_svc.core.policies.Request": """
        __init__ flow queue attempt source claim overdue held committed waited_s pace_origin_s
        yielded_at_tokens failed_transfers deaths died_at_tokens
        kind opaque kv_tokens least_length standing suspect rank rank_in_flow hashes as_other record
    """,
}

# griffe compares these as source text, so to it a renamed constant is a new value.
_IGNORED = (
    griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE,
    griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT,
)


def breakages(release: Path, today: Path) -> list[str]:
    old, new = _load(release), _load(today)
    found = []
    for path in public_names(release):
        before, after = _find(old, path), _find(new, path)
        if after is None:
            found.append(f"{path}: Public object was removed")
            continue
        for name in PRIVATE_MEMBERS.get(path, "").split():
            before.members[name].public = False
        for breakage in griffe.find_breaking_changes(_holding(before), _holding(after)):
            if breakage.kind not in _IGNORED:
                subject = getattr(breakage.old_value or breakage.new_value, "name", "")
                found.append(f"{path}: {breakage.obj.name}({subject}): {breakage.kind.value}")
    return found


def public_names(tree: Path) -> list[str]:
    modules = [_load(tree)[package] for package in PACKAGES]
    for module in modules:
        modules += [child for child in module.modules.values() if not child.is_alias]
    exported = [f"{module.path}.{name}" for module in modules for name in module.exports or ()]
    return [*exported, *ALSO_PUBLIC]


@functools.cache
def _load(tree: Path) -> griffe.ModulesCollection:
    loader = griffe.GriffeLoader(search_paths=[tree], allow_inspection=False)
    for package in PACKAGES:
        loader.load(package, try_relative_path=False)
    return loader.modules_collection


def _find(modules: griffe.ModulesCollection, path: str) -> griffe.Object | None:
    """What a path names, through imports and through assignments like `OldName = NewName`."""
    try:
        found = modules[path]
        found = found.final_target if found.is_alias else found
    except (KeyError, griffe.AliasResolutionError):
        return None
    if found.is_attribute and isinstance(found.value, griffe.ExprName | griffe.ExprAttribute):
        return _find(modules, found.value.canonical_path) or found
    return found


def _holding(member: griffe.Object) -> griffe.Module:
    """griffe compares the members of modules, so each name gets a module to itself."""
    module = griffe.Module("public")
    module.members["name"] = member
    member.public = True
    return module
