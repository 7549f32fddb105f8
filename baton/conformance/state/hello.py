"""What a worker must say of itself. Each function raises Violation."""

import math
import re
from collections.abc import Iterator

from baton.conformance.results import Violation
from baton.net.protocol import PROTOCOL_VERSION, tokenizer_digest
from baton.text import Codec, TokenizerError
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb

MIN_ROOM_TOKENS = 64  # with less, there is no room for the checks' requests

_MAX_NAME_CHARS = 256
_INT32_MAX = 2**31 - 1
_ROLES = (common_pb2.ROLE_PREFILL, common_pb2.ROLE_DECODE, common_pb2.ROLE_MIXED)
_NEEDS = {
    "prefetch": ("transfer", "prefix_cache"),
    "answer_cache": ("prefix_cache",),
    "host_cache": ("prefix_cache",),
    "share_blocks": ("transfer", "prefix_cache"),
    "passthrough": ("self_paced",),
    "no_tokens": ("self_paced",),
    "embeddings": ("self_paced",),
    "renders": ("passthrough",),
    "evict": ("passthrough",),
}


def check_hello(hello: pb.Hello) -> None:
    """Names all that is wrong at once, to spare the author a run for each."""
    if faults := [*_identity_faults(hello), *_number_faults(hello), *_ability_faults(hello)]:
        raise Violation(f"In its Hello, {'; '.join(faults)}.")


def host_cache_capacity(hello: pb.Hello) -> int:
    """In blocks, while nothing is swapped out."""
    budgets = hello.budgets
    blocks = (budgets.host_cache_blocks + budgets.host_blocks) * hello.abilities.host_cache
    return min(blocks, budgets.max_host_cached_blocks or blocks)


def load_tokenizer(message: pb.Tokenizer, digest: str) -> Codec:
    if (found := tokenizer_digest(message)) != digest:
        raise Violation(
            f"Its Hello has the tokenizer_digest {digest}, and its Tokenizer's is {found}. Take "
            "the SHA-256 of the message serialized with its fields and map keys in order."
        )
    try:
        return Codec(message)
    except TokenizerError as error:
        raise Violation(f"Its tokenizer_json cannot be loaded: {error}") from None


def _identity_faults(hello: pb.Hello) -> Iterator[str]:
    if hello.protocol_version != PROTOCOL_VERSION:
        yield f"protocol_version must be {PROTOCOL_VERSION}, not {hello.protocol_version}"
    if hello.role not in _ROLES:
        yield "role must be ROLE_PREFILL, ROLE_DECODE or ROLE_MIXED"
    names = {
        "name": hello.name,
        "instance": hello.instance,
        "model.name": hello.model.name,
        "model.weights": hello.model.weights,
    }
    for field, name in names.items():
        if not (0 < len(name) <= _MAX_NAME_CHARS and name.isprintable()):
            yield f"{field} must have 1 to {_MAX_NAME_CHARS} printable characters"
    if not re.fullmatch(r"([0-9a-f]{64})?", hello.model.tokenizer_digest):
        yield "model.tokenizer_digest must be empty, or a SHA-256 in lower-case hex"


def _number_faults(hello: pb.Hello) -> Iterator[str]:
    model, budgets = hello.model, hello.budgets
    ranges = {
        "model.context_tokens": (model.context_tokens, MIN_ROOM_TOKENS, _INT32_MAX),
        "model.vocab_size": (model.vocab_size, 1, _INT32_MAX),
        "model.block_tokens": (model.block_tokens, 1, 65_536),
        "budgets.kv_blocks": (
            budgets.kv_blocks,
            math.ceil(MIN_ROOM_TOKENS / (model.block_tokens or MIN_ROOM_TOKENS)),
            _INT32_MAX,
        ),
        "budgets.max_sequences": (budgets.max_sequences, 1, _INT32_MAX),
        "budgets.batch_tokens": (budgets.batch_tokens, 1, _INT32_MAX),
        "budgets.batches_in_flight": (budgets.batches_in_flight, 0, 64),
    }
    for field, (value, least, most) in ranges.items():
        if not least <= value <= most:
            yield f"{field} must be from {least:,} to {most:,}, not {value}"
    if any(not 0 <= token < model.vocab_size for token in model.eos_token_ids):
        yield "model.eos_token_ids must be below vocab_size"
    if len(hello.cached_blocks) > budgets.kv_blocks:
        yield "cached_blocks must not outnumber budgets.kv_blocks"
    if len(hello.host_cached_blocks) > (capacity := host_cache_capacity(hello)):
        yield f"host_cached_blocks must not outnumber the {capacity:,} that its budgets allow"
    for cost, value_ms in hello.step_costs.ListFields():
        if not (math.isfinite(value_ms) and value_ms >= 0):
            yield f"step_costs.{cost.name} must be 0 or more, not {value_ms}"


def _ability_faults(hello: pb.Hello) -> Iterator[str]:
    declared = {field.name for field, _ in hello.abilities.ListFields()}
    for ability, needs in _NEEDS.items():
        if ability in declared and not declared.issuperset(needs):
            yield f"abilities.{ability} needs {' and '.join(needs)}"
    if hello.budgets.host_cache_blocks and not hello.abilities.host_cache:
        yield "budgets.host_cache_blocks needs abilities.host_cache"
    if hello.abilities.self_paced:
        for ability in sorted(declared & {"chunk", "pause", "prefix_cache"}):
            yield f"abilities.{ability} must be unset with self_paced"
        if hello.budgets.host_blocks:
            yield "budgets.host_blocks must be 0 with self_paced"
    elif hello.abilities.transfer:
        port = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", hello.kv_address)
        if not (port and 0 < int(port[1]) < 65536):
            yield f"kv_address must be HOST:PORT with transfer, not {hello.kv_address[:80]!r}"
        if not hello.model.kv_bytes_per_token:
            yield "model.kv_bytes_per_token must be set with transfer"
