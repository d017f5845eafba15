"""The plain loop of docs/elastic.md, whose model has BatchNorm and tied weights."""

import copy
import re

import torch

from harness.rounds import together
from harness.server import ROOT


def the_loop():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/elastic.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if "job.step(deltas" in block)
    return block


def run(source):
    names = {}
    exec(source, names)
    return names["model"]


def assert_trained(model):
    state = model.state_dict()
    assert all(x.isfinite().all() for x in state.values())
    assert (state["2.running_var"] > 0).all() and state["2.num_batches_tracked"] == 200
    digits = torch.arange(10)
    assert (model.eval()(digits).argmax(1) == (digits + 1) % 10).all()


def test_alone_it_runs_as_shown_and_follows_pytorch(start_server, connect, monkeypatch):
    server = start_server()
    monkeypatch.setenv("FANFOLD_TARGET", server.tcp)
    torch.manual_seed(0)
    model = run(the_loop())
    assert_trained(model)
    client = connect(server.tcp)
    assert (client.get("plain/weights/0.weight") == client.get("plain/weights/3.weight")).all()

    # The same training, with an outer optimizer of PyTorch's over the parameters alone.
    torch.manual_seed(0)
    names = {}
    exec(the_loop().partition("\nwith ")[0], names)
    local, inner = names["model"], names["inner"]
    shared = copy.deepcopy(local)
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(10):
        for digits in torch.randint(10, (20, 64)):
            inner.zero_grad()
            torch.nn.functional.cross_entropy(local(digits), (digits + 1) % 10).backward()
            inner.step()
        with torch.no_grad():
            for ours, theirs in zip(shared.parameters(), local.parameters(), strict=True):
                ours.grad = ours - theirs
            outer.step()
            for ours, theirs in zip(shared.parameters(), local.parameters(), strict=True):
                theirs.copy_(ours)
    torch.testing.assert_close(model.state_dict(), local.state_dict(), rtol=1e-3, atol=1e-3)


def test_a_worker_that_falls_far_behind_catches_up(start_server, monkeypatch):
    monkeypatch.setenv("FANFOLD_TARGET", start_server().tcp)
    source, ahead = the_loop().replace("straggler_wait=30", "straggler_wait=0"), []
    train = "    while step < 10:\n"
    assert train in source
    # Another worker does the whole run once this one has read the weights of step 0.
    names = {"overtake": lambda: ahead.append(run(source))}
    torch.manual_seed(0)
    exec(source.replace(train, "    overtake()\n" + train), names)
    torch.testing.assert_close(names["model"].state_dict(), ahead[0].state_dict(), rtol=0, atol=0)


def test_two_workers_that_start_apart_end_with_one_model(start_server, monkeypatch):
    monkeypatch.setenv("FANFOLD_TARGET", start_server().tcp)
    source = the_loop().replace("min_workers=1,", "min_workers=2,")
    assert source != the_loop()
    torch.manual_seed(0)
    first, second = together([source] * 2, run)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert_trained(first)
