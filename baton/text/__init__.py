"""Text to tokens and back, with neither torch nor transformers."""

from baton.text.chat import ChatError, ChatTemplate, Message
from baton.text.codec import Codec, TokenizerError, TooManyTokens
from baton.text.decoders import Decoder
from baton.text.stops import StopFilter

__all__ = [
    "ChatError",
    "ChatTemplate",
    "Codec",
    "Decoder",
    "Message",
    "StopFilter",
    "TokenizerError",
    "TooManyTokens",
]
