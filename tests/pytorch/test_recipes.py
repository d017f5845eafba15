"""The scripts of docs/pytorch.md run as written, and end on the weights that Gloo gives."""

import subprocess
import sys

import pytest
import torch

from harness.server import Server, reserved_port
from pytorch import ranks, recipes

HEADINGS = [heading for heading, backend, _ in recipes.runs() if backend == "fanfold"]
SHARDED = ["FSDP2", "Distributed checkpoints"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Gives each rank's weights for a heading and a back end."""
    server, folder = Server(), tmp_path_factory.mktemp("recipes")
    env = ranks.rank_environment(FANFOLD_TARGET=server.tcp)
    with reserved_port() as port:
        command = [sys.executable, "-m", "pytorch.recipes", folder, str(port)]
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=280)
    server.kill()
    assert done.returncode == 0, done.stderr[-6000:]
    return lambda heading, backend: [
        torch.load(folder / f"{heading} on {backend}/{rank}.pt") for rank in range(2)
    ]


def test_the_page_has_them_all():
    assert len(HEADINGS) == 7 and {"DDP", *SHARDED, "accelerate", "Lightning"} < set(HEADINGS)


@pytest.mark.parametrize("heading", HEADINGS)
def test_a_recipe(weights, heading):
    first, second = weights(heading, "fanfold")
    # The ranks see different data, so only collectives can make their weights equal.
    assert all(map(torch.equal, first, second)) == (heading not in SHARDED)
    if '"fanfold"' in recipes.scripts()[heading]:
        torch.testing.assert_close([first, second], weights(heading, "gloo"))
