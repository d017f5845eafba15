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
    for own in seen:
        straight, resumed = own[server.tcp][way]
        torch.testing.assert_close(straight, own[ranks.GLOO][way][0], rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
        assert not any(torch.equal(straight[name], start[name]) for name in straight.keys() & start)
