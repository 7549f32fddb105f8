"""The server's parser for a stream that is resumed, by way of its derender route.

That route keeps no state. Each call sends the prompt and the answer so far, and parses all of the
answer again. So a call takes many tokens, and only a resumed stream needs any.
"""

import time

from baton.adapter.http.sse import Json
from baton.adapter.rendering.routes import RenderedChat, Step

MIN_INTERVAL_S = 0.1
# After a call, tokens gather for this many times as long as it took. So a long answer, or a server
# that is busy, gets fewer calls.
_REST = 4
# A parser must be left as it was after the last token that the client has. So the latest tokens are
# replayed singly, as they were written, and only older ones in runs.
_SINGLE_TOKENS = 16
_RUN_TOKENS = 16


class ResumedParser:
    def __init__(self, chat: RenderedChat, answer: list[int]) -> None:
        self._chat, self._earlier = chat, answer
        self._state: Json | None = None
        self._gathered: list[int] = []
        self._due_s = 0.0

    async def parse(self, step: Step) -> Step | None:
        """The step with its delta, and with the tokens of those for which it returned None."""
        self._gathered += step.token_ids
        start_s = time.monotonic()
        if start_s < self._due_s and step.usage is None:
            return None
        if self._state is None:
            self._state = await self._rebuild()
        token_ids, self._gathered = self._gathered, []
        reply = await self._derender(step.choice | {"token_ids": token_ids}, step.usage)
        self._state, chunk = reply["stream_state"], reply["chunk"]
        end_s = time.monotonic()
        self._due_s = end_s + max(MIN_INTERVAL_S, _REST * (end_s - start_s))
        return Step(token_ids, chunk["choices"][0], chunk["usage"])

    async def _rebuild(self) -> Json:
        reply = await self._derender({"index": 0, "token_ids": self._earlier}, None)
        state = dict(reply["stream_state"])
        if state["output_token_ids"]:  # a server with no parser replays nothing
            runs = max(0, len(self._earlier) - _SINGLE_TOKENS) // _RUN_TOKENS
            singles = len(self._earlier) - runs * _RUN_TOKENS
            state["output_chunk_lens"] = [_RUN_TOKENS] * runs + [1] * singles
        return state

    async def _derender(self, choice: Json, usage: Json | None) -> Json:
        chunk = {"choices": [choice], "usage": usage}
        fields = {"stream": True, "generate_chunk": chunk, "stream_state": self._state}
        return await self._chat.derender(fields)
