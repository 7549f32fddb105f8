"""What both ends of the protocol agree on, beside the protos."""

import hashlib

from baton.v1 import worker_pb2

PROTOCOL_VERSION = 1
MAX_DURATION_MS = 10_000_000_000  # of a timeout or a target
SEED_BITS = 53  # of a random seed, so that it survives a trip through JSON


def tokenizer_digest(message: worker_pb2.Tokenizer) -> str:
    """What ModelInfo.tokenizer_digest must be for this message."""
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()
