"""Every dtype, layout and framework arrives intact, by each way that a tensor can travel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from harness.checks import DTYPES, assert_same, invalid, sample

# Inside the call; in one chunk or staged; in several chunks.
SIZES = [(6, 10), (300, 500), (1100, 2100)]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "stride 0": lambda a: np.broadcast_to(a[0], a.shape),
    "one long strided row": lambda a: a.reshape(1, -1)[:, ::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda a: a.astype(">f4"),
    "big-endian and transposed": lambda a: a.astype(">f4").T,
}


def echo(client, x):
    return client.run("stop_gradient", x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_at_every_size(each_client, dtype):
    for shape in [(), (0,), (3, 0, 2), *SIZES]:
        x = sample(shape, dtype)
        y = echo(each_client, x)
        assert_same(y, x)
        assert y.flags.writeable and y.flags.c_contiguous and y.flags.aligned


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_at_every_size(each_client, layout):
    for shape in SIZES:
        x = LAYOUTS[layout](sample(shape))
        assert_same(echo(each_client, x), np.ascontiguousarray(x, "<f4"))


def test_many_operands_that_together_exceed_a_message(each_client):
    terms = [sample(15_000, "int32", seed) for seed in range(400)]
    assert_same(each_client.run("add_n", *terms), np.sum(terms, axis=0, dtype="int32"))


def test_numpy_scalars_keep_their_dtype(client):
    assert_same(client.run("neg", np.float64(0.1)), np.float64(-0.1))
    assert_same(client.run("neg", np.array(7, ">i4")), np.int32(-7))


@pytest.mark.parametrize("name", [dtype.name for dtype in DTYPES])
def test_torch_tensors_come_back_as_tensors(each_client, name):
    for shape in SIZES[:2]:
        x = torch.from_numpy(sample(shape, "uint8")).to(getattr(torch, name))
        for view in (x, x.T, x[0].expand(x.shape), x[1, 2], x[:0]):
            y = echo(each_client, view)
            assert y.dtype == x.dtype and torch.equal(y, view)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_require_grad_are_read_as_they_are(client, dtype):
    x = torch.nn.Parameter(torch.tensor([1.5, -2.0], dtype=dtype))
    for operand, expected in [(x, [3, -4]), (x * 2, [6, -8])]:
        y = client.run("mul", operand, 2)
        assert y.tolist() == expected and not y.requires_grad


def test_a_lazily_negated_tensor_is_resolved(client):
    x = torch.tensor([1 + 2j]).conj().imag
    assert x.is_neg() and echo(client, x).tolist() == [-2]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32, jnp.bool_])
def test_jax_arrays_come_back_as_jax_arrays(each_client, dtype):
    for shape in [(), *SIZES[::2]]:
        x = sample(shape, dtype)
        y = echo(each_client, jnp.asarray(x))
        assert isinstance(y, jax.Array)
        echo(each_client, sample(shape, dtype, seed=1))  # It must not reuse y's buffer.
        assert_same(np.asarray(y), x)


def test_a_framework_operand_decides_the_kind_of_a_mixed_call(client):
    assert isinstance(client.run("add", np.float32([1]), torch.ones(1)), torch.Tensor)
    assert isinstance(client.grad("neg", np.float32([1]), upstream=jnp.ones(1))[0], jax.Array)


def test_plain_numbers_and_lists_take_the_other_operands_dtype(client):
    assert_same(client.run("add", np.float64([1]), 0.1), np.float64([1.1]))
    assert_same(client.run("add", np.int8([1, 2]), [[1], [2]]), np.int8([[2, 3], [3, 4]]))
    assert_same(client.run("add", np.int64(0), 2**63 - 1), np.int64(2**63 - 1))
    assert_same(client.run("mul", np.float64(1), 10**30), np.float64(1e30))
    assert_same(client.run("logical_not", (True, False)), [False, True])
    assert_same(client.run("neg", range(3)), np.int64([0, -1, -2]))
    assert_same(client.run("neg", []), np.int64([]))
    for too_much in (300, 0.5, 2**63):
        with invalid("int8"):
            client.run("add", np.int8([1]), too_much)


@pytest.mark.parametrize(
    ("operand", "words"),
    [
        (np.int16([1]), "int16"),
        (np.complex64([1]), "complex64"),
        (np.array(["a"]), "not supported"),
        (torch.zeros(1, dtype=torch.float8_e5m2), "float8_e5m2"),
        (torch.zeros(1, device="meta"), "meta"),
        (torch.zeros(2).to_sparse(), "sparse"),
        (np.ma.array([1.0], mask=[True]), "mask"),
        ([[1, 2], [3]], "rectangular"),
        ([1, None], "real numbers"),
        (["1"], "real numbers"),
        ([np.ones(2), np.ones(2)], "list of arrays"),
        ("w", "str"),
        (None, "NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_sent_is_named(client, operand, words):
    with invalid("operand1", words):
        client.run("add", 1.0, operand)


def test_a_traced_jax_array_is_named(client):
    with invalid("traced"):
        jax.jit(lambda x: client.run("neg", x))(jnp.ones(1))
