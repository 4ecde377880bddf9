"""What a conversation holds besides plain text: media, and thoughts that a client carries unseen."""

from __future__ import annotations

import base64

from ...text.messages import FieldError

_MEDIA = {"image": "image", "screenshot": "image", "audio": "audio", "video": "video", "file": "file"}
_ENCODED = "tank."


def unreadable(part_type: str, role: str, param: str) -> str:
    """Returns the note that replaces a part of a tool's result. In any other message the part is an error.

    An agent cannot take back what its tool returned, so an error there would end its session.
    """
    what = next((name for word, name in _MEDIA.items() if word in part_type), part_type)
    if role in ("tool", "function"):
        return f"[{what} left out: this model reads only text]"
    message = f"This model reads only text, so it cannot read the {part_type} in a {role} message."
    raise FieldError(message, param, "unsupported_content")


def encode_thought(text: str) -> str:
    """For a field that clients send back as it is. The thought is hidden from view, not encrypted."""
    return _ENCODED + base64.b64encode(text.encode()).decode()


def decode_thought(encoded: str) -> str:
    """Returns "" for what another server wrote."""
    try:
        return base64.b64decode(encoded[len(_ENCODED) :]).decode() if encoded.startswith(_ENCODED) else ""
    except ValueError:
        return ""
