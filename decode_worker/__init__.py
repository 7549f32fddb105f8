"""The decode worker: pulls KV, spends grants, and pauses, swaps and drops sequences."""

from decode_worker.service import serve
from decode_worker.settings import DecodeSettings

__all__ = ["DecodeSettings", "serve"]
