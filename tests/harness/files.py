"""Files of named tensors, made and read by NumPy and the safetensors package, and damaged ones."""

import io
import json
import struct
import zipfile

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from harness.checks import DTYPES, sample

WIDER = {"int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}


def model():
    """Every dtype that a file may hold, and awkward names and shapes."""
    tensors = {f"layer.{d.name}": sample((3, 5), d) for d in [*DTYPES, *map(np.dtype, WIDER)]}
    return tensors | {
        "dense/kernel:0": sample((300, 200)),
        "é scalar": sample(()),
        "empty": sample((0, 3)),
    }


def widened(array):
    return array.astype(WIDER.get(array.dtype.name, array.dtype))


def npz(tensors, save=np.savez):
    file = io.BytesIO()
    save(file, **tensors)
    return file.getvalue()


WRITERS = {
    "m.npz": npz,
    "compressed.npz": lambda tensors: npz(tensors, np.savez_compressed),
    "m.safetensors": lambda tensors: safetensors.numpy.save(tensors, {"format": "pt"}),
}


def load_safetensors(path):
    names = {"F16": "f2", "F32": "f4", "F64": "f8", "I8": "i1", "U8": "u1", "I32": "i4"}
    names |= {"I64": "i8", "BOOL": "?", "BF16": ml_dtypes.bfloat16}
    return {
        name: np.frombuffer(entry["data"], names[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in safetensors.deserialize(path.read_bytes())
    }


def _safetensors(data=bytes(8), **changes):
    header = {
        "a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        "w": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]} | changes,
    }
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def _zip(members, method=zipfile.ZIP_DEFLATED, claimed=None):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
        if claimed:
            archive.infolist()[-1].file_size = claimed
    return file.getvalue()


def _npy_header(*shape):
    file = io.BytesIO()
    described = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, described)
    return file.getvalue()


def _flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


_GOOD = {"a": np.ones(2), "w": np.arange(50_000.0)}
_PAST_INT64 = {"a": np.ones(2), "w": np.uint64([1, 2**63])}
_HUGE = _npy_header(1 << 40)

# By name, a file's bytes and words of its refusal. Any tensor "a" is good, and must not be stored.
DAMAGED = {
    "empty.safetensors": (b"", "empty"),
    "cut.safetensors": (_safetensors()[:30], "cut short"),
    "short.safetensors": (_safetensors(bytes(7)), "do not fit"),
    "long.safetensors": (_safetensors(bytes(9)), "bytes of no tensor"),
    "huge-header.safetensors": (b"\xff" * 8 + _safetensors()[8:], "cut short"),
    "huge-shape.safetensors": (_safetensors(shape=[1 << 40]), "do not fit"),
    "huge.safetensors": (_safetensors(shape=[1 << 40], data_offsets=[4, 4 + (4 << 40)]), "not fit"),
    "negative.safetensors": (_safetensors(shape=[-1, -1]), "do not fit"),
    "overlap.safetensors": (_safetensors(data_offsets=[0, 4]), "damaged"),
    "no-shape.safetensors": (_safetensors(shape=None), "header is not valid"),
    "deep.safetensors": (struct.pack("<Q", 100_005) + b'{"a":' + b"[" * 100_000, "not valid"),
    "float8.safetensors": (_safetensors(dtype="F8_E4M3", shape=[4]), "F8_E4M3"),
    "lfs-pointer.safetensors": (b"version https://git-lfs.example/spec/v1\n", "cut short"),
    "past-int64.safetensors": (safetensors.numpy.save(_PAST_INT64), "9223372036854775808 at [1]"),
    "past-int64.npz": (npz(_PAST_INT64), "9223372036854775808 at [1]"),
    "cut.npz": (npz(_GOOD)[:-30], "cut short"),
    "flipped.npz": (_flip(npz(_GOOD), 300_000), "CRC"),
    "huge-shape.npz": (_zip({"w.npy": _HUGE}), "takes 4398046511104 bytes"),
    "huge-entry.npz": (_zip({"w.npy": _HUGE}, claimed=len(_HUGE) + (4 << 40)), "cannot hold"),
    "padded.npz": (_zip({"w.npy": _npy_header(1) + bytes(1 << 20)}), "takes 4 bytes"),
    "bzip2.npz": (_zip({"w.npy": _npy_header(0)}, zipfile.ZIP_BZIP2), "not deflate"),
    "pickled.npz": (npz({"a": np.ones(2), "w": np.array([{}], object)}), "pickled"),
    "complex.npz": (npz({"a": np.ones(2), "w": np.ones(2, "c8")}), "<c8"),
    "model.pt": (_zip({"archive/data.pkl": b""}), "no .npy in it"),
    "one.npy": (_npy_header(0), "names"),
}


def write_checkpoint(start_server, connect, folder, name_spaces):
    """A real server's checkpoint, in which each namespace has "w", filled with its position."""
    server = start_server("--state-dir", folder)
    for position, name_space in enumerate(name_spaces):
        client = connect(server.tcp, namespace=name_space)
        client.put("w", np.float32([position, position]))
        client.put("a/empty", np.zeros(0, "i1"))
    client.checkpoint()
    return folder / "checkpoint.safetensors"
