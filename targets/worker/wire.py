"""Messages between the fuzzer and its worker: a JSON record, and raw bytes beside it."""

import json
import socket
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilefuzz.core.formats import numpy_dtype, stored_name

_SIZES = struct.Struct("<QQ")


def send(channel: socket.socket, record: dict[str, Any], payload: bytes = b"") -> None:
    text = json.dumps(record).encode()
    channel.sendall(_SIZES.pack(len(text), len(payload)) + text + payload)


def receive(channel: socket.socket) -> tuple[dict[str, Any], bytearray]:
    """Raises EOFError once the other side has gone."""
    text_size, payload_size = _SIZES.unpack(_exactly(channel, _SIZES.size))
    return json.loads(_exactly(channel, text_size)), _exactly(channel, payload_size)


def pack(values: Mapping[str, Any]) -> tuple[dict[str, Any], bytes]:
    """Arrays and scalars by name, as a message."""
    arrays = {name: each for name, each in values.items() if isinstance(each, np.ndarray)}
    forms = {name: (stored_name(each.dtype), each.shape) for name, each in arrays.items()}
    scalars = {name: each for name, each in values.items() if name not in arrays}
    return {"arrays": forms, "scalars": scalars}, b"".join(each.tobytes() for each in arrays.values())


def unpack(record: dict[str, Any], payload: bytearray) -> dict[str, Any]:
    values, start = {}, 0
    for name, (dtype, shape) in record["arrays"].items():
        values[name] = np.ndarray(shape, numpy_dtype(dtype), payload, start)
        start += values[name].nbytes
    return values | dict(record["scalars"])


def _exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
