"""The tokenizers that schedulers have supplied, and the prompts that wait for them."""

import asyncio
import logging
from array import array
from collections import OrderedDict
from functools import partial

from baton.client import AsyncClient, AsyncStream, BatonError, RequestOptions
from baton.gateway.text.streams import DetokenizedStream, ParsedStream
from baton.text import Codec
from baton.text.cache import SegmentCache
from baton.text.detokenizer import Detokenizer
from baton.text.lanes import BYTES_PER_TOKEN, Lanes, Share
from baton.text.prompts import TextPrompt, Tokenized, compiles_grammar, tokenize
from baton.threads import off_loop
from baton.v1 import worker_pb2
from baton.v1.common_pb2 import Grammar
from baton.v1.scheduler_pb2 import ModelOffer

log = logging.getLogger(__name__)

MAX_TOKENIZERS = 32


class ModelText:
    """One tokenizer with its template. It has its own lanes, so a flood on it spares others."""

    def __init__(self, codec: Codec, cache: SegmentCache) -> None:
        self._codec = codec
        self._cache = cache
        self._lanes = Lanes()

    async def tokenize(
        self,
        prompt: TextPrompt,
        offer: ModelOffer,
        share: Share,
        grammar: Grammar | None,
        chars: int,
        caches: bool = True,
    ) -> Tokenized:
        """Raises InvalidField."""
        limits = (offer.context_tokens, offer.vocab_size)
        cache = self._cache.of(share.tenant) if caches else None
        work = partial(tokenize, self._codec, prompt, *limits, cache, grammar)
        size = chars + (grammar.ByteSize() if grammar else 0)
        compiles = compiles_grammar(prompt, grammar)
        return await self._lanes.run(work, share, size // BYTES_PER_TOKEN + 1, compiles)

    async def decode(self, token_ids: "array[int]", share: Share) -> str:
        """The text of a prompt, whose ids are in the vocabulary."""

        def work() -> str:
            decoder = self._codec.decoder()
            return "".join(map(decoder.push, token_ids)) + decoder.flush()

        return await self._lanes.run(work, share, len(token_ids))

    def read(
        self, stream: AsyncStream, prompt: Tokenized, offer: ModelOffer, options: RequestOptions
    ) -> DetokenizedStream:
        eos = () if options.get("ignore_eos") else offer.eos_token_ids
        stop_ids = frozenset((*eos, *(options.get("stop_token_ids") or ())))
        decoder = self._codec.decoder(prompt.token_ids, prompt.output)
        detokenizer = Detokenizer(decoder, stop_ids, options.get("stop") or ())
        if prompt.output is None:
            return DetokenizedStream(stream, len(prompt.token_ids), detokenizer)
        parser = prompt.output.parser(stream.request_id)
        return ParsedStream(stream, len(prompt.token_ids), detokenizer, parser)


class Tokenizers:
    """Kept by digest, so one is fetched and loaded once, whichever models or schedulers have it."""

    def __init__(self) -> None:
        self._cache = SegmentCache()
        self._loads: OrderedDict[str, asyncio.Task[ModelText | None]] = OrderedDict()

    async def find(self, offer: ModelOffer, client: AsyncClient, key: str) -> ModelText | None:
        """None: there is none to be had, so the text work is the scheduler's."""
        if not (digest := offer.text_digest):
            return None
        if (load := self._loads.get(digest)) is None:
            load = self._loads[digest] = asyncio.create_task(self._load(offer, client, key))
            if len(self._loads) > MAX_TOKENIZERS:
                self._loads.popitem(last=False)
        self._loads.move_to_end(digest)
        return await asyncio.shield(load)  # others may wait for it when this caller has left

    def close(self) -> None:
        for load in self._loads.values():
            load.cancel()

    async def _load(self, offer: ModelOffer, client: AsyncClient, key: str) -> ModelText | None:
        try:
            response = await client.get_tokenizer(offer.name, api_key=key)
        except BatonError:
            response = None
        if response is None or response.text_digest != offer.text_digest:
            self._loads.pop(offer.text_digest, None)  # the next request tries again
            return None
        try:
            codec = await off_loop(
                lambda: Codec(worker_pb2.Tokenizer.FromString(response.tokenizer))
            )
        except Exception as error:  # the scheduler may have a newer `tokenizers` package
            log.warning(
                "cannot load the tokenizer of %s, so it is sent text: %s", offer.name, error
            )
            return None
        return ModelText(codec, self._cache)
