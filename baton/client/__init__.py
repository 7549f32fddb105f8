"""The Python client. Many requests share one stream, and answers survive a lost scheduler."""

from baton.client.aio import AsyncClient, AsyncStream
from baton.client.request import EncoderSpan, FrontEnd, Passthrough, RequestOptions
from baton.client.results import (
    Answer,
    BatonError,
    Candidate,
    Logprobs,
    Piece,
    Reply,
    ToolCall,
    Usage,
)
from baton.client.sync import Client, Stream
from baton.net.tls import Tls

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "BatonError",
    "Candidate",
    "Client",
    "EncoderSpan",
    "FrontEnd",
    "Logprobs",
    "Passthrough",
    "Piece",
    "Reply",
    "RequestOptions",
    "Stream",
    "Tls",
    "ToolCall",
    "Usage",
]
