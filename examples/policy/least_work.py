"""A policy of your own. Install this folder beside Baton, and pass `--policy least-work`."""

from scheduler_svc.core.policies import Key, Outlook, Policy, Request


class LeastWork(Policy):
    """Starts first the request with the fewest tokens to compute, prompt and answer together."""

    def key(self, request: Request, outlook: Outlook) -> Key:
        prompt_tokens = request.prompt_tokens - outlook.cached_tokens(request)
        return (prompt_tokens + (request.max_tokens or 4096),)
