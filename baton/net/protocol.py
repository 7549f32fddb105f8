"""What both ends of the protocol agree on, beside the protos."""

import hashlib

from grpc import StatusCode

from baton.v1 import common_pb2, worker_pb2

PROTOCOL_VERSION = 1
INT32_MAX = 2**31 - 1
MAX_NAME_CHARS = 256
MAX_ERROR_CHARS = 512
MAX_DURATION_MS = 10_000_000_000  # of a timeout or a target
MAX_TEMPERATURE = 1_000_000
MAX_REPETITION_PENALTY = 10
FINISH_WINDOW_TOKENS = 1_024  # how far below what was sent a front end may end an answer
SEED_BITS = 53  # of a random seed, so that it survives a trip through JSON
EMBEDDINGS_PATH = "/v1/embeddings"  # of a passthrough
EVENT_STREAM = "text/event-stream"  # the content type of a reply that is streamed
STATUS_CODES = {code.value[0]: code for code in StatusCode}  # by the number in `Ended.code`


def is_name(text: str) -> bool:
    return len(text) <= MAX_NAME_CHARS and text.isprintable()


def usable_id(given: str) -> str:
    """A session's id that a scheduler would refuse is replaced by its digest."""
    if is_name(given):
        return given
    return "sha256-" + hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()[:32]


def printable(text: str) -> str:
    """Someone else's words as one short line, safe in a status, a log or a span."""
    if len(text) > MAX_ERROR_CHARS:
        text = text[: MAX_ERROR_CHARS - 3] + "..."
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def tokenizer_digest(message: worker_pb2.Tokenizer) -> str:
    """What ModelInfo.tokenizer_digest must be for this message."""
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()


def check_sampling_defaults(defaults: common_pb2.SamplingDefaults) -> None:
    """Raises ValueError for a value that a request could not have."""
    if not 0 <= defaults.temperature <= MAX_TEMPERATURE:
        raise ValueError(
            f"temperature must be from 0 to {MAX_TEMPERATURE:,}, not {defaults.temperature}"
        )
    if defaults.top_k < 0:
        raise ValueError(f"top_k must be at least 0, not {defaults.top_k}")
    if defaults.HasField("top_p") and not 0 < defaults.top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {defaults.top_p}")
    penalty, most = defaults.repetition_penalty, MAX_REPETITION_PENALTY
    if defaults.HasField("repetition_penalty") and not 0 < penalty <= most:
        raise ValueError(f"repetition_penalty must be above 0 and at most {most}, not {penalty}")
