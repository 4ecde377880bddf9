"""Granite 3: a token, then a JSON list."""

from .format import CallFormat

GRANITE_3 = CallFormat("<|tool_call|>", '{"name": "', '", "arguments": ', "}", ", ", "<|tool_call|>[", "]")
