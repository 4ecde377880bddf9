"""GLM-4.7: the name, then an element for each key and each value."""

from .elements import Elements
from .format import CallFormat

_PAIRS = Elements("<arg_key>", "</arg_key><arg_value>", "</arg_value>", separator="", end="</tool_call>")
GLM = CallFormat("<tool_call>", "<tool_call>", "", "</tool_call>", arguments=_PAIRS)
