import json
import subprocess

from harness.server import PATIENCE


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_backward_agrees_with_float64(bin_dir, server):
    done = run(bin_dir / "fanfold-example-backward", server.unix)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "correct" in done.stdout


def test_train_reaches_85_percent(bin_dir, server):
    done = run(bin_dir / "fanfold-example-train", server.unix, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["test_accuracy"] >= 0.85


def test_train_says_where_its_data_comes_from(bin_dir, server, tmp_path):
    done = run(bin_dir / "fanfold-example-train", server.tcp, "--data", tmp_path)
    assert done.returncode == 1
    assert "dataset-fashion-mnist" in done.stderr
