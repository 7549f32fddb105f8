"""`baton engine`: makes an OpenAI-compatible server a self-paced worker."""

from baton.adapter.serving import serve
from baton.adapter.settings import EngineSettings
from baton.adapter.vocabulary import Vocabulary

__all__ = ["EngineSettings", "Vocabulary", "serve"]
