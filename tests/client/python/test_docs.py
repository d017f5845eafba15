"""The examples in docs/python-client.md, docs/rounds.md and docs/elastic.md run, in order."""

import re

import torch

from harness.rounds import together
from harness.server import ROOT


def examples_in(page):
    text = (ROOT / "docs" / page).read_text()
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def test_the_examples_run(start_server):
    server = start_server()
    source = examples_in("python-client.md")
    source = re.sub(r'connect\("unix:.*?"\)', "connect(server.unix)", source)
    source = re.sub(r'connect\(".*?"\)', "connect(server.tcp)", source)
    names = {"server": server}
    exec(source, names)
    assert names["ds"].tolist() == [8, 12, 16]
    torch.testing.assert_close(names["b"].grad, 4 / torch.ones(3).cosh() ** 2)
    assert (names["out"] == 3).all()


def test_the_examples_of_rounds_run(start_server, monkeypatch):
    monkeypatch.setenv("FANFOLD_TARGET", start_server().tcp)
    names = {"rank": 0, "world_size": 1}
    exec(examples_in("rounds.md"), names)
    assert names["losses"].tolist() == [0.25] and names["mean"]["b"].tolist() == [1, 1]


def test_the_examples_of_elastic_jobs_run(start_server, monkeypatch):
    monkeypatch.setenv("FANFOLD_TARGET", start_server().tcp)
    diloco, the_rest = examples_in("elastic.md").split("import numpy")
    names = {}
    exec(diloco, names)
    digits = torch.arange(10)
    assert names["model"](digits).argmax(1).tolist() == ((digits + 1) % 10).tolist()
    exec("import numpy" + the_rest, names)
    assert names["mean"]["b"].tolist() == [1, 1] and names["step"] == 10
    assert all((part == -0.5).all() for part in names["parts"].values())


def test_the_ring_of_sends_runs(start_server, connect):
    (source,) = re.findall(
        r'with client.join\("ring".*?result\(\)', examples_in("rounds.md"), re.DOTALL
    )
    client = connect(start_server().tcp)
    ranks = [{"client": client, "rank": rank, "world_size": 3} for rank in range(3)]
    together(ranks, lambda names: exec(source, names))
    assert [names["neighbour"]["rank"] for names in ranks] == [2, 0, 1]
