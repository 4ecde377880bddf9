"""Olmo 3: calls as in Python, one a line, with values in JSON."""

from .format import CallFormat
from .pairs import Pairs

_PAIRS = Pairs("", "=", "", separator=", ", end=")")
OLMO_3 = CallFormat("<function_calls>", "", "(", ")", "\n", "<function_calls>", "</function_calls>", _PAIRS)
