"""Reasoning in the opaque fields that clients hand back unread, so that the next turn can have it.

It is encoded, not encrypted: the same client could ask for it in the clear.
"""

import base64

_MARK = base64.b64encode(b"fourstroke1:").decode()  # whole groups of three bytes, so all of it is base64


def seal(reasoning: str) -> str:
    return _MARK + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty for what another server sealed."""
    try:
        return base64.b64decode(sealed[len(_MARK) :]).decode() if sealed.startswith(_MARK) else ""
    except ValueError:
        return ""
