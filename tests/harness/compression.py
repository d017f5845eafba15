"""compression.proto in plain NumPy, as the reference for the server and both clients.

`how` is "int8", "int4", "bfloat16" or "float16". Arrays may have any shape and float dtype.
"""

import ml_dtypes
import numpy as np

FORMATS = ["int8", "int4", "bfloat16", "float16"]

# For each quantized format: the values in a block, the largest code, and the blocks in a page.
BLOCKS = {"int8": (256, 127, 63), "int4": (64, 7, 455)}

# For each 16-bit format: its dtype, its NaN, and its relative and least quantum.
NARROW = {
    "bfloat16": (ml_dtypes.bfloat16, 0x7FC0, 2.0**-7, 0),
    "float16": (np.float16, 0x7E00, 2.0**-10, 2.0**-24),
}

_LARGEST_PEAK, _NAN = np.uint32([0x7F7FFFFE, 0x7FC00000]).view(np.float32)


def applies(how, array):
    """Whether the format applies to a tensor that is not named in `average`."""
    dtypes = ["float32", "float64"] + (["float16", "bfloat16"] if how in BLOCKS else [])
    return array.dtype.name in dtypes and array.size >= 1024


def encoded_size(how, count):
    if how in NARROW:
        return 2 * count
    block, _, page = BLOCKS[how]
    blocks = -(-count // block)
    return blocks * (4 + (256 if how == "int8" else 32)) + 4 * -(-blocks // page)


def _blocks(flat, block):
    return np.pad(flat, (0, -flat.size % block)).reshape(-1, block)


def encode(how, array, remainder=None):
    """The encoded bytes."""
    with np.errstate(all="ignore"):
        x = array.astype(np.float32).ravel()
        r = np.zeros_like(x) if remainder is None else remainder.ravel()
        if how in NARROW:
            dtype, nan, relative, least = NARROW[how]
            quantum = np.maximum(np.abs(x) * np.float32(relative), np.float32(least))
            fed = x + np.clip(r, -quantum, quantum)
            value = np.where((r == 0) | (quantum == 0) | np.isinf(fed.astype(dtype)), x, fed)
            bits = value.astype(dtype).view(np.uint16)
            return np.where(np.isnan(value), np.uint16(nan), bits).tobytes()
        block, largest, page = BLOCKS[how]
        x, r = _blocks(x, block), _blocks(r, block)
        peak = np.minimum(np.abs(x).max(axis=1, keepdims=True), _LARGEST_PEAK)
        scale = peak / np.float32(largest)
        scale[scale < np.finfo(np.float32).tiny] = 0
        scale[~np.isfinite(x).all(axis=1)] = _NAN
        codes = np.clip(np.rint((x + np.clip(r, -scale, scale)) / scale), -largest, largest)
        codes = np.where(scale > 0, codes, 0).astype(np.int8).view(np.uint8)
    if how == "int4":
        codes = codes[:, :32] & 15 | codes[:, 32:] << 4
    return b"".join(
        scale[i : i + page].tobytes() + bytes(4) + codes[i : i + page].tobytes()
        for i in range(0, len(codes), page)
    )


def decode(how, data, shape):
    """The values, as float32."""
    count = int(np.prod(shape))
    assert len(data) == encoded_size(how, count)
    if how in NARROW:
        return np.frombuffer(data, NARROW[how][0]).astype(np.float32).reshape(shape)
    values = []
    for start in range(0, len(data), 16384):
        page = data[start : start + 16384]
        blocks = (len(page) - 4) // (260 if how == "int8" else 36)
        codes = np.frombuffer(page, np.int8, offset=4 * blocks + 4).reshape(blocks, -1)
        if how == "int4":
            codes = np.hstack([codes << 4 >> 4, codes >> 4])
        with np.errstate(all="ignore"):
            values.append(codes * np.frombuffer(page, np.float32, blocks)[:, None])
    return np.concatenate(values).ravel()[:count].reshape(shape)


def round_trip(how, array, remainder=None):
    """The float32 values that the other side sees."""
    return decode(how, encode(how, array, remainder), array.shape)


def next_remainder(how, array, remainder=None):
    r = np.zeros(array.shape, np.float32) if remainder is None else remainder
    value = round_trip(how, array, remainder)
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(value), r + (array.astype(np.float32) - value), r)


def reduce(values, op="sum", weights=None, dtype=np.float32):
    """What the server makes of the workers' values, before it encodes them."""
    weights = [1] * len(values) if weights is None else weights
    with np.errstate(all="ignore"):
        if op in ("min", "max"):
            return getattr(np, op)(values, axis=0)
        total = np.zeros(values[0].shape)
        for value, weight in zip(values, weights, strict=True):
            if weight != 0:
                total += value.astype(np.float64) * weight
        return (total / sum(weights) if op == "mean" else total).astype(dtype)


def all_reduce(how, arrays, op="sum", weights=None, remainders=None):
    """What every worker gets for a tensor that the format applies to."""
    remainders = [None] * len(arrays) if remainders is None else remainders
    values = [round_trip(how, array, r) for array, r in zip(arrays, remainders, strict=True)]
    with np.errstate(all="ignore"):
        return round_trip(how, reduce(values, op, weights)).astype(arrays[0].dtype)


def add_difference(how, weight, data):
    """The weight after a step whose encoded difference is `data`."""
    wide = np.float64 if weight.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        return (weight.astype(wide) + decode(how, data, weight.shape)).astype(weight.dtype)


def publish(how, master, weight):
    """The encoded difference of a step that has left this master, and the new weight."""
    wide = weight.astype(master.dtype)
    with np.errstate(all="ignore"):
        data = encode(how, np.where(master == wide, 0, master - wide))
    return data, add_difference(how, weight, data)
