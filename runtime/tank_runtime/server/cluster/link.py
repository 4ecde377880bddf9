"""Carries a step's arrays to a stage and back, over ZeroMQ.

Both ends make a CURVE key pair when they start, and learn the other's public key through Ray. So a stage's
port answers only its own engine, and nobody on the way reads the rows. A message is MessagePack of a fixed
type, followed by arrays of int32. Nothing is unpickled.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import zmq
from numpy.typing import NDArray
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import recv_monitor_message

Arrays = Mapping[str, NDArray[np.int32]]
#: A peer that has not answered ZeroMQ's own pings for so long is taken for lost.
SILENCE_SECONDS = 15
_POLL_MILLISECONDS = 100


class _Header(msgspec.Struct, array_like=True):
    integers: list[int]
    shapes: dict[str, tuple[int, ...]]


def _send(socket: Any, integers: list[int], arrays: Arrays, flags: int = 0) -> None:
    header = msgspec.msgpack.encode(_Header(integers, {name: each.shape for name, each in arrays.items()}))
    socket.send_multipart([header, *map(np.ascontiguousarray, arrays.values())], flags, copy=False)


def _receive(socket: Any) -> tuple[list[int], dict[str, NDArray[np.int32]]]:
    first, *frames = socket.recv_multipart(copy=False)
    header = msgspec.msgpack.decode(first.buffer, type=_Header)
    shaped = zip(header.shapes.items(), frames, strict=True)
    return header.integers, {
        name: np.frombuffer(frame, np.int32).reshape(shape) for (name, shape), frame in shaped
    }


class Listener:
    """A stage's end. It takes connections from the holder of one key."""

    def __init__(self, host: str, peer_key: bytes) -> None:
        context, self._peer_key = zmq.Context(), peer_key
        self._authenticator = ThreadAuthenticator(context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback("*", self)
        self._socket = socket = context.socket(zmq.REP)
        self.key, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_server, socket.ipv6 = True, ":" in host
        socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        self.address: str = socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator asks this about each client."""
        return key == self._peer_key

    def serve(self, answer: Callable[[list[int], dict[str, NDArray[np.int32]]], Arrays]) -> None:
        """Answers until `answer` raises. The other end then sees the connection close."""
        try:
            while True:
                _send(self._socket, [], answer(*_receive(self._socket)))
        finally:
            self._socket.close(linger=0)
            self._authenticator.stop()


class Link:
    """The engine's end. It connects once: a peer that comes back has lost its cache, and gets a new link."""

    def __init__(self) -> None:
        socket: Any = zmq.Context.instance().socket(zmq.REQ)
        self._socket = socket
        self.key, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_publickey, socket.reconnect_ivl, socket.linger, socket.ipv6 = self.key, -1, 0, True
        socket.heartbeat_ivl, socket.heartbeat_timeout = 1000, 1000 * SILENCE_SECONDS
        self._events = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self.lost = threading.Event()

    def connect(self, address: str, key: bytes) -> None:
        self._socket.curve_serverkey = key
        self._socket.connect(address)
        event = self._events.poll(1000 * SILENCE_SECONDS) and recv_monitor_message(self._events)["event"]
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise ConnectionError(f"{address} does not answer")

    def watch(self) -> None:
        """Returns when the connection has ended. It may run beside `call`, on a thread of its own."""
        self._events.recv_multipart()
        self.lost.set()

    def call(self, integers: list[int], arrays: Arrays) -> dict[str, NDArray[np.int32]]:
        for event in (zmq.POLLOUT, zmq.POLLIN):
            while not self.lost.is_set() and not self._socket.poll(_POLL_MILLISECONDS, event):
                pass
            if self.lost.is_set():
                raise ConnectionError("the connection has ended")
            if event == zmq.POLLOUT:
                try:
                    _send(self._socket, integers, arrays, zmq.NOBLOCK)
                except zmq.Again:
                    raise ConnectionError("the connection has ended") from None
        return _receive(self._socket)[1]
