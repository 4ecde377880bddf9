"""Llama 3.1 to 3.3: JSON with nothing around it."""

from .format import CallFormat

LLAMA_3 = CallFormat(
    '{"name": "', '{"name": "', '", "parameters": ', "}", "\n", tagged=False, leading_token="<|python_tag|>"
)
