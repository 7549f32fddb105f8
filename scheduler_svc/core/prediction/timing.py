"""Predicts how long things take on one worker, from that worker's own measurements."""

from baton.costs import StepCosts, StepShape
from scheduler_svc.core import tuning
from scheduler_svc.core.messages import Step, WorkerSpec

_UNKNOWN_COSTS = StepCosts(memory_ms=tuning.UNKNOWN_STEP_MS)
# A server times no steps, so nothing corrects these. They are roughly those of 8 billion parameters
# on an H100, and what matters is how a prompt's token compares with a running sequence.
_SERVER_COSTS = StepCosts(
    memory_ms=tuning.UNKNOWN_STEP_MS,
    compute_token_ms=0.03,
    decode_ms=0.03,
    context_token_ms=5e-5,
    pair_ms=1e-6,
)


class Rate:
    def __init__(self, guess_ms_per_token: float) -> None:
        self._ms, self._tokens = guess_ms_per_token, 1.0
        self._guess = guess_ms_per_token

    def observe(self, tokens: int, duration_ms: float) -> None:
        if tokens:
            self._ms += tuning.SMOOTHING * (duration_ms - self._ms)
            self._tokens += tuning.SMOOTHING * (tokens - self._tokens)

    def observe_copy(self, tokens: int, duration_ms: float) -> None:
        """For cached blocks, which are not copied at all while the rate is thought too slow."""
        if duration_ms < tuning.CONNECTING_MS:
            duration_ms = min(duration_ms, tuning.OUTLIER * self.ms(tokens))
        self.observe(tokens, duration_ms)

    def doubt(self) -> None:
        """For a copy that was not made. Otherwise one slow measurement would stand for good."""
        self._ms += tuning.SMOOTHING * min(0.0, self._guess * self._tokens - self._ms)

    def ms(self, tokens: int) -> float:
        return tokens * self._ms / self._tokens


class Timing:
    """The worker's stated costs, scaled by how its steps with and without chunks really ran."""

    def __init__(self, spec: WorkerSpec) -> None:
        stated = spec.costs.step_ms(StepShape(chunk_tokens=1)) > 0
        guess = _SERVER_COSTS if spec.self_paced else _UNKNOWN_COSTS
        self._costs = spec.costs if stated else guess
        self.batch_tokens = spec.batch_tokens
        self._token_ms = self._costs.step_ms(StepShape(0, 0, spec.batch_tokens)) / spec.batch_tokens
        self._scale = [1.0, 1.0]  # indexed by whether the step has chunks
        self.link = Rate(spec.kv_bytes_per_token / tuning.LINK_BYTES_PER_MS)
        self.remote_host = Rate(spec.kv_bytes_per_token / tuning.LINK_BYTES_PER_MS)
        self.host = Rate(spec.kv_bytes_per_token / tuning.HOST_BYTES_PER_MS)
        self.answer = Rate(tuning.ANSWER_MS_PER_TOKEN)  # of a server's, from start to end

    def copy_rate(self, remote: bool, on_host: bool) -> Rate:
        """For cached blocks that come to this worker. `on_host` is about either end."""
        return self.host if not remote else self.remote_host if on_host else self.link

    def observe(self, step: Step) -> None:
        predicted_ms = self.step_ms(step.shape)
        if predicted_ms > 0:
            error = min(max(step.duration_ms / predicted_ms, 1 / tuning.OUTLIER), tuning.OUTLIER)
            chunked = step.shape.chunk_tokens > 0
            scale = self._scale[chunked] * (1 + tuning.SMOOTHING * (error - 1))
            self._scale[chunked] = min(max(scale, 1e-6), 1e6)

    def step_ms(self, shape: StepShape) -> float:
        return self._costs.step_ms(shape) * self._scale[shape.chunk_tokens > 0]

    @property
    def full_batch_ms(self) -> float:
        """A step of the whole token budget, with a little context."""
        return self.step_ms(StepShape().with_chunk(self.batch_tokens, 2 * self.batch_tokens))

    def largest_chunk(self, shape: StepShape, start: int, limit_ms: float) -> int:
        """Never more than is left of the token budget."""
        fits = self._costs.largest_chunk(shape, start, limit_ms / self._scale[True])
        return int(min(fits, self.batch_tokens - shape.chunk_tokens))

    def prefill_ms(self, start: int, end: int) -> float:
        """A token range's share of the full batches that would compute it."""
        token_ms = self._token_ms + self._costs.pair_ms * (start + end) / 2
        return token_ms * (end - start) * self._scale[True]
