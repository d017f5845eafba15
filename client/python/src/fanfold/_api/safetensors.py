"""Reads safetensors files, including a server's checkpoints. Failures are ValueError."""

import json
import math
import mmap
import warnings
import zlib
from typing import Any, BinaryIO

import numpy as np

from fanfold._memory.arrays import DTYPES, Array, byte_view, describe

_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # The format's own limit.

_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": DTYPES["bfloat16"],
    "BOOL": DTYPES["bool"],
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    **{f"{kind}{8 * n}": np.dtype(f"<{kind.lower()}{n}") for kind in "IU" for n in (1, 2, 4, 8)},
}


def read_safetensors(file: BinaryIO, namespace: str) -> dict[str, Array]:
    """Views of the mapped file. A checkpoint gives `namespace`, or else its only one."""
    data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    start = _LENGTH_BYTES + length
    if length > _LARGEST_HEADER or start > len(data):
        raise ValueError("it is cut short, or is no .safetensors or .npz file")
    try:
        header = json.loads(data[_LENGTH_BYTES:start])
        metadata = header.pop("__metadata__", None) or {}
        arrays = _view_all(header, np.frombuffer(data, np.uint8)[start:])
        if "fanfold_format" not in metadata:
            return arrays
        return _choose_namespace(_verify_checkpoint(arrays, metadata), namespace)
    except (AttributeError, KeyError, RecursionError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"it is damaged: its header is not valid: {error!r:.100}") from None


def _view_all(header: dict[str, Any], data: Array) -> dict[str, Array]:
    arrays, covered = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _DTYPES.get(entry["dtype"]), entry["shape"]
        begin, end = entry["data_offsets"]
        if dtype is None:
            raise ValueError(f"{name!r}: its dtype {entry['dtype']!r} is not supported")
        if not (
            all(type(n) is int and n >= 0 for n in (*shape, begin, end))
            and end - begin == math.prod(shape) * dtype.itemsize
            and end <= len(data)
            and begin in (covered, end)
        ):
            raise ValueError(
                f"it is damaged: the bytes of {name!r} do not fit its shape or the file"
            )
        arrays[name] = data[begin:end].view(dtype).reshape(shape)
        covered += end - begin
    if covered != len(data):
        raise ValueError("it is damaged: it holds bytes of no tensor")
    return dict(sorted(arrays.items()))


def _split_key(key: str) -> tuple[str, str]:
    namespace, _, name = key.partition("/")
    return namespace.replace("%2F", "/").replace("%25", "%"), name


def _verify_checkpoint(
    arrays: dict[str, Array], metadata: dict[str, str]
) -> dict[tuple[str, str], Array]:
    """The arrays by namespace and name. docs/resident-tensors.md describes the checksum."""
    if (found := metadata["fanfold_format"]) != "1":
        raise ValueError(f"it has format {found!r}, and this client reads format 1")
    versions, crc = json.loads(metadata["fanfold_versions"]), 0
    for key in sorted(arrays, key=_split_key):
        array = arrays[key]
        line = f"{key} {describe(array.dtype.name, array.shape)} {versions[key]}\n"
        crc = zlib.crc32(byte_view(array).data, zlib.crc32(line.encode(), crc))
    if str(crc) != metadata["fanfold_crc32"]:
        raise ValueError("it is damaged: its checksum does not match")
    return {_split_key(key): array for key, array in arrays.items()}


def _choose_namespace(arrays: dict[tuple[str, str], Array], wanted: str) -> dict[str, Array]:
    present = sorted({namespace for namespace, _ in arrays})
    if len(present) > 1 and wanted not in present:
        message = f"the checkpoint has the namespaces {present}, and not {wanted!r}"
        raise ValueError(f"{message}; connect to one of them")
    chosen = {n: a for (space, n), a in arrays.items() if len(present) == 1 or space == wanted}
    if others := len(arrays) - len(chosen):
        message = f"left out {others} tensor(s) of other namespaces than {wanted!r}"
        warnings.warn(message, stacklevel=5)
    return chosen
