"""Keeps the number of series bounded, whatever names clients and workers come up with."""

from collections.abc import Iterable

from scheduler_svc.server.observability import limits

OTHER = "other"

LabelSet = tuple[str, str, str]  # the labels of a model, a priority and a tenant


class Bounded:
    """The first values to be claimed stand for themselves."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.values: set[str] = set()

    def label(self, value: str, claim: bool = True) -> str:
        if claim and len(self.values) < self._most:
            self.values.add(value)
        return value if value in self.values else OTHER


class LabelLimiter:
    def __init__(self) -> None:
        self.models = Bounded(limits.MAX_MODEL_LABELS)
        self.label_sets: set[LabelSet] = set()
        self._priorities = Bounded(limits.MAX_PRIORITY_LABELS)
        self._tenants = Bounded(limits.MAX_TENANT_LABELS)

    def reserve(self, priorities: Iterable[int], tenants: Iterable[str]) -> None:
        for priority in priorities:
            self._priorities.label(str(priority))
        for tenant in tenants:
            self._tenants.label(tenant)

    def bound(self, model: str | None, priority: int | None, tenant: str, claim: bool) -> LabelSet:
        """None is a model that is not known, or any priority."""
        label_set = (
            OTHER if model is None else self.models.label(model),
            OTHER if priority is None else self._priorities.label(str(priority), claim),
            self._tenants.label(tenant, claim),
        )
        if label_set in self.label_sets or len(self.label_sets) < limits.MAX_LABEL_SETS:
            return label_set
        return (label_set[0], OTHER, OTHER)
