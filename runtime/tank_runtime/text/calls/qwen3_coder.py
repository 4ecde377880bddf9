"""Qwen3-Coder and Qwen3.5: an element for the function, and one for each parameter."""

from .elements import Elements
from .format import CallFormat

QWEN3_CODER = CallFormat(
    "<tool_call>",
    "<tool_call>\n<function=",
    ">\n",
    "</function>\n</tool_call>",
    "\n",
    arguments=Elements("<parameter=", ">\n", "\n</parameter>\n", separator="", end="</function>"),
)
