"""The named tensors of a .safetensors or .npz file, in dtypes that a server takes."""

import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from fanfold._api.safetensors import read_safetensors
from fanfold._errors import invalid
from fanfold._memory.arrays import DTYPE_NAMES, DTYPES, Array
from fanfold._transport.credentials import File

# The highest compression ratio of each of the two zip methods that NumPy uses.
_LARGEST_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}

# What zipfile and NumPy raise for a damaged file. An encrypted one is a RuntimeError.
_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_tensors(path: File, namespace: str) -> dict[str, Array]:
    """The file's content decides its format. Sizes are checked before memory is taken for them."""
    try:
        with open(path, "rb") as file:
            start = file.read(6)
            if not start:
                raise ValueError("the file is empty")
            if start == np.lib.format.MAGIC_PREFIX:
                raise ValueError("a .npy file has no names; use put(name, numpy.load(path))")
            if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                arrays = dict(_read_npz(file))
            else:
                arrays = read_safetensors(file, namespace)
        return {
            name: _naming_tensor(name, _to_known_dtype, array) for name, array in arrays.items()
        }
    except OSError as error:
        raise invalid(f"cannot read {os.fspath(path)!r}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise invalid(f"cannot read {os.fspath(path)!r}: {error}") from None


def _naming_tensor(name: str, function: Callable[..., Array], *arguments: Any) -> Array:
    """Calls the function, and names the tensor in a failure."""
    try:
        return function(*arguments)
    except _DAMAGE as error:
        raise ValueError(f"{name!r}: {error}") from None


def _to_known_dtype(array: Array) -> Array:
    dtype = array.dtype
    if dtype in DTYPE_NAMES:
        return array
    if dtype == "V2":  # How NumPy saves the bfloat16 of ml_dtypes.
        return array.view(DTYPES["bfloat16"])
    if dtype.kind not in "iu":
        raise ValueError(f"its dtype {dtype.str!r} is not supported")
    if dtype.itemsize == 8 and array.size and int(array.max()) >= 1 << 63:
        position = ",".join(map(str, np.unravel_index(array.argmax(), array.shape)))
        raise ValueError(f"int64 cannot hold the value {array.max()} at [{position}]")
    return array.astype(np.int32 if dtype.itemsize == 2 else np.int64)


def _read_npz(file: BinaryIO) -> Iterator[tuple[str, Array]]:
    size = os.fstat(file.fileno()).st_size
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ValueError(f"the zip archive is damaged or cut short: {error}") from None
    names: set[str] = set()
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        # macOS adds a twin of each file, for its attributes.
        if name == member.filename or name.startswith("__MACOSX/"):
            continue
        if name in names:
            raise ValueError(f"it has two tensors named {name!r}")
        names.add(name)
        yield name, _naming_tensor(name, _read_member, archive, member, size)
    if archive.infolist() and not names:
        raise ValueError(
            "it is a zip archive with no .npy in it, such as .pt; give put_all the loaded dict"
        )


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, archive_size: int) -> Array:
    if member.compress_type not in _LARGEST_RATIOS:
        raise ValueError("its compression is not deflate, which is what NumPy uses")
    most = min(member.compress_size, archive_size) * _LARGEST_RATIOS[member.compress_type]
    if member.file_size > most:
        raise ValueError(f"it claims {member.file_size} bytes, which the archive cannot hold")
    npy: Any = np.lib.format
    with archive.open(member) as stream:
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects, not numbers")
        needed, present = math.prod(shape) * dtype.itemsize, member.file_size - stream.tell()
        if needed != present:
            raise ValueError(f"its shape {list(shape)} takes {needed} bytes, and it has {present}")
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"):
            raise ValueError(f"it takes {needed} bytes, which is more than this machine's memory")
        stream.seek(0)
        array: Array = npy.read_array(stream, allow_pickle=False)
    return array
