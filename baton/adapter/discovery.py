"""Works out what to tell the scheduler, from the flags and from what the server reports."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton.adapter.dialects import Dialect, ServerInfo, TokenDialect, detect, kv_transfer
from baton.adapter.dialects.event_sources import EventSource, from_flags
from baton.adapter.dialects.vllm import Vllm
from baton.adapter.http.client import ServerClient
from baton.adapter.http.errors import (
    RequestRejected,
    ServerBusy,
    ServerError,
    ServerTimeout,
    parsing_reply,
)
from baton.adapter.plugin import Plugin
from baton.adapter.rendering.routes import can_render
from baton.adapter.settings import EngineSettings
from baton.adapter.vocabulary import Vocabulary, VocabularyLoader, find_vocabulary
from baton.errors import StartupError
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.worker.identity import identity

log = logging.getLogger(__name__)

# Only the unit of the budget. The server's own block size may differ.
_BLOCK_TOKENS = 16


class Registration(NamedTuple):
    """What the adapter joins the scheduler with."""

    dialect: Dialect
    hello: pb.Hello
    tokenizer: pb.Tokenizer | None
    plugin: Plugin | None = None
    event_sources: Sequence[EventSource] = ()


async def discover(
    server: ServerClient,
    settings: EngineSettings,
    load: VocabularyLoader,
    worker_key: Callable[[], str | None] = lambda: None,
) -> Registration:
    """Raises ServerError if it may help to wait, and otherwise StartupError."""
    with parsing_reply():
        dialect = await detect(server, settings)
        await dialect.check_health()
        info = await dialect.server_info()
        try:
            await dialect.find_tasks(settings.silence_timeout_s)  # it may compile on first use
        except RequestRejected as error:
            message = f"it refuses to write or embed one token with {dialect.model!r} ({error})"
            raise RequestRejected(message) from None
        if not dialect.writes:  # an encoder keeps no KV, whatever size of cache it reports
            info = info._replace(kv_tokens=None)
        context_tokens, budgets = _budgets(info, settings)
        if settings.role != "mixed":
            await kv_transfer.require_connector(dialect, settings.role)
        source = settings.tokenizer if dialect.writes else "none"
        vocabulary = await find_vocabulary(dialect, info, source, load)
        model = _model(dialect, info, vocabulary, settings)
        abilities = _abilities(dialect, vocabulary is not None, settings.role)
        plugin = None
        if isinstance(dialect, Vllm) and dialect.writes:
            abilities.renders = await can_render(dialect)
            plugin = await _pair(Plugin(dialect, worker_key), budgets, settings)
            abilities.evict = plugin is not None
    model.context_tokens = context_tokens
    _log_findings(dialect, model, budgets, abilities)
    tokenizer = vocabulary.tokenizer if vocabulary else None
    hello = identity(settings.name, getattr(common_pb2, f"ROLE_{settings.role.upper()}"), tokenizer)
    hello.MergeFrom(pb.Hello(model=model, budgets=budgets, abilities=abilities))
    # Events name blocks by their tokens, which the scheduler does not know of a passthrough.
    sources = await _event_sources(dialect, settings) if vocabulary else []
    return Registration(dialect, hello, tokenizer, plugin, sources)


async def _event_sources(dialect: Dialect, settings: EngineSettings) -> list[EventSource]:
    if settings.kv_events:
        return from_flags(settings)
    try:
        with parsing_reply():
            if sources := await dialect.event_sources():
                return sources
    except (ServerBusy, ServerTimeout):
        raise
    except ServerError as error:  # an older release, or a proxy that hides the route
        log.debug("the server does not tell of KV events (%s)", error)
    log.info("it names no KV events to follow, so the scheduler guesses what it has cached")
    return []


async def _pair(plugin: Plugin, budgets: pb.Budgets, settings: EngineSettings) -> Plugin | None:
    """The plug-in knows vLLM's limit of sequences, which nothing else tells."""
    if (limit := await plugin.pair()) is None:
        return None
    budgets.max_sequences = min(limit, settings.max_sequences or limit)
    return plugin


def _abilities(dialect: Dialect, takes_tokens: bool, role: str) -> pb.Abilities:
    abilities = pb.Abilities(
        self_paced=True,
        passthrough=dialect.writes,
        embeddings=dialect.embeds and role == "mixed",
        no_tokens=not takes_tokens,
        transfer=role != "mixed",
        shared_cache=not dialect.has_cache_salt,
    )
    if takes_tokens and isinstance(dialect, TokenDialect):
        abilities.penalties = abilities.logit_filters = True
        abilities.logprobs = dialect.has_logprobs
    return abilities


def _log_findings(
    dialect: Dialect, model: pb.ModelInfo, budgets: pb.Budgets, abilities: pb.Abilities
) -> None:
    tasks = {"text": dialect.writes, "embeddings": dialect.embeds}
    log.info(
        "%s at %s serves %r for %s: a context of %d tokens, %d sequences, and KV for %d tokens",
        *(dialect.name, dialect.server.url, model.name),
        " and ".join(task for task, served in tasks.items() if served),
        *(model.context_tokens, budgets.max_sequences, budgets.kv_blocks * _BLOCK_TOKENS),
    )
    if abilities.renders:
        log.info("it renders and parses tokens, so chats with its own template can be resumed")
    if abilities.evict:
        log.info("it has Baton's plug-in, so passthroughs can be paused inside it")
    if dialect.writes and not dialect.has_cache_salt:
        log.info(
            "this server takes no cache salt, so its prefix cache is shared by all tenants, "
            "and those with keys are not told cached_tokens"
        )


def _budgets(info: ServerInfo, settings: EngineSettings) -> tuple[int, pb.Budgets]:
    context_tokens = settings.context_tokens or info.context_tokens
    sequences = settings.max_sequences or info.max_sequences
    if not (context_tokens and sequences):
        flags = {"--context-tokens": context_tokens, "--max-sequences": sequences}
        unknown = " and ".join(flag for flag, value in flags.items() if not value)
        raise StartupError(f"the server does not tell all of its limits; set {unknown}")
    if kv_tokens := settings.kv_tokens or info.kv_tokens:
        kv_blocks = math.ceil(kv_tokens / _BLOCK_TOKENS)
    else:
        kv_blocks = min(
            sequences * math.ceil(context_tokens / _BLOCK_TOKENS), 2**31 // _BLOCK_TOKENS
        )
    return context_tokens, pb.Budgets(
        kv_blocks=kv_blocks, max_sequences=sequences, batch_tokens=settings.batch_tokens
    )


def _model(
    dialect: Dialect, info: ServerInfo, vocabulary: Vocabulary | None, settings: EngineSettings
) -> pb.ModelInfo:
    name = settings.served_model_name or dialect.model
    # Not from the path of its files, which replicas need not share.
    digest = hashlib.sha256(f"{name}\n{info.variant}".encode()).hexdigest()
    model = pb.ModelInfo(
        name=name,
        weights=settings.weights or f"{dialect.name}-{digest[:16]}",
        block_tokens=_BLOCK_TOKENS,
        vocab_size=1,
        adapters=settings.adapter or dialect.adapters,
        sampling_defaults=vocabulary.sampling_defaults if vocabulary else None,
    )
    if vocabulary:
        model.vocab_size = settings.vocab_size or vocabulary.size
        model.eos_token_ids.extend(settings.eos_token_id or vocabulary.eos_token_ids)
    return model
