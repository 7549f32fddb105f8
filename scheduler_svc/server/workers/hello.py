"""Checks what a worker says about itself."""

import re
from dataclasses import fields

from grpc import StatusCode

from baton.costs import StepCosts
from baton.net.protocol import (
    INT32_MAX,
    PROTOCOL_VERSION,
    check_sampling_defaults,
    tokenizer_digest,
)
from baton.text import Codec
from baton.v1 import common_pb2, worker_pb2
from scheduler_svc.core.messages import Feature, Role, WorkerSpec
from scheduler_svc.server import checks, limits
from scheduler_svc.server.errors import invalid, refusal

ROLES = {
    common_pb2.ROLE_PREFILL: Role.PREFILL,
    common_pb2.ROLE_DECODE: Role.DECODE,
    common_pb2.ROLE_MIXED: Role.MIXED,
}


def worker_spec(hello: worker_pb2.Hello) -> WorkerSpec:
    """Raises Refusal."""
    _check_identity(hello)
    _check_model(hello.model)
    _check_budgets(hello)
    _check_abilities(hello)
    model, budgets, abilities = hello.model, hello.budgets, hello.abilities
    features = {
        Feature.TOKENS: not abilities.no_tokens,
        Feature.PASSTHROUGH: abilities.passthrough,
        Feature.LOGPROBS: abilities.logprobs,
        Feature.PENALTIES: abilities.penalties,
        Feature.GRAMMAR: abilities.grammar,
        Feature.LOGIT_FILTERS: abilities.logit_filters,
        Feature.EMBEDDINGS: abilities.embeddings,
        Feature.RENDERS: abilities.renders,
    }
    return WorkerSpec(
        name=hello.name,
        role=ROLES[hello.role],
        weights=model.weights,
        context_tokens=model.context_tokens,
        block_tokens=model.block_tokens,
        kv_bytes_per_token=model.kv_bytes_per_token,
        kv_blocks=budgets.kv_blocks,
        max_sequences=budgets.max_sequences,
        batch_tokens=budgets.batch_tokens,
        costs=_costs(hello.step_costs),
        batches_in_flight=budgets.batches_in_flight or 2,
        host_blocks=budgets.host_blocks,
        host_cache_blocks=budgets.host_cache_blocks,
        max_host_cached_blocks=budgets.max_host_cached_blocks,
        encoder_tokens=budgets.encoder_tokens,
        can_chunk=abilities.chunk,
        can_transfer=abilities.transfer,
        can_pause=abilities.pause,
        can_cache=abilities.prefix_cache,
        can_prefetch=abilities.prefetch,
        can_cache_answers=abilities.answer_cache,
        can_cache_on_host=abilities.host_cache,
        can_share=abilities.share_blocks,
        can_lend=not abilities.no_lending,
        can_evict=abilities.evict,
        self_paced=abilities.self_paced,
        adapters=frozenset(model.adapters),
        features=frozenset(feature for feature, offered in features.items() if offered),
    )


def load_codec(message: worker_pb2.Tokenizer, digest: str) -> Codec:
    """Slow, so not for the loop. Raises Refusal."""
    if (found := tokenizer_digest(message)) != digest:
        raise invalid(f"model.tokenizer_digest is {digest}, and the Tokenizer's is {found}")
    try:
        return Codec(message)
    except Exception as error:  # whatever it is, sending the same again would not help
        raise invalid(f"tokenizer_json cannot be loaded: {error}") from None


