"""GLM: the name, then an element for each key and each value. Before 4.7, each has a line of its own."""

from .elements import Elements
from .format import CallFormat

_PAIRS = Elements("<arg_key>", "</arg_key><arg_value>", "</arg_value>", separator="", end="</tool_call>")
GLM = CallFormat("<tool_call>", "<tool_call>", "", "</tool_call>", arguments=_PAIRS)
_LINES = Elements("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", separator="", end="</tool_call>")
GLM_4_5 = CallFormat("<tool_call>", "<tool_call>", "\n", "</tool_call>", "\n", arguments=_LINES)
