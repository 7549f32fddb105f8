"""How a request to the server fails. No message quotes the server, which may quote a prompt."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from baton.v1 import common_pb2

# What a refusal may be about, and is safe to repeat.
_SAFE_WORDS = re.compile(
    rb"\b(context|vocabulary|max_tokens|max_new_tokens|temperature|top_k|top_p|seed|logprobs"
    rb"|(?:presence|frequency|repetition)_penalty|stop_token_ids|min_p|logit_bias|cache_salt)\b"
)


class ServerError(Exception):
    """Either the server or the request is at fault, and only asking the server can tell."""

    def __init__(self, message: str, reply: common_pb2.Reply | None = None) -> None:
        super().__init__(message)
        self.reply = reply  # what the server said, if it is a whole HTTP reply


class RequestRejected(ServerError):
    """The request is at fault."""


class ServerBusy(ServerError):
    """The same request may do well later."""


class ServerTimeout(ServerError):
    """Nothing came in time."""


class AnswerFailed(ServerError):
    """The server reported an error after output, which cannot be taken back."""


class AuthError(ServerError):
    """The key or a certificate is wrong."""


def from_status(
    status: int, body: bytes, reply: common_pb2.Reply | None = None, path: str = ""
) -> ServerError:
    """`status` is that of a reply, or the code of an error inside a stream."""
    message = f"the server answered {path + ' ' if path else ''}with HTTP {status}"
    if status in (401, 403):
        return AuthError(f"{message}; check --server-key", reply)
    if status in (408, 429, 502, 503, 504):
        return ServerBusy(message, reply)
    if not 400 <= status < 500:
        return ServerError(message, reply)
    if words := dict.fromkeys(word.decode() for word in _SAFE_WORDS.findall(body)):
        message += f", about {', '.join(words)}"
    return RequestRejected(message, reply)


@contextmanager
def parsing_reply() -> Iterator[None]:
    """For code that takes the server's JSON apart."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ServerError(f"the server's reply is malformed ({type(error).__name__})") from error
