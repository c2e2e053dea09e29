"""Sends messages over a socket. Each is pickled, after its length."""

import pickle
import socket
import struct
from collections.abc import Iterator
from typing import Any

_LENGTH = struct.Struct("<Q")
_MOST_READ_AHEAD = 2**16


def send(channel: socket.socket, *messages: object) -> None:
    pickles = [pickle.dumps(message, pickle.HIGHEST_PROTOCOL) for message in messages]
    channel.sendall(b"".join([part for data in pickles for part in (_LENGTH.pack(len(data)), data)]))


def receive(channel: socket.socket) -> Any:
    """Waits for the next message, and reads nothing beyond it. Raises EOFError once the other side has gone."""
    return _take_message(channel, bytearray())


def receive_all(channel: socket.socket) -> Iterator[Any]:
    """Waits for the next message, and yields it and those that have come with it. Raises EOFError like `receive`."""
    unread = bytearray(channel.recv(_MOST_READ_AHEAD))
    yield _take_message(channel, unread)
    while unread:
        yield _take_message(channel, unread)


def _take_message(channel: socket.socket, unread: bytearray) -> Any:
    """Removes a message from the start of `unread`, after reading from the socket what it lacks."""
    _read_up_to(channel, unread, _LENGTH.size)
    end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
    _read_up_to(channel, unread, end)
    message = pickle.loads(memoryview(unread)[_LENGTH.size : end])
    del unread[:end]
    return message


def _read_up_to(channel: socket.socket, unread: bytearray, size: int) -> None:
    while len(unread) < size:
        data = channel.recv(min(size - len(unread), 16 * _MOST_READ_AHEAD))
        if not data:
            raise EOFError
        unread += data
