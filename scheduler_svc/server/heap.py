"""How many blocks of Python's allocator the scheduler needs. Memory beyond that may be garbage."""

from scheduler_svc.server.observability.history import History
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.usage.log import UsageLog

_A_REQUEST = 60  # one that waits takes about 40
_A_SNAPSHOT = 40
_A_SESSION = 30
_A_USAGE_PART = 15


def count_blocks(manager: RequestManager, history: History, usage: UsageLog) -> int:
    return (
        _A_REQUEST * manager.count_live()
        + _A_SNAPSHOT * len(history)
        + _A_SESSION * sum(model.core.sessions for model in manager.models)
        + _A_USAGE_PART * usage.count_listed()
    )
