"""Whether a request could ever finish, and how long it may grow."""

from scheduler_svc.core.messages import Feature
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.view import ClusterView

_FIELDS = {
    Feature.TOKENS: "prompt, prompt_token_ids or messages",
    Feature.PASSTHROUGH: "a passthrough",
    Feature.LOGPROBS: "sampling.logprobs",
    Feature.PENALTIES: "presence_penalty, frequency_penalty or repetition_penalty",
    Feature.GRAMMAR: "a grammar, strict tools or a tool_choice that forces a call",
    Feature.LOGIT_FILTERS: "min_p or logit_bias",
    Feature.EMBEDDINGS: "a passthrough to /v1/embeddings",
    Feature.RENDERS: "passthrough.resumable",
}


def longest(view: ClusterView, request: Request) -> int:
    return min(most for most, _ in _sequence_limits(view, request))


def too_large(view: ClusterView, request: Request) -> str:
    """Why it could never finish, or nothing."""
    prompt, fleet = request.prompt_tokens, view.fleet
    most = fleet.max_lengths(request.needs)
    if not all(most):
        lacking = [need for need in request.needs if not all(fleet.max_lengths(frozenset({need})))]
        fields = " together with ".join(_FIELDS[need] for need in sorted(lacking or request.needs))
        return f"no worker of this model takes {fields}"
    if request.opaque:
        return ""
    answer = request.max_tokens or len(request.output) + 1
    for limit, name in _sequence_limits(view, request):
        if prompt + answer > limit:
            asked = f"max_tokens ({answer})" if request.max_tokens else "an answer"
            return (
                f"the prompt ({prompt} tokens) plus {asked} exceeds {name}, which is {limit} "
                "tokens: shorten the prompt or lower max_tokens"
            )
    if prompt > most.prompt:
        return (
            f"the prompt ({prompt} tokens) exceeds the KV cache of the largest prefill worker "
            f"(--kv-tokens), which is {most.prompt} tokens"
        )
    span = max(map(len, request.encoder_spans), default=0)
    if span > fleet.encoder_tokens:
        return (
            f"encoder_spans has a span of {span} tokens, and the largest encoder budget "
            f"(--encoder-tokens) is {fleet.encoder_tokens}"
        )
    return ""


def _sequence_limits(view: ClusterView, request: Request) -> list[tuple[int, str]]:
    fleet = view.fleet
    limits = [
        (fleet.context_tokens, "the model's context"),
        (
            fleet.max_lengths(request.needs).sequence,
            "the KV cache of the largest worker (--kv-tokens)",
        ),
    ]
    if quota := view.settings.tenant(request.tenant).kv_quota_tokens:
        limits.append((quota, "the tenant's kv_quota_tokens"))
    return limits
