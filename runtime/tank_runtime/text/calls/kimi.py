"""Kimi K2: tokens around each call and around them all. A call's id holds its name and its number."""

from .format import CallFormat

_OPEN, _CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
KIMI_K2 = CallFormat(
    _OPEN,
    "<|tool_call_begin|>functions.",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    opening=_OPEN,
    closing=_CLOSE,
    id_marker=":",
    numbered=True,
)


def call_id(name: str, number: str) -> str:
    return f"functions.{name}:{number}"
