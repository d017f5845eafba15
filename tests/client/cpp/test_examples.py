import json

from harness import tools


def test_backward_agrees_with_float64(server):
    done = tools.run("fanfold-example-backward", server.unix)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "correct" in done.stdout


def test_train_reaches_85_percent(server):
    done = tools.run("fanfold-example-train", server.unix, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["test_accuracy"] >= 0.85


def test_train_says_where_its_data_comes_from(server, tmp_path):
    done = tools.run("fanfold-example-train", server.tcp, "--data", tmp_path)
    assert done.returncode == 1
    assert "dataset-fashion-mnist" in done.stderr
