"""The client's side of resident tensors. The store's own rules are tested in tests/e2e."""

import numpy as np
import torch

import fanfold
from harness.checks import DTYPES, Code, assert_same, invalid, refused, sample


def test_put_and_get_every_dtype_and_size(each_client):
    for dtype in DTYPES:
        for shape in [(), (0, 2), (5,), (700, 900)]:
            x = sample(shape, dtype).T
            w = each_client.put("w", x)
            assert (w.name, w.dtype, w.shape) == ("w", dtype.name, x.shape)
            assert_same(each_client.get("w"), x)
    each_client.delete(w)
    assert each_client.list() == []


def test_get_fills_out(each_client):
    for size in (3, 1 << 20):
        each_client.put("w", sample(size))
        out = torch.nn.Parameter(torch.empty(size))
        assert each_client.get("w", out=out) is out
        assert_same(out.detach().numpy(), sample(size))
        with invalid("float32[1]"):
            each_client.get("w", out=np.empty(1, "f4"))


def test_a_handle_is_any_operand_or_input(client):
    w = client.put("w", np.float32([1, 2]))
    assert client.run("mul", w, w).tolist() == [1, 4]
    assert client.grad("mul", np.float32(3), w, upstream=w)[0] == 5

    p = fanfold.Program()
    loss = p.sum(p.input("x") * w + p.resident("w") ** 2)
    p.output(dw=p.grad(loss, [w])[0])
    assert client.run(p, inputs={"x": np.float32(0)})["dw"].tolist() == [2, 4]
    assert client.run(p, inputs={"x": client.put("x", np.float32(1))})["dw"].tolist() == [3, 5]


def test_a_handle_remembers_its_kind_but_yields_to_arrays(client):
    w = client.put("w", torch.ones(2, dtype=torch.bfloat16))
    assert client.get(w).dtype == client.run("neg", w).dtype == torch.bfloat16
    assert type(client.get("w")) is type(client.run("add", w, client.get("w"))) is np.ndarray


def test_updates_give_new_handles(client):
    w = client.put("w", np.int32([1]))
    after = client.run("assign_add", w, 1, if_version={w: w.version})
    assert after == client.handle("w") != w

    p = fanfold.Program()
    p.output(new=p.assign_sub(w, 5))
    results = client.run(p)
    assert results["new"] == [-3] and results.updated == {"w": client.handle("w")}


def test_a_mismatched_out_fails_before_any_update(each_client):
    w = each_client.put("w", np.int32([1]))
    p = fanfold.Program()
    p.output(new=p.assign_add(w, 1))
    with invalid("new", "[2]"):
        each_client.run(p, out={"new": np.empty(2, "i4")})
    assert each_client.list() == [w]


def test_handle_finds_exactly_the_name(client):
    names = ["\0", "a", "a\0", "a\U0010ffff", "a\U0010ffffz", "b", "ba", "\ud7ff", "\ue000"]
    handles = [client.put(name, np.int8(1)) for name in names]
    assert [client.handle(name) for name in names] == handles == client.list()
    for missing in ("", "aa", "c"):
        with refused(Code.NOT_FOUND):
            client.handle(missing)


def test_a_handle_from_another_namespace_is_refused(server, client, connect):
    w = client.put("w", np.float32(1))
    other = connect(server.tcp, namespace=client.namespace + "2")
    other.put("w", np.float32(2))
    for call in (lambda: other.run("neg", w), lambda: other.get(w), lambda: other.delete(w)):
        with invalid("namespace"):
            call()


def test_malformed_names_and_versions_are_named(client):
    w = client.put("w", np.float32(1))
    for call, word in [
        (lambda: client.put(b"w", 1), "bytes"),
        (lambda: client.get("\udc80"), "Unicode"),
        (lambda: client.put("v", w), "get it first"),
        (lambda: client.run("neg", w, if_version=3), "dict"),
        (lambda: client.run("neg", w, if_version={"w": -1}), "-1"),
        (lambda: client.run("assign", w, 1, out=np.empty((), "f4")), "out="),
    ]:
        with invalid(word):
            call()
