"""Takes a request's prompts to tokens, and makes them fit the context where its API allows."""

from array import array
from functools import partial

from baton.gateway.reading.request import CompletionRequest, Prompt
from baton.gateway.text.tokenizers import ModelText
from baton.text.lanes import Share
from baton.text.prompts import (
    MAX_PROMPT_TOKENS,
    InvalidField,
    Tokenized,
    check_in_vocabulary,
)
from baton.threads import off_loop
from baton.v1.scheduler_pb2 import Chat, ModelOffer

# A shorter prompt is the scheduler's to refuse, so that its metrics and `explain` know of it.
_WORTH_REFUSING_TOKENS = 2**18


class PromptTokenizer:
    """For one request. Its methods raise InvalidField."""

    def __init__(self, text: ModelText, offer: ModelOffer, share: Share, caches: bool) -> None:
        self.text, self.offer, self._share, self._caches = text, offer, share, caches

    async def tokenize(self, request: CompletionRequest) -> list[Tokenized]:
        """Several prompts are plain texts with one grammar, which is compiled once."""
        grammar = unchecked = request.options.get("grammar")
        prompts = []
        for prompt, chars in zip(request.prompts, request.chars, strict=True):
            if isinstance(prompt, array):
                prompts.append(Tokenized(prompt, grammar))
                continue
            done = await self.text.tokenize(
                prompt, self.offer, self._share, unchecked, chars, self._caches
            )
            prompts.append(done._replace(grammar=done.grammar or grammar))
            unchecked = None
        return prompts

    async def tokenize_whole(self, request: CompletionRequest) -> Tokenized:
        """A chat, even if it is longer than the model's context."""
        offer = ModelOffer(context_tokens=MAX_PROMPT_TOKENS, vocab_size=self.offer.vocab_size)
        unlimited = PromptTokenizer(self.text, offer, self._share, self._caches)
        (whole,) = await unlimited.tokenize(request)
        return whole

    async def truncate(self, request: CompletionRequest, answer_tokens: int) -> Tokenized:
        """Drops the fewest old turns that leave room for the answer, or else all but one."""
        chat, most = request.prompts[0], self.offer.context_tokens - answer_tokens
        best = await self.tokenize_whole(request)
        if len(best.token_ids) <= most or not isinstance(chat, Chat):
            return best
        starts = await off_loop(partial(_turn_starts, chat))
        low, high = 1, len(starts) - 1
        while low <= high:
            middle = (low + high) // 2
            shorter = await off_loop(partial(_from_message, chat, starts[middle]))
            tried = await self.tokenize_whole(request._replace(prompts=[shorter]))
            if len(tried.token_ids) <= most:
                best, high = tried, middle - 1
            else:
                best, low = min(best, tried, key=lambda each: len(each.token_ids)), middle + 1
        return best

    async def spell(self, prompt: Prompt) -> Prompt:
        """As text, if it is token ids."""
        if not isinstance(prompt, array):
            return prompt
        check_in_vocabulary("prompt_token_ids", prompt, self.offer.vocab_size)
        self.check_length(prompt, None)
        return await self.text.decode(prompt, self._share)

    def check_length(self, prompt: "array[int]", max_tokens: int | None) -> None:
        """Refuses a hopeless prompt as the scheduler would: sending megabytes holds up others."""
        context_tokens = self.offer.context_tokens
        if len(prompt) > max(context_tokens, _WORTH_REFUSING_TOKENS):
            check_in_vocabulary("prompt_token_ids", prompt, self.offer.vocab_size)
            asked = f"max_tokens ({max_tokens})" if max_tokens else "an answer"
            raise InvalidField(
                f"the prompt ({len(prompt)} tokens) plus {asked} exceeds the model's context, "
                f"which is {context_tokens} tokens: shorten the prompt or lower max_tokens"
            )


def _turn_starts(chat: Chat) -> list[int]:
    return [at for at, message in enumerate(chat.messages) if message.role == "user"]


def _from_message(chat: Chat, start: int) -> Chat:
    shorter = Chat()
    shorter.CopyFrom(chat)
    del shorter.messages[:]
    shorter.messages.extend(
        message
        for at, message in enumerate(chat.messages)
        if at >= start or message.role == "system"
    )
    return shorter
