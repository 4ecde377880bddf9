"""Mistral's models. Later ones have a token before each name, and earlier ones a token before a JSON list."""

from .format import CallFormat

_CALLS = "[TOOL_CALLS]"
MISTRALS = (
    CallFormat(_CALLS, _CALLS, "[ARGS]", ""),  # Ministral 3
    CallFormat(_CALLS, _CALLS, "[ARGS]", "", id_marker="[CALL_ID]"),  # Small 3.2
    CallFormat(_CALLS, '{"name": "', '", "arguments": ', "}", ", ", f"{_CALLS}[", "]"),  # Nemo
    CallFormat(_CALLS, '{"name": "', '", "arguments": ', "}", ", ", f"{_CALLS} [", "]"),  # 7B v0.3
)
