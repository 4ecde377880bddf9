"""DeepSeek: tokens around each call and around them all. V3 and R1 put the arguments in a block of code."""

from .format import CallFormat

# Their bar is U+FF5C.
_OPEN, _CLOSE, _BEGIN, _MIDDLE, _END = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "sep", "call▁end")
)
DEEPSEEKS = (
    CallFormat(_OPEN, _BEGIN, _MIDDLE, _END, "", _OPEN, _CLOSE),
    CallFormat(_OPEN, f"{_BEGIN}function{_MIDDLE}", "\n```json\n", f"\n```{_END}", "\n", _OPEN, _CLOSE),
)
