"""A custom tool's text, from the arguments that the model writes for it."""

from __future__ import annotations

import json
import re

_OPENING = re.compile(r'[^:]*:\s*"')
#: As much of a JSON string as can be decoded. The first half of a surrogate pair waits for the second.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*+'
)


class CustomInput:
    """The arguments are `{"input": TEXT}`, in pieces that may be cut anywhere."""

    def __init__(self) -> None:
        self._held, self._opened = "", False

    def push(self, arguments: str) -> str:
        """Returns the text that is new."""
        self._held += arguments
        if not self._opened:
            if not (opening := _OPENING.match(self._held)):
                return ""
            self._held, self._opened = self._held[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text.encode(errors="replace").decode()
