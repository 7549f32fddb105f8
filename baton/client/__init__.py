"""The Python client. Many requests share one stream, and answers survive a lost scheduler."""

from baton.client.aio import AsyncClient, AsyncStream
from baton.client.request import EncoderSpan, RequestOptions
from baton.client.results import Answer, BatonError, Piece, Usage
from baton.client.sync import Client, Stream
from baton.tls import Tls

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "BatonError",
    "Client",
    "EncoderSpan",
    "Piece",
    "RequestOptions",
    "Stream",
    "Tls",
    "Usage",
]
