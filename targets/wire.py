"""Messages between the fuzzer and its worker: a JSON record, and raw bytes beside it."""

import json
import socket
import struct
from typing import Any

_SIZES = struct.Struct("<QQ")


def send(channel: socket.socket, record: dict[str, Any], payload: bytes = b"") -> None:
    text = json.dumps(record).encode()
    channel.sendall(_SIZES.pack(len(text), len(payload)) + text + payload)


def receive(channel: socket.socket) -> tuple[dict[str, Any], bytearray]:
    """Raises EOFError once the other side has gone."""
    text_size, payload_size = _SIZES.unpack(_exactly(channel, _SIZES.size))
    return json.loads(_exactly(channel, text_size)), _exactly(channel, payload_size)


def _exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
