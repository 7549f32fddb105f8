"""Takes a request's prompts to tokens, and makes them fit the context where its API allows."""

from array import array

from baton.gateway.reading.request import Prompt
from baton.gateway.text.tokenizers import ModelText
from baton.text.lanes import Share
from baton.text.prompts import (
    MAX_PROMPT_TOKENS,
    InvalidField,
    Tokenized,
    check_in_vocabulary,
)
from baton.v1.common_pb2 import Grammar
from baton.v1.scheduler_pb2 import Chat, ModelOffer

# A shorter prompt is the scheduler's to refuse, so that its metrics and `explain` know of it.
_WORTH_REFUSING_TOKENS = 2**18


class PromptTokenizer:
    """For one request. Its methods raise InvalidField."""

    def __init__(self, text: ModelText, offer: ModelOffer, share: Share) -> None:
        self.text, self.offer, self._share = text, offer, share

    async def tokenize(self, prompt: Prompt, grammar: Grammar | None) -> Tokenized:
        if isinstance(prompt, array):
            return Tokenized(prompt, grammar, None)
        return await self.text.tokenize(prompt, self.offer, self._share, grammar)

    def unlimited(self) -> "PromptTokenizer":
        """One that does not stop at the model's context."""
        offer = ModelOffer(context_tokens=MAX_PROMPT_TOKENS, vocab_size=self.offer.vocab_size)
        return PromptTokenizer(self.text, offer, self._share)

    async def truncate(self, prompt: Prompt, grammar: Grammar | None, answer: int) -> Tokenized:
        """Drops the fewest old turns that leave room for `answer` tokens, or else all but one."""
        tokenize, most = self.unlimited().tokenize, self.offer.context_tokens - answer
        best = await tokenize(prompt, grammar)
        if len(best.token_ids) <= most or not isinstance(prompt, Chat):
            return best
        starts = [at for at, message in enumerate(prompt.messages) if message.role == "user"]
        low, high = 1, len(starts) - 1
        while low <= high:
            middle = (low + high) // 2
            tried = await tokenize(_from_message(prompt, starts[middle]), grammar)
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
