import json
import shlex

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("add [[1,2],[3,4]] [10,20]", "int64 [2,2]\n[[11, 22],\n [13, 24]]"),
        ("add '( (1, 2,), )' '[ 1 2 ]'", "int64 [1,2]\n[[2, 4]]"),
        ("sub -3 -4", "int64 []\n1"),
        ("add 1,2 -1,-2", "int64 [2]\n[0, 0]"),
        ("neg '1,2,3\n4,5,6'", "int64 [2,3]\n[[-1, -2, -3],\n [-4, -5, -6]]"),
        ("neg '\n1 2,\r\n\r\n3 4,\r\n'", "int64 [2,2]\n[[-1, -2],\n [-3, -4]]"),
        ("neg '[1,2]\n'", "int64 [2]\n[-1, -2]"),
        ("neg '[1 2\n 3 4]'", "int64 [4]\n[-1, -2, -3, -4]"),
        ("neg '1\n2\n'", "int64 [2]\n[-1, -2]"),
        ("neg '1,\n'", "int64 [1]\n[-1]"),
        ("sub -.5 -inf", "float32 []\ninf"),
        ("neg [nan,Infinity,1e-7,0.1,+2]", "float32 [5]\n[nan, -inf, -1e-07, -0.1, -2.0]"),
        ("add -- 9007199254740993 -0", "int64 []\n9007199254740993"),
        ("logical_not [True,false]", "bool [2]\n[false, true]"),
        ("neg []", "int64 [0]\n[]"),
        ("sum [[1,2],[3,4]] --axes -1 --keepdims", "int64 [2,1]\n[[3],\n [7]]"),
        ("sum --keepdims [[1,2],[3,4]] --axes=-1,0", "int64 [1,1]\n[[10]]"),
        ("sum [1,2] --axes '' --keepdims=false", "int64 [2]\n[1, 2]"),
        ("sum [[1,2]] --attr axes=[0,1] --attr keepdims=true", "int64 [1,1]\n[[3]]"),
        ("broadcast_to 7 --shape '(1, 2)'", "int64 [1,2]\n[[7, 7]]"),
        ("ADD [-1.0] 0.5 --activation RELU", "float32 [1]\n[0.0]"),
        ("matmul [[1.0,2]] [[3.0,4]] --transpose-b", "float32 [1,1]\n[[11.0]]"),
        ("broadcast_gradient_args [2,1,5] [3,1]", "int64 [1]\n[1]\nint64 [2]\n[0, 2]"),
        ("broadcast_to 1 --shape 1001", "int64 [1001]\n[1, 1, 1, ..., 1, 1, 1]"),
    ],
)
def test_run_prints_its_result(fanfold_command, line, printed):
    assert fanfold_command("run", *shlex.split(line)).stdout == printed + "\n"


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("run frobnicate 1", 1, "frobnicate"),
        ("run add [1,2] [1,2,3]", 1, "[3]"),
        ("run neg 1 --axis 0", 1, "axis"),
        ("run cast 1 --dtype float8", 1, "float8"),
        ("run neg [[1,2],[3]]", 1, "different lengths"),
        ("run neg '1,2,3\n4,5'", 1, "different lengths, 3 and 2"),
        ("run broadcast_to 1 --shape '1,2\n3,4'", 1, "not a list of integers"),
        ("run neg [1,[2]]", 1, "mixes numbers and lists"),
        ("run neg [[],1]", 1, "mixes numbers and lists"),
        ("run neg [1,true]", 1, "mixes true or false"),
        ("run neg [1,2", 1, "closing ]"),
        ("run neg [1,,2]", 1, "missing"),
        ("run neg [1;2]", 1, '"1;2" is not a number'),
        ("run neg [1]x", 1, "unexpected"),
        ("run neg [9223372036854775808]", 1, "int64"),
        ("run neg [1e999]", 1, "float64"),
        ("run neg " + "[" * 5000, 1, "rank"),
        ("run neg missing.npy", 1, '"missing.npy": No such file'),
        ("run broadcast_to 1 --shape 2x3", 1, '"2x3"'),
        ("run broadcast_to 1 --shape -1,4", 1, "negative"),
        ("run neg 1 -o a.npy -o b.npy", 1, "-o is given 2 times"),
        ("run neg 1 --shap 1", 2, 'unknown flag "--shap"'),
        ("run neg 1 --timeout 5", 2, "duration"),
        ("run neg 1 --if-version w", 2, "NAME=VERSION"),
        ("run", 2, "op is required"),
        ("", 2, "subcommand"),
        ("nonsense", 2, "nonsense"),
        ("checkpoint", 1, "--state-dir"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_named(fanfold_command, tmp_path, line, status, cause):
    done = fanfold_command(*shlex.split(line), status=status)
    assert cause in done.stderr
    assert done.stdout == ""
    assert not any(tmp_path.iterdir())


def test_json_holds_every_element_exactly(fanfold_command, tmp_path):
    x = np.random.default_rng(1).standard_normal((40, 30)) * 10.0 ** np.arange(-15, 15)
    x[0, :3] = [np.nan, np.inf, -np.inf]
    np.save(tmp_path / "x.npy", x)
    (output,) = json.loads(fanfold_command("run", "neg", "x.npy", "--json").stdout)["outputs"]
    assert (output["dtype"], output["shape"]) == ("float64", [40, 30])
    assert output["values"][0][:3] == ["nan", "-inf", "inf"]
    np.testing.assert_array_equal(np.array(output["values"], dtype=object).astype(float), -x)


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_grad_writes_a_file_for_each_operand(fanfold_command, server, tmp_path, transport):
    random = np.random.default_rng(1)
    x, g, s = (random.standard_normal(shape) for shape in [(90, 4, 128), (90, 4, 128), (1, 128)])
    for name, array in {"x": x, "g": g, "s": s}.items():
        np.save(tmp_path / f"{name}.npy", array)
    line = "grad mul x.npy s.npy --upstream g.npy -o dx.npy -o ds.npy"
    fanfold_command("--target", getattr(server, transport), *line.split())
    np.testing.assert_array_equal(np.load(tmp_path / "dx.npy"), g * s)
    np.testing.assert_allclose(np.load(tmp_path / "ds.npy"), [(g * x).sum((0, 1))], atol=1e-11)


def test_an_operand_with_no_gradient(fanfold_command, tmp_path):
    np.save(tmp_path / "x.npy", [1.0, 2.0])
    words = ["grad", "where", "[true,false]", "x.npy", "x.npy", "--upstream", "-2"]
    assert fanfold_command(*words).stdout.startswith("no gradient\nfloat64 [2]\n[-2.0, 0.0]\n")
    assert json.loads(fanfold_command(*words, "--json").stdout)["outputs"][0] is None
    fanfold_command(*words, "-o", "a.npy", "-o", "b.npy")
    assert np.load(tmp_path / "b.npy").tolist() == [0, -2]
    done = fanfold_command(*words, "-o", "c.npy", "-o", "d.npy", "-o", "e.npy")
    assert '"c.npy" is not written' in done.stderr
    assert np.load(tmp_path / "e.npy").tolist() == [0, -2]


def test_integer_literals_have_no_gradients(fanfold_command):
    assert "2.0" in fanfold_command("grad", "mul", "2", "3", status=1).stderr


def test_a_file_named_like_a_number_is_ambiguous(fanfold_command, tmp_path):
    with open(tmp_path / "3", "wb") as file:
        np.save(file, 5)
    assert "./3" in fanfold_command("run", "neg", "3", status=1).stderr
    assert fanfold_command("run", "add", "./3", " 3").stdout == "int64 []\n8\n"


def test_resident_tensors(fanfold_command):
    def report(*words):
        return json.loads(fanfold_command(*words, "--json").stdout)

    odd = 'é "\x1b[31m\n'
    version = report("put", "w", "[1.0,2]")["version"]
    assert report("put", "w", "0", "--if-absent")["stored"] is False
    fanfold_command("put", odd, "[[1]]")
    fanfold_command("run", "assign_add", "@w", "1", "--if-version", f"w={version}")
    stale = fanfold_command("rm", "w", "--if-version", f"w={version}", status=1)
    assert "FAILED_PRECONDITION" in stale.stderr
    assert fanfold_command("get", "w").stdout == "float32 [2]\n[2.0, 3.0]\n"

    assert [(t["name"], t["shape"], t["bytes"]) for t in report("ls")] == [
        ("w", [2], 8),
        (odd, [1, 1], 8),
    ]
    table = fanfold_command("ls").stdout
    assert len(table.splitlines()) == 3
    assert "\x1b" not in table
    assert report("ls", "--namespace", "elsewhere") == []
    fanfold_command("rm", "w", odd)
    assert report("ls") == []
    fanfold_command("put", "after", "1")
    assert "NOT_FOUND" in fanfold_command("rm", "w", "after", status=1).stderr
    assert report("ls") == []


def test_checkpoint(fanfold_command, start_server, tmp_path):
    target = ["--target", start_server("--state-dir", tmp_path / "state").tcp]
    fanfold_command("put", "w", "[1,2]", *target)
    assert json.loads(fanfold_command("checkpoint", "--json", *target).stdout)["tensors"] == 1


def test_info_and_health(fanfold_command):
    info = json.loads(fanfold_command("info", "--json").stdout)
    assert f"{info['instruction_set']}\n" in fanfold_command("info").stdout
    assert fanfold_command("health").stdout == "SERVING\n"
    assert json.loads(fanfold_command("--json", "health").stdout) == {"status": "SERVING"}

    usage = fanfold_command("run", "--help").stdout
    attributes = {attribute for op in info["ops"] for attribute in op["attributes"]}
    assert "keepdims" in attributes
    assert [name for name in attributes if f"--{name}" not in usage] == []


@pytest.mark.parametrize("line", ["health", "info", "ls", "run neg 1 -o y.npy"])
def test_no_server(fanfold_command, new_unix_target, tmp_path, line):
    target = new_unix_target()
    done = fanfold_command(*line.split(), "--target", target, status=1)
    assert f"UNAVAILABLE: no Fanfold server answers at {target}" in done.stderr
    assert not any(tmp_path.iterdir())


def test_help_describes_every_op_of_the_server_without_asking_it(fanfold_command):
    def described(*words):
        return fanfold_command("help", *words, "--target=unix:/nowhere").stdout

    ops = [
        op
        for op in json.loads(fanfold_command("info", "--json").stdout)["ops"]
        if op["name"] != "grad"
    ]
    assert {op["name"] for op in ops} <= set(described().split())
    for op in ops:
        text = described(op["name"].upper())
        assert text.startswith(f"{op['name']}({', '.join(op['operands'])})\n")
        assert ", ".join(op["attributes"]) in text
    assert "keepdims to false" in described("sum") and "--upstream" in described("grad")
    assert 'unknown op "sofmax"' in fanfold_command("help", "sofmax", status=1).stderr


def test_zeros_are_made_on_the_server_and_a_split_prints_each_piece(fanfold_command):
    fanfold_command("put", "z", "--zeros", "3", "--dtype", "int8")
    assert (
        fanfold_command("run", "split", "@z", "--sizes", "1,2").stdout
        == "int8 [1]\n[0]\nint8 [2]\n[0, 0]\n"
    )
