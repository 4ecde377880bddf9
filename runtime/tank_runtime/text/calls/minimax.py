"""MiniMax M2: an element for each call and for each parameter, with their names as attributes."""

from .elements import Elements
from .format import CallFormat

_OPEN, _CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
_PAIRS = Elements('<parameter name="', '">', "</parameter>\n", separator="", end="</invoke>")
MINIMAX_M2 = CallFormat(_OPEN, '<invoke name="', '">\n', "</invoke>\n", "", f"{_OPEN}\n", _CLOSE, _PAIRS)
