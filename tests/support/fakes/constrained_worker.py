"""A FlawedWorker whose tokens are all the bytes, and that takes grammars, biases and min-p."""

import math

from baton.v1 import worker_pb2 as pb
from baton.worker import InvalidRequest
from tests.support.fakes.flawed_worker import FlawedWorker
from worker_runtime.grammar.matchers import Matcher
from worker_runtime.grammar.vocabulary import byte_vocabulary

END = 256
BYTES = byte_vocabulary(END + 1, [END])


class ConstrainedWorker(FlawedWorker):
    vocab_size = END + 1

    def hello(self):
        hello = super().hello()
        hello.model.eos_token_ids.append(END)
        hello.abilities.grammar = hello.abilities.logit_filters = True
        hello.abilities.renders = self.has("renders with no passthrough")
        return hello

    def place(self, place):
        sequence, sampling = super().place(place), place.sampling
        sequence.consumed = place.prompt_tokens
        if self.has("starts the grammar again"):
            sequence.consumed = len(place.token_ids)
        try:
            has_grammar = sampling.HasField("grammar") and not self.has("ignores grammars")
            sequence.matcher = Matcher(BYTES, sampling.grammar) if has_grammar else None
        except InvalidRequest as error:
            del self.sequences[place.attempt]
            invalid = not self.has("takes the blame")
            failed = pb.Update(kind=pb.UPDATE_KIND_FAILED, error=str(error), invalid=invalid)
            failed.attempt = place.attempt
            self.report(updates=[failed])

    def choose(self, sequence, logits):
        sampling = sequence.place.sampling
        for token, bias in sampling.logit_bias.items():
            logits[token] += 0 if self.has("no biases") else bias
        if matcher := sequence.matcher:
            for token in sequence.tokens[sequence.consumed :]:
                matcher.consume(token)
            sequence.consumed = len(sequence.tokens)
            bits = int.from_bytes(matcher.next_mask(), "little")
            logits = [x if bits >> token & 1 else -math.inf for token, x in enumerate(logits)]
        if sampling.min_p and not self.has("no min_p"):
            least = max(logits) + math.log(sampling.min_p)
            logits = [x if x >= least else -math.inf for x in logits]
        return super().choose(sequence, logits)
