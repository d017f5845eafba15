"""The Python client's codecs give the bits of the reference."""

import ml_dtypes
import numpy as np
import pytest

from fanfold._rounds.compression.codec import CODECS
from fanfold._rounds.compression.floats import from_float32, to_float32
from harness import compression as reference
from harness.checks import assert_same
from harness.rounds import together

FLOATS = ["float32", "float64", "float16", "bfloat16"]
CASES = [
    (how, dtype)
    for how in reference.FORMATS
    for dtype in FLOATS
    if reference.applies(how, np.empty(1024, dtype))
]
each_case = pytest.mark.parametrize(("how", "dtype"), CASES)

pytestmark = pytest.mark.filterwarnings("error")

LIMITS = np.finfo(np.float32)
EDGES = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, LIMITS.max, -LIMITS.max, LIMITS.tiny, 1e-45]
EDGES += [7 * LIMITS.tiny, 127 * LIMITS.tiny, 65504, 65519.996, 65520, 2.0**-24, 2.0**-25, 1e300]


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def pieces(codec, size):
    """Each piece's elements and bytes."""
    for i in range(-(-size // codec.piece_elements)):
        yield tuple(slice(i * n, (i + 1) * n) for n in (codec.piece_elements, codec.piece_bytes))


def encode(how, x, remainder=None):
    """The bytes and the next remainder, under settings that make any NumPy warning an error."""
    codec = CODECS[how]
    encoded = np.full(codec.encoded_bytes(x.size), 0xAA, np.uint8)
    kept = None if remainder is None else np.pad(remainder, (0, -x.size % 256))
    with np.errstate(all="raise"):
        for at, span in pieces(codec, x.size):
            codec.encode(x[at], encoded[span], None if kept is None else (kept[at], kept[at]))
    assert kept is None or not kept[x.size :].any()
    return encoded, None if kept is None else kept[: x.size]


def check(how, x, remainder=None):
    """Compares every direction with the reference, and returns the next remainder."""
    codec = CODECS[how]
    encoded, following = encode(how, x, remainder)
    assert_same(encoded, np.frombuffer(reference.encode(how, x, remainder), np.uint8))
    if remainder is not None:
        assert_same(following, reference.next_remainder(how, x, remainder))

    weights = cast(np.random.default_rng(0).standard_normal(x.size), x.dtype)
    decoded, sums = np.empty_like(x), np.empty_like(x)
    with np.errstate(all="raise"):
        for at, span in pieces(codec, x.size):
            codec.decode(encoded[span], decoded[at])
            codec.add_differences(encoded[span], weights[at], sums[at])
    assert_same(decoded, cast(reference.decode(how, encoded.tobytes(), x.shape), x.dtype))
    assert_same(sums, reference.add_difference(how, weights, encoded.tobytes()))
    return following


@each_case
def test_sizes_around_blocks_pages_and_pieces(how, dtype):
    random, piece = np.random.default_rng(1), CODECS[how].piece_elements
    for size in {edge + d for edge in (1025, 16128, 29120, piece, piece + 256) for d in (-1, 0, 1)}:
        x = cast(random.standard_t(3, size), dtype)
        check(how, x)
        check(how, x, cast(random.standard_normal(size) / 50, "float32"))


@each_case
def test_rounds_of_values_of_any_magnitude(how, dtype):
    random, size = np.random.default_rng(2), 150_001
    remainder = np.zeros(size, np.float32)
    for _ in range(4):
        exponents = random.integers(-150, 128, size // 100 + 1).repeat(100)[:size]
        x = np.ldexp(random.standard_normal(size), exponents)
        x[random.integers(size, size=200)] = random.choice(EDGES, 200)
        remainder = check(how, cast(x, dtype), remainder)
        assert np.isfinite(remainder).all()


@each_case
def test_blocks_of_one_edge_value_with_every_kind_of_remainder(how, dtype):
    x = cast(np.repeat(EDGES, 256), dtype)
    check(how, x)
    remainders = [0, 1e-45, -1e-45, 1e-7, -1e-7, 1, -1, 1e38, -1e38]
    check(how, x, np.resize(np.float32(remainders), x.size))


@pytest.mark.parametrize("how", reference.FORMATS)
def test_any_bits_at_an_odd_address(how):
    memory = np.random.default_rng(3).integers(256, size=1 + 4 * 70_000, dtype=np.uint8)
    x = memory[1:].view(np.float32)
    check(how, x)
    x[~np.isfinite(x)] = 1
    check(how, x, x[::-1].copy())


@pytest.mark.parametrize(("how", "largest"), [("int8", 127), ("int4", 7)])
def test_a_tie_goes_to_the_even_code(how, largest):
    x = np.resize(np.float32([largest, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 6.5]), 1024)
    decoded = np.empty_like(x)
    CODECS[how].decode(encode(how, x)[0], decoded)
    assert decoded[:8].tolist() == [largest, 0, 2, 2, 0, -2, -2, 6]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_and_every_tie_converts_as_in_numpy(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    every = every[np.isfinite(cast(every, "float32"))]
    wide = to_float32(every, np.empty(every.size, np.float32))
    assert_same(wide, every.astype(np.float32))
    above = cast((every.view(np.uint16) + 1).view(dtype), "float64")
    ties = cast((wide + above) / 2, "float32")
    with np.errstate(all="ignore"):
        for x in wide, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties):
            narrow = np.empty_like(every)
            from_float32(x, narrow, (np.empty_like(x), np.empty_like(x)))
            assert_same(narrow, x.astype(dtype))


def test_threads_do_not_share_scratch():
    arrays = [np.random.default_rng(seed).standard_normal(1 << 20) for seed in range(4)]
    for x, (encoded, _) in zip(arrays, together(arrays, lambda x: encode("int4", x)), strict=True):
        assert_same(encoded, np.frombuffer(reference.encode("int4", x), np.uint8))
