"""A file's name chooses the format that is written, and any format can be an operand."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from harness import files
from harness.checks import DTYPES, assert_same, sample

READERS = {
    "npy": np.load,
    "npz": lambda path: np.load(path)["y"],
    "safetensors": lambda path: safetensors.numpy.load_file(path)["y"],
    "csv": lambda path: np.loadtxt(path, "f4", delimiter=","),
    "tsv": lambda path: np.loadtxt(path, "f4", delimiter="\t"),
    "json": lambda path: np.float32(json.loads(path.read_text())["outputs"][0]["values"]),
}


@pytest.mark.parametrize("ending", [*READERS, "NPZ"])
def test_the_ending_names_the_format(fanfold_command, tmp_path, ending):
    x = sample((4, 3)) ** 9
    x[0] = [np.inf, -np.inf, -0.0]
    np.save(tmp_path / "x.npy", x)
    fanfold_command("run", "neg", "x.npy", "-o", f"y.{ending}")
    assert_same(READERS[ending.lower()](tmp_path / f"y.{ending}"), -x)
    fanfold_command("run", "neg", f"y.{ending}", "-o", "back.npy")
    assert_same(np.load(tmp_path / "back.npy"), x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (2, 0, 3), (2, 1, 3)], ids=str)
def test_every_dtype_survives_the_formats_that_have_dtypes(fanfold_command, tmp_path, dtype, shape):
    x = sample(shape, dtype)
    np.save(tmp_path / "x.npy", x)
    fanfold_command("run", "stop_gradient", "x.npy", "-o", "x.json")
    fanfold_command("put", "a/w", "x.json")
    fanfold_command("get", "a/w", "-o", "w.safetensors")
    assert_same(files.load_safetensors(tmp_path / "w.safetensors")["a/w"], x)
    fanfold_command("get", "a/w", "-o", "w.npz")
    wide = x.astype("f4") if dtype == ml_dtypes.bfloat16 else x
    assert_same(np.load(tmp_path / "w.npz")["a/w"], wide)


@pytest.mark.parametrize("name", ["y.pt", "y.H5", "y.parquet", "y.xlsx", "y.txt", "y.npy.gz"])
def test_another_tools_ending_is_refused_before_the_work(fanfold_command, tmp_path, name):
    fanfold_command("put", "w", "1.0")
    error = fanfold_command("run", "assign_add", "@w", "1", "-o", name, status=1).stderr
    assert f'"{name}"' in error and ".safetensors" in error
    assert fanfold_command("get", "w").stdout == "float32 []\n1.0\n"
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["y", "y.tmp", "y.0", "a.csv/y"])
def test_a_name_of_no_format_gets_npy(fanfold_command, tmp_path, name):
    (tmp_path / "a.csv").mkdir()
    fanfold_command("run", "neg", "[1,2]", "-o", name)
    assert np.load(tmp_path / name).tolist() == [-1, -2]


def test_a_file_is_read_by_its_content(fanfold_command, tmp_path):
    with open(tmp_path / "x.csv", "wb") as file:
        np.save(file, [1, 2])
    assert fanfold_command("run", "neg", "x.csv").stdout == "int64 [2]\n[-1, -2]\n"
    assert "is not a .npy, .npz" in fanfold_command("run", "neg", "/dev/zero", status=1).stderr


def test_one_container_takes_all_results(fanfold_command, tmp_path):
    words = ["grad", "where", "[true,false]", "[1.0,2]", "[3.0,4]", "-o"]
    for name in ("g.npz", "g.safetensors", "g.json"):
        fanfold_command(*words, name)
    for loaded in np.load(tmp_path / "g.npz"), files.load_safetensors(tmp_path / "g.safetensors"):
        assert {k: v.tolist() for k, v in loaded.items()} == {"dx1": [1, 0], "dx2": [0, 1]}
    assert (tmp_path / "g.json").read_text() == fanfold_command(*words[:-1], "--json").stdout
    assert fanfold_command("run", "neg", "g.json:2").stdout == "float32 [2]\n[-0.0, -1.0]\n"
    assert "-o is given 1 times" in fanfold_command(*words, "g.csv", status=1).stderr


def test_what_a_table_cannot_keep_is_said(fanfold_command, tmp_path):
    error = fanfold_command("run", "neg", "[[[1,2]]]", "-o", "y.csv", status=1).stderr
    assert '"y.csv"' in error and "[1,1,2]" in error and os.listdir(tmp_path) == []
    assert "[2,1]" in fanfold_command("run", "neg", "[[1],[2]]", "-o", "y.csv").stderr
    assert fanfold_command("run", "less", "[1,3]", "2", "-o", "y.csv").stderr == ""
    assert (tmp_path / "y.csv").read_text() == "1\n0\n"


@pytest.mark.parametrize("name", files.WRITERS)
def test_a_name_picks_among_several(fanfold_command, tmp_path, name):
    path = f"1 (a:b) {name}"
    content = files.WRITERS[name](
        {"k:0": np.uint16([1, 65535]), "k": np.array(2, "i4"), "c": np.ones(1)}
    )
    (tmp_path / path).write_bytes(content)
    printed = "int32 [2]\n[3, 65537]\n"
    assert fanfold_command("run", "add", f"{path}:k:0", f"{path}:k").stdout == printed
    piped = fanfold_command("run", "add", "-:k:0", "2", input=content, text=False)
    assert piped.stdout.decode() == printed
    for operand, cause in [(path, "write FILE:NAME"), (f"{path}:x", 'no tensor "x"')]:
        error = fanfold_command("run", "neg", operand, status=1).stderr
        assert path in error and cause in error and '"k:0"' in error


def test_a_tensor_that_cannot_be_read_does_not_spoil_the_others(fanfold_command, tmp_path):
    for name in ("float8.safetensors", "pickled.npz"):
        (tmp_path / name).write_bytes(files.DAMAGED[name][0])
        fanfold_command("run", "neg", f"{name}:a")
        assert f"{name}:w" in fanfold_command("run", "neg", f"{name}:w", status=1).stderr


def test_the_servers_own_checkpoint(fanfold_command, start_server, connect, tmp_path):
    path = files.write_checkpoint(start_server, connect, tmp_path, ["", "team"])
    for name, name_space, value in [
        ("/w", "x", 0),
        ("team/w", "x", 1),
        ("w", "", 0),
        ("w", "team", 1),
    ]:
        done = fanfold_command("run", "abs", f"{path}:{name}", "--namespace", name_space)
        assert done.stdout == f"float32 [2]\n[{value}.0, {value}.0]\n"
    assert "--namespace" in fanfold_command("run", "abs", f"{path}:w", status=1).stderr


def test_json_goes_through_a_pipe(fanfold_command):
    first = fanfold_command("run", "neg", "[9007199254740993,-1]", "--json").stdout
    assert fanfold_command("run", "neg", "-", input=first).stdout.endswith(
        "[9007199254740993, -1]\n"
    )
    listed = json.dumps([[1.5, float("nan")]], indent=2)
    assert (
        fanfold_command("run", "abs", "-", input=listed).stdout == "float32 [1,2]\n[[1.5, nan]]\n"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"dtype":"int8","shape":[1],"values":[1]', "not valid JSON"),
        ('{"dtype":"int8","shape":[1099511627776],"values":[1]}', "do not have the shape"),
        ('{"dtype":"int8","shape":[-1],"values":[]}', "negative"),
        ('{"dtype":"int8","shape":[1],"values":[128]}', "int8 cannot hold the value 128 at [0]"),
        ('{"dtype":"int8","shape":[1],"values":[1.5]}', "not an integer"),
        ('{"dtype":"float32","shape":[1],"values":[null]}', "not a number"),
        ('{"dtype":"float8","shape":[],"values":1}', "float8"),
        ('{"w":[1]}', '"dtype", "shape" and "values"'),
        ('{"outputs":[null]}', "holds no tensor"),
        ('{"outputs":[' + "[" * 100_000 + "]" * 100_000 + "]}", '"dtype"'),
    ],
    ids=lambda text: text[:50],
)
def test_bad_json_is_named(fanfold_command, tmp_path, text, cause):
    (tmp_path / "x.json").write_text(text)
    error = fanfold_command("run", "neg", "x.json", status=1).stderr
    assert '"x.json"' in error and cause in error


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_put_converts_as_numpy_does(fanfold_command, tmp_path, dtype):
    x = sample(50, dtype).astype("f8") * (1.001 if "float" in dtype.name else 1)
    np.save(tmp_path / "x.npy", x)
    for operand in ("x.npy", str(x.tolist())):
        fanfold_command("put", "w", operand, "--dtype", dtype.name)
        fanfold_command("get", "w", "-o", "w.safetensors")
        assert_same(files.load_safetensors(tmp_path / "w.safetensors")["w"], x.astype(dtype))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("w [1,2.5] --dtype int32", "int32 cannot hold the value 2.5 at [1]"),
        ("w [[1],[-1]] --dtype uint8", "uint8 cannot hold the value -1 at [1,0]"),
        ("w nan --dtype int64", "cannot hold the value nan"),
        ("w 1e19 --dtype int64", "cannot hold the value 1e+19"),
        ("w 70000 --dtype float16", "float16 cannot hold the value 70000"),
        ("w 2 --dtype bool", "bool cannot hold the value 2"),
        ("w 1 --dtype float8", "float8"),
        ("w @v --dtype int8", "--dtype"),
        ("--all w m.npz", "no name"),
        ("--all m.npz --if-version w=1", "--if-version"),
    ],
)
def test_put_refuses_what_it_cannot_keep(fanfold_command, line, cause):
    assert cause in fanfold_command("put", *line.split(), status=1).stderr
    assert fanfold_command("ls", "--json").stdout == "[]\n"


def test_put_all_converts_only_its_kind_and_can_keep_what_exists(fanfold_command, tmp_path):
    np.savez(tmp_path / "m.npz", b=np.ones(2), count=np.int64(1001), w=np.ones(2))
    fanfold_command("put", "b", "1")
    words = ["put", "--all", "m.npz", "--dtype", "bfloat16", "--if-absent", "--json"]
    report = json.loads(fanfold_command(*words).stdout)
    assert [(t["name"], t["dtype"], t["stored"]) for t in report] == [
        ("b", "int64", False),
        ("count", "int64", True),
        ("w", "bfloat16", True),
    ]
