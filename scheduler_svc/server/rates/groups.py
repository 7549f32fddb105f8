"""The choices of one HTTP request. They are of no use apart, so all are admitted or none."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from baton.v1.scheduler_pb2 import Start
from scheduler_svc.server.errors import Status

_PACKED_TOKEN_BYTES = 4


@dataclass(slots=True)
class Group:
    requests: int = 0
    prompt_tokens: int = 0  # of the prompts that came as tokens
    admitted: int = 0  # with their final counts
    is_checked: bool = False
    refusal: Status | None = None


def find_groups(starts: Iterable[Start]) -> dict[int, Group]:
    """By handle, among the starts of one message. A resume stands alone."""
    groups: defaultdict[tuple[str, str, str], Group] = defaultdict(Group)
    by_handle = {}
    for start in starts:
        request = start.request
        if request.HasField("choice") and not request.HasField("resume"):
            name = (start.api_key, request.tenant, request.choice.group)
            group = by_handle[start.handle] = groups[name]
            group.requests += 1
            group.prompt_tokens += len(request.prompt_token_ids)
            group.prompt_tokens += len(request.packed_prompt) // _PACKED_TOKEN_BYTES
    return by_handle
