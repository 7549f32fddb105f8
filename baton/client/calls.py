"""What the async and the sync client share about gRPC."""

import time
from collections.abc import Iterable
from typing import cast

import grpc
from grpc_health.v1 import health_pb2

from baton.channels import CHANNEL_OPTIONS, short_cause, tls_advice
from baton.client.results import BatonError
from baton.keys import bearer, check_key
from baton.settings import SettingError
from baton.tls import Certificates, Tls
from baton.v1 import scheduler_pb2

DEFAULT_ADDRESS = "127.0.0.1:50051"
READY_POLL_S = 0.05
READY_CHECK = health_pb2.HealthCheckRequest(service="baton.v1.SchedulerService")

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


def ready_call_s(deadline_s: float) -> float:
    """The timeout of one look at the cluster. Even the last gets time to be answered."""
    return min(max(deadline_s - time.monotonic(), 1.0), 10.0)


def why_not_ready(cluster: scheduler_pb2.GetClusterResponse, model: str) -> str | None:
    models = [m for m in cluster.models if not model or model == m.name or model in m.aliases]
    return None if any(m.ready for m in models) else _not_joined(model)


def health_check(model: str) -> health_pb2.HealthCheckRequest:
    """How a key that may not read the cluster asks about a model."""
    return health_pb2.HealthCheckRequest(service=f"{READY_CHECK.service}/{model}")


def is_serving(health: health_pb2.HealthCheckResponse) -> bool:
    return health.status == health.SERVING


def why_not_serving(health: health_pb2.HealthCheckResponse, model: str) -> str | None:
    return None if is_serving(health) else _not_joined(model)


def _not_joined(model: str) -> str:
    return f"the workers of {repr(model) if model else 'any model'} have not joined"


def still_starting(error: BatonError) -> str:
    """Why a scheduler is not ready, if waiting can mend the error. Otherwise it is raised."""
    if error.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        raise error
    return error.message


def not_ready(reason: str, timeout_s: float) -> BatonError:
    message = f"not ready after {timeout_s:g} s: {reason}"
    return BatonError(grpc.StatusCode.DEADLINE_EXCEEDED, message)
