"""CSV and its kin, as spreadsheets, pandas and NumPy save them."""

import json

import numpy as np
import pytest

from harness.checks import assert_same, sample

TABLE = [[1234.5, -2], [0.25, 4]]

FORMS = {
    "clean": "1234.5,-2\n0.25,4\n",
    "Excel's UTF-8": "\ufeffpoids,höhe\r\n1234.5,-2\r\n0.25,4\r\n",
    "Excel's ANSI": "höhe,b\r\n1234.5,-2\r\n0.25,4".encode("cp1252"),
    "Excel's Unicode text": "a\tb\r\n1234.5\t-2\r\n0.25\t4\r\n".encode("utf-16"),
    "old Mac lines": "1234.5,-2\r0.25,4\r",
    "quoted": '"a, b","c\n""d"""\n"1234.5","-2"\n"0.25","4"\n',
    "thousands": '"1,234.50",-2.00\n0.25,4.00\n',
    "German": "a;b\n1.234,5;-2\n0,25;4\n",
    "French": "1\u202f234,5;\u22122\n0,25;4\n",
    "Swiss": "1'234.5;-2\n0.25;4\n",
    "quoted decimal commas": '"1234,5",-2\n"0,25",4\n',
    "sep line": "sep=;\n1234,5;-2\n0,25;4\n",
    "title and empty rows": "Run 7; final,,\n,,\na,b,\n1234.5,-2,\n\n0.25,4,\n,,\n,,\n",
    "starts at B2": ",,\n,a,b\n,1234.5,-2\n,0.25,4\n",
    "spaces after commas": "1234.5, -2\n 0.25,\t4 \n",
    "aligned": '# a 5" disk\n  1.2345E+03   -2\n  0.25         +4\n',
    "a heading after #": "#first,second\n1234.5,-2\n# 1,2\n0.25,4\n",
    "bars": "1234.5|-2\n0.25|4\n",
}

NOTED = {
    "pandas' index": (",a,b\n0,1234.5,-2\n1,0.25,4\n", "labels"),
    "pandas' defaults": (",0,1\n0,1234.5,-2\n1,0.25,4\n", "labels"),
    "R's row names": ('"","a","b"\n"x",1234.5,-2\n"y",0.25,4\n', "labels"),
    "R's write.table": ('"a" "b"\n"1" 1234.5 -2\n"2" 0.25 4\n', "labels"),
    "an empty row": ("1234.5,-2\n,\n0.25,4\n", "line 2"),
}


@pytest.fixture
def read(fanfold_command, tmp_path):
    """A table's values, and what was said of it."""

    def read(content, status=0):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        done = fanfold_command("run", "stop_gradient", "t.csv", "--json", status=status)
        return done.stdout and json.loads(done.stdout)["outputs"][0]["values"], done.stderr

    return read


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_result(read, form):
    assert read(FORMS[form]) == (TABLE, "")


@pytest.mark.parametrize("form", NOTED)
def test_what_is_skipped_is_said(read, form):
    content, word = NOTED[form]
    values, said = read(content)
    assert values == TABLE and word in said


def test_a_gap_in_a_single_column_is_pointed_out(read):
    values, said = read("x\r\n1.5\r\n\r\n2.5\r\n")
    assert values == [1.5, 2.5] and "before line 4" in said
    assert read("x\n\n1.5\n2.5\n\n") == ([1.5, 2.5], "")


def test_put_refuses_a_number_that_float32_would_make_infinite(fanfold_command, tmp_path):
    (tmp_path / "t.csv").write_text("1.5,2\n1e40,3\n")
    for value in ("t.csv", "1.5,1e40"):
        assert "float32" in fanfold_command("put", "t", value, status=1).stderr
        fanfold_command("put", "t", value, "--dtype", "float64")


def test_a_row_that_may_be_pandas_header_is_pointed_out(read):
    values, said = read("0,1\n0.5,1.5\n")
    assert values == [[0, 1], [0.5, 1.5]] and "header=False" in said


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("TRUE,FALSE\nFalse,true\n", [[True, False], [False, True]]),
        ("nan,inf\n-inf,NaN\n", [["nan", "inf"], ["-inf", "nan"]]),
        ("9007199254740993,1\n", [9007199254740993, 1]),
        ("my value\n1\n2\n", [1, 2]),
        ("1.125,2.375\n", [1.125, 2.375]),
        ("1,125;2,375\n", [1.125, 2.375]),
        ("7\n", 7),
    ],
)
def test_kinds_and_shapes(read, content, values):
    assert json.dumps(read(content)[0]) == json.dumps(values)


@pytest.mark.parametrize(
    "options",
    [{}, {"delimiter": ","}, {"delimiter": ";", "header": "a b\nc", "footer": "end"}],
    ids=str,
)
@pytest.mark.parametrize("shape", [(5,), (1, 3), (4, 3)], ids=str)
def test_savetxt_reads_as_loadtxt_does(fanfold_command, tmp_path, options, shape):
    np.savetxt(tmp_path / "t.csv", sample(shape, "f8"), **options)
    fanfold_command("put", "t", "t.csv", "--dtype", "float64")
    fanfold_command("get", "t", "-o", "t.npy")
    expected = np.loadtxt(tmp_path / "t.csv", delimiter=options.get("delimiter"))
    assert_same(np.load(tmp_path / "t.npy"), expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2\n3\n", "line 2, column 2: the value is missing"),
        (",2\n3,4\n", "line 1, column 1: the value is missing"),
        ("a,b\n1,\n2,\n", "line 2, column 2: the value is missing"),
        ("a,b\n,1\n,2\n", "line 2, column 1: the value is missing"),
        ('a\n1\n""\n2\n', "line 3, column 1: the value is missing"),
        ("1,x\n3,4\n", 'line 1, column 2: "x" is not a number'),
        ("NA\n1\n", '"NA" is not a number'),
        ("1,2\n#DIV/0!,4\n", 'line 2, column 1: "#DIV/0!"'),
        ("a;b\n1;2\n#WERT!;5\n3;4\n", 'line 3, column 1: "#WERT!"'),
        ("a;b\n#NV;5\n3;4\n", 'line 2, column 1: "#NV"'),
        ("a\n########\n3\n", "a comment starts with # and a space"),
        ("1,2\nTotal,2\n", 'line 2, column 1: "Total"'),
        ("5%,1\n", '"5%"'),
        ("2024-01-02,1\n", '"2024-01-02"'),
        ('"1,234",1\n', '"1,234" is ambiguous'),
        ("1.234;1\n", '"1.234" is ambiguous'),
        ("1,5;2.5\n", "mixes decimal marks"),
        ("value\n1,5\n2,5\n", "decimal comma"),
        ("1,TRUE\n", "mixes true or false"),
        ("1,99999999999999999999\n", "int64"),
        ("a,b\n", "holds no numbers"),
        ("", "empty"),
    ],
)
def test_what_is_not_clear_is_named(read, content, cause):
    _, said = read(content, status=1)
    assert '"t.csv"' in said and cause in said


def test_a_table_takes_the_other_operands_dtype_at_any_size(fanfold_command, tmp_path):
    np.save(tmp_path / "one.npy", np.float64(1))
    for rows in (2, 300):
        (tmp_path / "t.csv").write_text(("0.1," * 999 + "0.1\n") * rows)
        fanfold_command("run", "mul", "t.csv", "one.npy", "-o", "y.npy")
        assert_same(np.load(tmp_path / "y.npy"), np.full((rows, 1000), 0.1))
