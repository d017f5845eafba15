"""Every public call of torch.distributed gives on Fanfold what it gives on Gloo."""

import inspect
import re

import pytest
import torch
import torch.distributed as dist

from pytorch import calls, ranks


@pytest.fixture(scope="module", params=[2, 3], ids=["2 ranks", "3 ranks"])
def seen(request, server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    return ranks.run_on_ranks(
        "pytorch.calls.run_all", folder, request.param, [server.tcp, server.unix]
    )


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert actual == expected


@pytest.mark.parametrize("transport", ["tcp", "unix"])
@pytest.mark.parametrize("name", calls.CASES)
def test_the_results_agree(seen, server, transport, name):
    for own in seen:
        assert_same(own[getattr(server, transport)][name], own[ranks.GLOO][name])


def test_the_failures_that_are_compared_do_happen(seen):
    at_rank_0 = seen[0][ranks.GLOO]
    assert all(at_rank_0["a_refused_call_leaves_the_group_usable"][0])
    assert at_rank_0["timeouts"] == [(True, True)] * 2


def test_every_public_function_has_a_case():
    # These never reach a group's back end, or need a GPU with Gloo too.
    apart = re.compile(
        r"is_\w+_available|is_torchelastic_launched|get_node_local_rank|supports_complex"
        r"|get_default_backend_for_device|split_group|shrink_group"
    )
    source = inspect.getsource(calls) + inspect.getsource(ranks)
    public = [
        n for n in dist.distributed_c10d.__all__ if inspect.isfunction(getattr(dist, n, None))
    ]
    assert len(public) > 45
    assert [
        n for n in public if not apart.fullmatch(n) and not re.search(rf"dist\.{n}\b", source)
    ] == []
