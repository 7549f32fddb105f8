"""The signature of a thinking block, which a client sends back with the block.

A caller may write any chat that it likes, so a signature proves nothing here and is not checked.
"""

import base64

SHOWN = base64.b64encode(b"baton:shown:").decode()  # clients drop a block that has no signature

_HIDDEN = base64.b64encode(b"baton:carry:").decode()


def carrying(reasoning: str) -> str:
    """For a block whose text is left out, so that the model reads it again in the next turn."""
    return _HIDDEN + base64.b64encode(reasoning.encode(errors="replace")).decode()


def carried_by(signature: str) -> str:
    """Empty if it carries none, as when it comes from another provider."""
    if not signature.startswith(_HIDDEN):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_HIDDEN), validate=True).decode()
    except ValueError:
        return ""
