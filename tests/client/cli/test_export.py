"""`fanfold export`."""

import json
import threading

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import fanfold.torch
from harness.rounds import assert_equal, begin, noise
from harness.server import PATIENCE

ALONE = {"world_size": 1, "min_workers": 1}


@pytest.fixture
def export(fanfold_command, client, tmp_path):
    """Exports a job of `client`, and returns the file's tensors."""

    def export(job):
        fanfold_command("export", job, "-o", "m.safetensors", f"--namespace={client.namespace}")
        return dict(sorted(safetensors.numpy.load_file(tmp_path / "m.safetensors").items()))

    return export


def test_fragments_on_two_servers_become_one_state_dict(
    fanfold_command, start_server, connect, tmp_path
):
    servers = [start_server() for _ in range(2)]
    both = f"{servers[0].tcp},{servers[1].unix}"
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.BatchNorm1d(600)).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        connect(both).join("a/b%", **ALONE) as job,
        fanfold.torch.DiLoCo(job, model, optimizer, sync_every=3, fragments=3),
    ):
        for _ in range(7):
            model(torch.randn(4, 600).bfloat16())[0].sum().backward()
            optimizer.step()

    words = "export", "a/b%", "-o", "m.safetensors", "--namespace", ""
    assert fanfold_command(*words, f"--target={both}").stdout == "7 tensors, at step 2 to 3\n"
    exported = safetensors.torch.load_file(tmp_path / "m.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()), rtol=0, atol=0)
    report = json.loads(fanfold_command(*words, f"--target={both}", "--json").stdout)
    assert report == {"tensors": 7, "steps": {"0": 3, "1": 2, "2": 2}}

    for targets, cause in [
        (servers[1].tcp, "2 servers"),
        (f"{servers[0].tcp},{servers[0].unix}", "both"),
    ]:
        assert cause in fanfold_command(*words, f"--target={targets}", status=1).stderr


def test_it_has_the_weights_of_one_step_while_the_job_runs(client, export):
    job, done = client.join("job", **ALONE), threading.Event()
    ones = {f"w{i}": np.ones(2000, "f4") for i in range(50)}
    job.init(ones)

    def train():
        step = 0
        while not done.is_set():
            step, _ = job.step(ones, key=step, update=fanfold.SGD(lr=1))

    training = begin(train)
    try:
        exports = [export("job") for _ in range(5)]
    finally:
        done.set()
    training.result(PATIENCE)
    assert all(len(np.unique(list(each.values()))) == 1 for each in exports)
    assert exports[-1]["w0"][0] < exports[0]["w0"][0]


def test_names_that_are_missing_or_taken_twice(client, export):
    x, y = noise(3, "f4", 0), noise(2, "i8", 1)
    client.join("lone", **ALONE).init(x)
    assert_equal(export("lone"), {"weights": x})
    job = client.join("parted", **ALONE)
    job.init(x, fragment="bias")
    job.init({"w": x, "n": y}, fragment="encoder")
    assert_equal(export("parted"), {"bias": x, "n": y, "w": x})
    job.init({"w": y}, fragment="decoder")
    assert_equal(export("parted"), {"bias": x, "decoder/w": y, "encoder/n": y, "encoder/w": x})


def test_a_model_with_very_many_tensors(client, export):
    count = 20_000
    client.join("job", **ALONE).init({f"w{i}": np.float32([i]) for i in range(count)})
    assert len(export("job")) == count


def test_mistakes_write_nothing(fanfold_command, tmp_path):
    for words, cause in [
        (["missing", "-o", "m.safetensors"], 'no job called "missing" has weights'),
        (["job"], "needs one -o"),
        (["job", "-o", "m.csv"], ".safetensors"),
        (["job", "-o", "nowhere/m.safetensors"], "cannot write"),
        (["-o", "m.safetensors"], "one job"),
    ]:
        assert cause in fanfold_command("export", *words, status=1).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("lost", "status"), [(0, 1), (1, 0)])
def test_a_server_that_has_lost_its_fragments_is_pointed_out(
    fanfold_command, start_server, connect, lost, status
):
    targets = [start_server().tcp for _ in range(2)]
    job = connect(targets, namespace="ours").join("job", **ALONE)
    for fragment in "01":
        job.init(np.ones(1), fragment=fragment)
    connect(targets[lost], namespace="ours").abort("job", remove_weights=True)
    words = "export", "job", "-o", "m.npz", "--namespace=ours", f"--target={','.join(targets)}"
    done = fanfold_command(*words, status=status)
    assert f"server {lost + 1} of the workers' 2 has no fragment" in done.stderr
