"""Waits for a socket, on any system."""

from __future__ import annotations

import selectors
import socket

#: `select` cannot take a descriptor above 1,023, except on Windows, which has no `poll`.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def is_readable(connection: socket.socket, seconds: float) -> bool:
    """Waits up to `seconds` for data, or for the other side to hang up."""
    with _Selector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(seconds))
