"""The command against files that NumPy itself writes and reads."""

import io
import os

import ml_dtypes
import numpy as np
import pytest

DTYPES = ["f2", "f4", "f8", "i1", "u1", "i4", "i8", "?"]


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), version=version, allow_pickle=True)
    return file.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + data


def sample(dtype, shape):
    return np.random.default_rng(1).integers(0, 2 if dtype == "?" else 100, shape).astype(dtype)


@pytest.fixture
def echo(fanfold_command, tmp_path):
    """The array that comes back from a file's trip through the server."""

    def echo(content):
        (tmp_path / "in.npy").write_bytes(content)
        fanfold_command("run", "stop_gradient", "in.npy", "-o", "out.npy")
        return np.load(tmp_path / "out.npy")

    return echo


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("byte_order", "order", "version"),
    [("<", "C", (1, 0)), (">", "C", (2, 0)), ("<", "F", (3, 0)), (">", "F", (1, 0))],
)
def test_every_layout(echo, dtype, byte_order, order, version):
    array = sample(dtype, (2, 3, 1, 4))
    stored = array.astype(array.dtype.newbyteorder(byte_order), order=order)
    np.testing.assert_array_equal(echo(saved(stored, version)), array, strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (1,) * 32, (700, 501)])
def test_every_shape(echo, shape):
    array = sample("f4", shape)
    stored = np.array(array, dtype=">f4", order="F")
    np.testing.assert_array_equal(echo(saved(stored)), array, strict=True)


@pytest.mark.parametrize(
    ("dtype", "wider"), [("i2", "i4"), ("u2", "i4"), ("u4", "i8"), ("u8", "i8")]
)
@pytest.mark.parametrize(("byte_order", "order"), [("<", "C"), (">", "F")])
def test_an_integer_that_fanfold_lacks_widens(echo, dtype, wider, byte_order, order):
    limits = np.iinfo(dtype)
    array = np.array([[limits.min, 1, 258], [3, 4, min(limits.max, 2**63 - 1)]], dtype)
    stored = array.astype(byte_order + dtype, order=order)
    np.testing.assert_array_equal(echo(saved(stored)), array.astype(wider), strict=True)


def test_bfloat16_is_read_as_ml_dtypes_saves_it(fanfold_command, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.5, -(2.0**100)], ml_dtypes.bfloat16))
    assert fanfold_command("run", "neg", "x.npy").stdout == "bfloat16 [2]\n[-1.5, 1.2676506e+30]\n"


def test_a_header_from_python_2(echo):
    header = "{'shape': (1L, 2L), \"fortran_order\": False, 'descr': '|u1'}\n"
    assert echo(with_header(header, b"\x07\x08")).tolist() == [[7, 8]]


GOOD = saved(np.ones((2, 3), "f4"))
HEADER = "{{'descr': '<f4', 'fortran_order': True, 'shape': ({})}}"
BAD_FILES = {
    "is empty": b"",
    "truncated inside its header": GOOD[:40],
    "takes 24 bytes, and it has 23": GOOD[:-1],
    "more than one array": GOOD + GOOD,
    "not a .npy file": b"1,2\n3,4\n",
    "pickled": saved(np.array([{}, 1], object)),
    "structured": saved(np.zeros(2, [("a", "f4"), ("b", "i4")])),
    '"<c8" is not supported': saved(np.ones(2, "c8")),
    "int64 cannot hold the value 9223372036854775808 at [1,0]": saved(np.uint64([[1], [2**63]])),
    '"<U1" is not supported': saved(np.array(["a"])),
    'V1" is not supported': saved(np.ones(2, ml_dtypes.float8_e4m3fn)),
    "format is 4": GOOD[:6] + b"\x04" + GOOD[7:],
    "damaged": GOOD.replace(b"shape", b"sh\xffpe"),
    "negative": with_header(HEADER.format("-1, 4")),
    "overflows": with_header(HEADER.format("4294967296, 4294967296")),
    "takes 4000000000000 bytes": with_header(HEADER.format("1000000, 1000000")),
    "rank": with_header(HEADER.format("1," * 65)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(fanfold_command, tmp_path, cause):
    (tmp_path / "bad.npy").write_bytes(BAD_FILES[cause])
    error = fanfold_command("run", "neg", "bad.npy", "-o", "out.npy", status=1).stderr
    assert '"bad.npy"' in error
    assert cause in error
    assert os.listdir(tmp_path) == ["bad.npy"]


def test_pipes(fanfold_command):
    array = sample("i4", (300, 100))
    done = fanfold_command("run", "neg", "-", "-o", "-", input=saved(array), text=False)
    assert done.stdout == saved(-array)


def test_bfloat16_is_saved_as_float32(fanfold_command, tmp_path):
    done = fanfold_command("run", "cast", "[1.001,3]", "--dtype", "bfloat16", "-o", "y.npy")
    assert "float32" in done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.float32([1, 3]), strict=True)


def test_an_output_replaces_its_input_through_a_link_and_keeps_its_mode(fanfold_command, tmp_path):
    np.save(tmp_path / "x.npy", [1, 2])
    (tmp_path / "x.npy").chmod(0o600)
    (tmp_path / "link.npy").symlink_to("x.npy")
    fanfold_command("run", "neg", "link.npy", "-o", "link.npy")
    assert np.load(tmp_path / "x.npy").tolist() == [-1, -2]
    assert (tmp_path / "x.npy").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(tmp_path)) == ["link.npy", "x.npy"]


@pytest.mark.parametrize(
    ("second", "prefix", "cause"),
    [
        ("missing/b.npy", [], "No such file"),
        (".", [], "Is a directory"),
        ("./a.npy", [], "twice"),
        ("b.npy", ["prlimit", "--fsize=2000"], "File too large"),
    ],
)
def test_outputs_are_written_all_or_none(fanfold_command, tmp_path, second, prefix, cause):
    np.save(tmp_path / "s.npy", np.ones(1))
    np.save(tmp_path / "x.npy", np.ones(1000))
    (tmp_path / "a.npy").write_text("before")
    words = ["grad", "mul", "s.npy", "x.npy", "-o", "a.npy", "-o", second]
    assert cause in fanfold_command(*words, status=1, prefix=prefix).stderr
    assert (tmp_path / "a.npy").read_text() == "before"
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "s.npy", "x.npy"]