def _check_identity(hello: worker_pb2.Hello) -> None:
    if hello.protocol_version != PROTOCOL_VERSION:
        raise refusal(
            StatusCode.FAILED_PRECONDITION,
            f"protocol_version is {hello.protocol_version}, "
            f"and this scheduler speaks {PROTOCOL_VERSION}; upgrade the older side",
        )
    checks.name("name", hello.name, required=True)
    checks.name("instance", hello.instance)
    if hello.role not in ROLES:
        raise invalid(f"role must be ROLE_PREFILL, ROLE_DECODE or ROLE_MIXED, not {hello.role}")
    address = checks.name("kv_address", hello.kv_address)
    port = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", address)
    serves_kv = hello.abilities.transfer and not hello.abilities.self_paced
    if serves_kv and not (port and 0 < int(port[1]) < 65536):
        raise invalid(f"kv_address must be HOST:PORT for abilities.transfer, not {address!r}")


def _check_model(model: worker_pb2.ModelInfo) -> None:
    checks.name("model.name", model.name, required=True)
    checks.name("model.weights", model.weights, required=True)
    checks.number("model.context_tokens", model.context_tokens, 2, INT32_MAX)
    checks.number("model.vocab_size", model.vocab_size, 1, limits.MAX_VOCAB_SIZE)
    checks.number("model.block_tokens", model.block_tokens, 1, limits.MAX_BLOCK_TOKENS)
    eos = checks.token_array("model.eos_token_ids", model.eos_token_ids, limits.MAX_STOP_TOKENS)
    checks.in_vocabulary("model.eos_token_ids", eos, model.vocab_size)
    checks.count("model.adapters", len(model.adapters), limits.MAX_ADAPTERS, "names")
    for adapter in model.adapters:
        checks.name("model.adapters", adapter, required=True)
    if not re.fullmatch(r"([0-9a-f]{64})?", model.tokenizer_digest):
        raise invalid("model.tokenizer_digest must be empty, or a SHA-256 in lower-case hex")
    try:
        check_sampling_defaults(model.sampling_defaults)
    except ValueError as error:
        raise invalid(f"model.sampling_defaults.{error}") from None


def _check_budgets(hello: worker_pb2.Hello) -> None:
    budgets = hello.budgets
    for name in ("kv_blocks", "max_sequences", "batch_tokens"):
        checks.number(f"budgets.{name}", getattr(budgets, name), 1, INT32_MAX)
    most = limits.MAX_BATCHES_IN_FLIGHT
    checks.number("budgets.batches_in_flight", budgets.batches_in_flight, 0, most)
    checks.count("cached_blocks", len(hello.cached_blocks), budgets.kv_blocks, "blocks")
    on_host = (budgets.host_blocks + budgets.host_cache_blocks) * hello.abilities.host_cache
    checks.count("host_cached_blocks", len(hello.host_cached_blocks), on_host, "blocks")


def _check_abilities(hello: worker_pb2.Hello) -> None:
    able = hello.abilities
    if able.self_paced and (able.chunk or able.pause or able.prefix_cache):
        raise invalid("abilities.self_paced rules out chunk, pause and prefix_cache")
    if able.self_paced and hello.budgets.host_blocks:
        raise invalid("abilities.self_paced rules out budgets.host_blocks")
    if (able.passthrough or able.embeddings or able.no_tokens) and not able.self_paced:
        raise invalid("abilities.embeddings, passthrough and no_tokens need self_paced")
    if (able.renders or able.evict) and not able.passthrough:
        raise invalid("abilities.renders and evict need passthrough")
    if (able.prefetch or able.share_blocks) and not (able.transfer and able.prefix_cache):
        raise invalid("abilities.prefetch and share_blocks need transfer and prefix_cache")
    if (able.answer_cache or able.host_cache) and not able.prefix_cache:
        raise invalid("abilities.answer_cache and host_cache need prefix_cache")
    if hello.budgets.host_cache_blocks and not able.host_cache:
        raise invalid("budgets.host_cache_blocks needs abilities.host_cache")


def _costs(costs: worker_pb2.StepCosts) -> StepCosts:
    values = {field.name: getattr(costs, field.name) for field in fields(StepCosts)}
    for name, value in values.items():
        checks.number(f"step_costs.{name}", value, 0, limits.MAX_DURATION_MS)
    return StepCosts(**values)
