"""The examples in docs/python-client.md run, in order."""

import re

import torch

from harness.server import ROOT


def test_the_examples_run(start_server):
    server = start_server()
    page = (ROOT / "docs" / "python-client.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    source = re.sub(r'connect\("unix:.*?"\)', "connect(server.unix)", source)
    source = re.sub(r'connect\(".*?"\)', "connect(server.tcp)", source)
    names = {"server": server}
    exec(source, names)
    assert names["ds"].tolist() == [8, 12, 16]
    torch.testing.assert_close(names["b"].grad, 4 / torch.ones(3).cosh() ** 2)
    assert (names["out"] == 3).all()
