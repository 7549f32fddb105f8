"""The part of a Hello that stays the same for a worker's whole life."""

import os
import secrets
import socket

from baton.net.protocol import PROTOCOL_VERSION, tokenizer_digest
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb


def identity(
    name: str | None, role: "common_pb2.Role.ValueType", tokenizer: pb.Tokenizer | None
) -> pb.Hello:
    """To be merged into each Hello. With no name, it is named for its role, host and process."""
    role_name = common_pb2.Role.Name(role).removeprefix("ROLE_").lower()
    return pb.Hello(
        protocol_version=PROTOCOL_VERSION,
        name=name or f"{role_name}-{socket.gethostname()}-{os.getpid()}",
        role=role,
        instance=secrets.token_hex(8),
        model=pb.ModelInfo(
            tokenizer_digest="" if tokenizer is None else tokenizer_digest(tokenizer)
        ),
    )
