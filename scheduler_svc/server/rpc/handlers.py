"""Registers a service's methods so that a Refusal, or bytes that do not parse, get their status.

The generated registration would answer both with UNKNOWN, and log a traceback.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from baton.net.keys import parse_bearer
from baton.net.protocol import printable
from scheduler_svc.server.auth.access import Access
from scheduler_svc.server.errors import Refusal, Status, invalid

Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)

_HANDLERS: dict[tuple[bool, bool], Callable[..., "grpc.RpcMethodHandler[Any, Any]"]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def register(
    server: grpc.aio.Server, service: ServiceDescriptor, servicer: object, access: Access
) -> None:
    """Every call passes `access` first. Streaming methods use `read` and `write`."""
    handlers = {
        method.name: _handler(method, getattr(servicer, method.name), access)
        for method in service.methods
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )


async def read(context: Context, kind: type[M]) -> M | None:
    """None: the peer will send no more. Raises Refusal."""
    try:
        data = await context.read()
    except (grpc.aio.BaseError, grpc.RpcError):
        return None
    return _parse(kind, data) if isinstance(data, bytes) else None


async def write(context: Context, message: Message) -> bool:
    """False: the peer has gone."""
    try:
        await context.write(message)
    except (grpc.aio.BaseError, grpc.RpcError):
        return False
    return True


def bearer_key(context: Context) -> str:
    """The key that a call presents, or empty."""
    return parse_bearer(str(dict(context.invocation_metadata() or ()).get("authorization", "")))


def set_status(context: Context, status: Status) -> None:
    """The call ends with it once its handler returns."""
    context.set_code(status.code)
    context.set_details(printable(status.message))
    if status.retry_after_ms:
        trailers: dict[str, str | bytes] = {"retry-after-ms": f"{status.retry_after_ms:.0f}"}
        if status.rate_limits:
            trailers["rate-limits-bin"] = status.rate_limits.SerializeToString()
        context.set_trailing_metadata(tuple(trailers.items()))


def _parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"the message is no valid {kind.__name__}; strings must be UTF-8") from None


def _handler(
    method: MethodDescriptor,
    implementation: Callable[[Any, Context], Awaitable[Message | None]],
    access: Access,
) -> "grpc.RpcMethodHandler[Any, Any]":
    kind, streams_in = GetMessageClass(method.input_type), method.client_streaming

    async def handle(request: Any, context: Context) -> Message | None:
        try:
            access.admit(method.name, bearer_key(context))
            return await implementation(request if streams_in else _parse(kind, request), context)
        except Refusal as refused:
            set_status(context, refused.status)
            return None

    make = _HANDLERS[streams_in, method.server_streaming]
    return make(handle, response_serializer=_serialize)


def _serialize(message: Message | None) -> bytes:
    return b"" if message is None else message.SerializeToString()
