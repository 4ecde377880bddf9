"""Mistral's models. Ministral 3 has a token before each name, and earlier ones a token before a JSON list."""

from .format import CallFormat

_CALLS = "[TOOL_CALLS]"
MISTRALS = (
    CallFormat(_CALLS, _CALLS, "[ARGS]", ""),
    CallFormat(_CALLS, '{"name": "', '", "arguments": ', "}", ", ", f"{_CALLS}[", "]"),  # Nemo
    CallFormat(_CALLS, '{"name": "', '", "arguments": ', "}", ", ", f"{_CALLS} [", "]"),  # 7B v0.3
)
