"""How long each waiting request has waited, and whose turn it is to join the overdue lane."""

from collections.abc import Callable
from itertools import count
from math import inf

from sortedcontainers import SortedList

from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.flows import Tenant
from scheduler_svc.core.state.sorted_index import SortedIndex

# A tenant with a quota has a list of its own, since its waits may be of its own making.
_Owner = Tenant | None


class WaitClocks:
    """Waiters are listed by when one unbroken wait would have begun. The lists take turns."""

    def __init__(self) -> None:
        self.since: dict[Request, tuple[float, _Owner]] = {}
        self._lists: dict[_Owner, SortedList[tuple[float, int, Request]]] = {None: SortedList()}
        self.earliest_s = inf  # no wait that `first` could return began before this
        self._serials = count()
        self._turns: dict[_Owner, int] = {None: next(self._serials)}
        self._overdue = SortedIndex[_Owner]()  # lists with an overdue first, by their turns
        self._others = SortedIndex[_Owner]()  # by their firsts
        self._unfiled: dict[_Owner, None] = {}

    def start(self, request: Request, since_s: float) -> None:
        tenant = request.flow.tenant
        owner = tenant if tenant.settings.kv_quota_tokens else None
        if owner not in self._lists:
            self._lists[owner], self._turns[owner] = SortedList(), next(self._serials)
        self._lists[owner].add((since_s, request.serial, request))
        self.since[request] = (since_s, owner)
        self.earliest_s = min(self.earliest_s, since_s)
        self._unfiled[owner] = None

    def stop(self, request: Request) -> float:
        """Returns when its wait began."""
        since_s, owner = self.since.pop(request)
        self._lists[owner].remove((since_s, request.serial, request))
        self._unfiled[owner] = None
        if owner and not self._lists[owner]:
            del self._lists[owner], self._turns[owner], self._unfiled[owner]
            self._overdue.discard(owner)
            self._others.discard(owner)
        if not self.since:
            self.earliest_s = inf
        return since_s

    def take_turn(self, request: Request) -> None:
        self._turns[self.since[request][1]] = next(self._serials)

    def reconsider(self, tenant: Tenant | None = None) -> None:
        """A list that `first` found unable is left out until it changes, or until this."""
        self.earliest_s = -inf
        owners = (tenant, None) if tenant else self._lists
        self._unfiled |= {owner: None for owner in owners if owner in self._lists}

    def first(
        self, overdue_from_s: float, able: Callable[[Request], bool]
    ) -> tuple[float, Request] | None:
        """Of the list whose turn it is, among those with an overdue one, or else of all."""
        for owner in self._unfiled:
            self._overdue.discard(owner)
            if waiters := self._lists[owner]:
                self._others.set(owner, waiters[0][0])
            else:
                self._others.discard(owner)
        self._unfiled.clear()
        while self._others and self._lists[owner := self._others[0]][0][0] <= overdue_from_s:
            self._others.discard(owner)
            self._overdue.set(owner, self._turns[owner])
        for index in (self._overdue, self._others):
            while index:
                since_s, _, request = self._lists[index[0]][0]
                if able(request):
                    self.earliest_s = -inf if index is self._overdue else since_s
                    return since_s, request
                index.discard(index[0])
        self.earliest_s = inf
        return None
