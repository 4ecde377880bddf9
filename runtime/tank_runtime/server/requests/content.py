"""Thoughts that a client carries unseen."""

from __future__ import annotations

import base64

_ENCODED = "tank."


def encode_thought(text: str) -> str:
    """For a field that clients send back as it is. The thought is hidden from view, not encrypted."""
    return _ENCODED + base64.b64encode(text.encode()).decode()


def decode_thought(encoded: str) -> str:
    """Returns "" for what another server wrote."""
    try:
        return base64.b64decode(encoded[len(_ENCODED) :]).decode() if encoded.startswith(_ENCODED) else ""
    except ValueError:
        return ""
