"""`fanfold put --all` and Python's put_all read the same files alike."""

import warnings

import numpy as np
import pytest
import torch

import fanfold
from harness import files, tools
from harness.checks import Code, assert_same, invalid, refused, sample


@pytest.fixture(params=["python", "fanfold"])
def put_all(request, server):
    """Puts a file into a client's namespace. Gives whether that worked, and what was said."""

    def in_python(client, path):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                client.put_all(path)
            except fanfold.Error as error:
                return False, str(error)
        return True, "".join(str(w.message) for w in caught if w.category is UserWarning)

    def in_the_tool(client, path):
        flags = [f"--target={server.tcp}", f"--namespace={client.namespace}"]
        done = tools.run("fanfold", "put", "--all", path, *flags)
        assert done.returncode in (0, 1), done.stderr
        return done.returncode == 0, done.stderr

    return in_python if request.param == "python" else in_the_tool


@pytest.mark.parametrize("name", files.WRITERS)
def test_every_tensor_of_a_file_is_stored(put_all, client, tmp_path, name):
    model = files.model()
    (tmp_path / name).write_bytes(files.WRITERS[name](model))
    assert put_all(client, tmp_path / name) == (True, "")
    assert [handle.name for handle in client.list()] == sorted(model)
    for key, array in model.items():
        assert_same(client.get(key), files.widened(array))


def test_an_npz_in_fortran_order_and_big_endian(put_all, client, tmp_path):
    w = sample((3, 4))
    np.savez(tmp_path / "m.npz", w=np.asfortranarray(w.astype(">f4")))
    assert put_all(client, tmp_path / "m.npz") == (True, "")
    assert_same(client.get("w"), w)


@pytest.mark.parametrize("name", files.DAMAGED)
def test_a_bad_file_is_named_and_stores_nothing(put_all, client, tmp_path, name):
    content, cause = files.DAMAGED[name]
    (tmp_path / name).write_bytes(content)
    worked, message = put_all(client, tmp_path / name)
    assert not worked and "INVALID_ARGUMENT" in message
    assert name in message and cause in message.partition(name)[2]
    assert client.list() == []


def test_a_missing_file_is_named(put_all, client):
    worked, message = put_all(client, "absent.npz")
    assert not worked and "absent.npz" in message and "No such file" in message


def test_a_checkpoint_gives_its_only_namespace(put_all, client, start_server, connect, tmp_path):
    path = files.write_checkpoint(start_server, connect, tmp_path, ["50%/x"])
    assert put_all(client, path) == (True, "")
    assert [handle.name for handle in client.list()] == ["a/empty", "w"]

    data = path.read_bytes()
    (tmp_path / "flipped").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    worked, message = put_all(client, tmp_path / "flipped")
    assert not worked and "checksum" in message


def test_a_checkpoint_of_several_namespaces_gives_the_clients(
    put_all, client, server, start_server, connect, tmp_path
):
    path = files.write_checkpoint(start_server, connect, tmp_path, ["", client.namespace, "é"])
    worked, message = put_all(client, path)
    assert worked and "left out 4 tensor" in message
    assert client.get("w").tolist() == [1, 1]
    worked, message = put_all(connect(server.tcp, namespace=client.namespace + "2"), path)
    assert not worked and client.namespace in message


def test_python_takes_a_dict(client):
    state = torch.nn.BatchNorm1d(3).state_dict()
    handles = client.put_all(state)
    assert list(handles) == list(state)
    torch.testing.assert_close({name: client.get(h) for name, h in handles.items()}, dict(state))
    again = client.put_all({"bias": [7.0], "new": 2}, if_absent=True)
    assert again["bias"] == handles["bias"] and client.get("new") == 2


def test_python_checks_a_whole_dict_first(client):
    for tensors, words in [
        ({"a": 1, "b": "text"}, ["'b'", "str"]),
        ({"a": 1, 2: 1}, ["name"]),
        ({"a": 1, "": 1}, ["name"]),
        ([np.ones(1)], ["dict", "list"]),
    ]:
        with invalid(*words):
            client.put_all(tensors)
    assert client.list() == []


def test_the_tensor_that_a_server_refuses_is_named(start_server, connect):
    client = connect(start_server("--memory-limit=16MiB").tcp)
    with refused(Code.RESOURCE_EXHAUSTED, "'large'", "after 1 of 2"):
        client.put_all({"small": 1, "large": np.zeros(32 << 20, "i1")})
    assert client.get("small") == 1
