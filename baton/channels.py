"""The gRPC options that every Baton channel and server uses."""

import grpc

# Room for a prompt of millions of tokens, or a large tokenizer.
MAX_MESSAGE_BYTES = 64 * 2**20

_PING_MS = 10_000

_SHARED = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A stream may be silent for minutes while its request waits. Pings keep it up, and find a
    # peer that froze or was cut off.
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", _PING_MS),
    ("grpc.http2.ping_timeout_ms", _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
)

CHANNEL_OPTIONS = (
    *_SHARED,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)

SERVER_OPTIONS = (
    *_SHARED,
    ("grpc.so_reuseport", 0),  # or two servers share a port silently
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
)


def open_channel(address: str) -> grpc.aio.Channel:
    """Call it inside the loop that will use the channel."""
    return grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
