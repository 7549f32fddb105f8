"""The options and credentials of a call to a scheduler, and what its errors mean."""

from collections.abc import Iterable
from typing import cast

import grpc

from baton.client.results import BatonError
from baton.config.settings import SettingError
from baton.net.channels import CHANNEL_OPTIONS, short_cause, tls_advice
from baton.net.keys import bearer, check_key
from baton.net.tls import Certificates, Tls

DEFAULT_ADDRESS = "127.0.0.1:50051"

OPTIONS = (
    *CHANNEL_OPTIONS,
    # Or a new client inherits the backoff of any other that has failed to reach the address.
    ("grpc.use_local_subchannel_pool", 1),
)


def key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    try:
        return bearer(api_key and check_key(api_key, "api_key"))
    except SettingError as error:
        raise BatonError(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None


def load_certificates(tls: Tls | None) -> Certificates | None:
    try:
        return Certificates(tls) if tls else None
    except SettingError as error:
        raise BatonError(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None


def call_error(error: grpc.RpcError, address: str, certificates: Certificates | None) -> BatonError:
    code, details = error.code(), error.details() or ""
    # A server that stops cancels its calls. Calls that this side cancels never get here.
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        if advice := tls_advice(details, certificates):
            message = f"cannot connect to the scheduler at {address}: {advice}"
            return BatonError(grpc.StatusCode.UNAVAILABLE, message)
        return unreachable(address, short_cause(details))
    trailers = cast(Iterable[tuple[str, str]], error.trailing_metadata() or ())
    hints = [value for key, value in trailers if key == "retry-after-ms"]
    return BatonError(code, details, float(hints[0]) / 1000 if hints else None)


def stream_error(
    error: grpc.RpcError, address: str, certificates: Certificates | None
) -> BatonError:
    # grpc.aio reports a write to a broken connection as INTERNAL, and so it does a stream that a
    # proxy has reset. A request's own INTERNAL comes in a message, and never here.
    if error.code() is grpc.StatusCode.INTERNAL:
        return unreachable(address, error.details() or "the stream broke")
    return call_error(error, address, certificates)


def unreachable(address: str, cause: str) -> BatonError:
    message = f"no scheduler answers at {address} ({cause}); check the address and that it runs"
    return BatonError(grpc.StatusCode.UNAVAILABLE, message)
