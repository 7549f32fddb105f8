"""What both ends of the protocol agree on, beside the protos."""

PROTOCOL_VERSION = 1
MAX_DURATION_MS = 10_000_000_000  # of a timeout or a target
SEED_BITS = 53  # of a random seed, so that it survives a trip through JSON
