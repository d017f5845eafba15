"""The protocol's messages, and framing by hand for the bytes that protobuf would copy.

Serialized messages concatenate, so requests are joined from cached parts and array memory. Field
numbers always come from the descriptors.
"""

from collections.abc import Sequence
from importlib import resources
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

# The largest gRPC message that a server accepts.
MAX_MESSAGE_BYTES = 16 << 20

# The most that one chunk may hold, on either kind of stream.
MAX_CHUNK_BYTES = 1 << 20

# The most that a packet on a call socket holds, in either direction.
MAX_PACKET_BYTES = 128 << 10

# The unit in which a round is divided among servers, and passes through a pipe.
STRIPE_BYTES = 1 << 20

_VARINT = 0
_LENGTH_DELIMITED = 2


def _load() -> Any:
    descriptors = resources.files("fanfold").joinpath("protocol.binpb").read_bytes()
    files = descriptor_pb2.FileDescriptorSet.FromString(descriptors).file
    # GetMessages does not use the default pool, where a user's own stubs of these files would be.
    classes = message_factory.GetMessages(list(files))
    return SimpleNamespace(**{name.rpartition(".")[2]: cls for name, cls in classes.items()})


pb = _load()


def varint(number: int) -> bytes:
    if number <= 0x7F:
        return number.to_bytes(1, "little")
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field_key(message: Any, name: str) -> bytes:
    """The encoded tag that precedes the value of a uint64, int64, bytes or message field."""
    descriptor = message.DESCRIPTOR.fields_by_name[name]
    integer = descriptor.type in (descriptor.TYPE_UINT64, descriptor.TYPE_INT64)
    return varint(descriptor.number << 3 | (_VARINT if integer else _LENGTH_DELIMITED))


def field(key: bytes, payload: bytes) -> bytes:
    """A whole bytes or message field, given its `field_key`."""
    return b"".join((key, varint(len(payload)), payload))


def serialize(message: Any, **fields: Any) -> bytes:
    serialized: bytes = message(**fields).SerializeToString()
    return serialized


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    number = shift = 0
    while True:
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
        shift += 7


def parse_frame(message: Any, frame: bytes) -> tuple[Any, bytes | memoryview]:
    """Parses a stream's message. Its `chunk` is returned separately, as a view if it is large."""
    if len(frame) > 1 << 14:
        wanted = message.DESCRIPTOR.fields_by_name["chunk"].number << 3 | _LENGTH_DELIMITED
        position = 0
        while position < len(frame):
            start = position
            key, position = _read_varint(frame, position)
            if key & 7 not in (_VARINT, _LENGTH_DELIMITED):
                break
            value, position = _read_varint(frame, position)
            if key == wanted:
                rest = frame[:start] + frame[position + value :]
                return message.FromString(rest), memoryview(frame)[position : position + value]
            if key & 7 == _LENGTH_DELIMITED:
                position += value
    parsed = message.FromString(frame)
    return parsed, parsed.chunk


def tied_names(names: Sequence[str], result: Any) -> dict[str, str]:
    """The tensors that a RoundResult ties to earlier ones, each with that one's name."""
    return {names[i]: names[first] for i, first in enumerate(result.ties) if first != i}
