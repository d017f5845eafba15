"""A transformer ends on Gloo's weights in each parallel way, and resumes from a checkpoint."""

import pytest
import torch

from pytorch import ranks, training


@pytest.fixture(scope="module")
def seen(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    return ranks.run_on_ranks("pytorch.training.run_all", folder, 2, [server.tcp])


@pytest.mark.parametrize("way", [way.__name__ for way in training.WAYS])
def test_it_ends_on_gloos_weights_and_resumes_to_the_same_bits(seen, server, way):
    start = training.transformer(seed=0).state_dict()
    # With PyTorch 2.7, Gloo sums the gradients that FSDP2 asks it to average.
    peer = "compiled_ddp" if way == "fsdp2" and torch.__version__ < "2.8" else way
    for own in seen:
        straight, resumed = own[server.tcp][way]
        on_gloo = {name: own[ranks.GLOO][peer][0][name] for name in straight}
        torch.testing.assert_close(straight, on_gloo, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
        assert not any(torch.equal(straight[name], start[name]) for name in straight.keys() & start)
