"""Reads which session a request is a turn of. No value here fails a request."""

from collections.abc import Mapping
from typing import NamedTuple

from baton.gateway.http.fields import Json
from baton.net.protocol import usable_id

_OWN_HEADER = "x-baton-session-id"
_CLAUDE_SESSION, _CLAUDE_AGENT = "x-claude-code-session-id", "x-claude-code-agent-id"
# The first that is there counts. Codex's subagents share a session-id, and each has a thread-id.
_AGENT_HEADERS = ("x-dynamo-session-id", _CLAUDE_SESSION, "thread-id", "session-id", "x-session-id")
_FINAL_HEADERS = ("x-baton-session-final", "x-dynamo-session-final")
_TRUE = ("true", "1", "yes", "on")

SESSION_HEADERS = (_OWN_HEADER, *_AGENT_HEADERS, _CLAUDE_AGENT, *_FINAL_HEADERS)
SESSION_FIELDS = ("session_id", "ends_session")


class Session(NamedTuple):
    id: str = ""  # empty: the scheduler recognises the conversation by its prefix
    ends: bool = False
    cell_key: str = ""  # what its cell is picked by. Empty: any will do
    may_be_shared: bool = False  # many conversations may have this key
    is_first_turn: bool = False  # so it may be a request that has no other

    def continuing(self, session_id: str, cell_key: str) -> "Session":
        """As a later turn of a conversation that the gateway has stored, unless it has an id."""
        if self.id:
            return self
        return Session(session_id, self.ends, cell_key or session_id, may_be_shared=True)


NO_SESSION = Session()


def read_session(body: Json, headers: Mapping[str, str]) -> Session:
    named = headers.get(_OWN_HEADER) or _text(body.get("session_id")) or _from_agent(headers)
    given = named or _text(body.get("prompt_cache_key"))
    ends = body.get("ends_session") is True or _says_final(headers)
    if not (given or ends):
        return NO_SESSION
    session_id = usable_id(given)
    # OpenAI advises one prompt_cache_key for all the requests that share a prefix.
    return Session(session_id, ends, session_id, may_be_shared=not named)


def _from_agent(headers: Mapping[str, str]) -> str:
    for name in _AGENT_HEADERS:
        if value := headers.get(name):
            # Claude Code's subagents have their parent's id, and conversations of their own.
            agent = headers.get(_CLAUDE_AGENT) if name == _CLAUDE_SESSION else None
            return f"{value}:{agent}" if agent else value
    return ""


def _says_final(headers: Mapping[str, str]) -> bool:
    return bool(headers) and any(headers.get(name, "").lower() in _TRUE for name in _FINAL_HEADERS)


def _text(value: object) -> str:
    return str(value) if type(value) in (str, int) else ""
