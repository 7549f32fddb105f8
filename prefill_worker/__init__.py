"""The prefill worker: runs chunks, samples the first token and holds KV until it has been taken."""

from prefill_worker.service import serve
from prefill_worker.settings import PrefillSettings

__all__ = ["PrefillSettings", "serve"]
