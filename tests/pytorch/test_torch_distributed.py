"""The "fanfold" back end and the DDP hook, under a real torchrun with four workers."""

import datetime
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fanfold.torch
from fanfold.torch._rendezvous import join_through
from harness.certificates import Authority
from harness.checks import Code, invalid, refused
from harness.rounds import together
from harness.server import PATIENCE, Server, environment


def torchrun(folder, *arguments, flags=(), **settings):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", *flags]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=4"]
    command += [Path(__file__).with_name("torchrun_worker.py"), folder, *arguments]
    env = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", **settings)
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=280)
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(4)]


@pytest.fixture(scope="module")
def ranks(server, new_unix_target, tmp_path_factory):
    """What each rank saw."""
    second = Server(listen=["127.0.0.1:0", new_unix_target()])
    lists = [f"{server.unix},{second.unix}", f"{server.tcp}, {second.unix}"]
    try:
        folder = tmp_path_factory.mktemp("torchrun")
        return torchrun(folder, "everything", server.tcp, server.unix, *lists)
    finally:
        second.kill()


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_within_rounding(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6)


def parameters(weights):
    """Without the buffers, which each rank's last step changes in its own way."""
    return {name: tensor for name, tensor in weights.items() if "running" not in name}


def test_ddp_ends_on_gloos_weights_and_buffers(ranks):
    for seen in ranks:
        assert seen["backend"] == ("fanfold", "0")
        assert_within_rounding(seen["targets"][0], seen["gloo"])
        assert_same_bits(parameters(seen["targets"][0]), parameters(ranks[0]["targets"][0]))


def test_every_transport_gives_the_same_bits(ranks):
    for seen in ranks:
        over_tcp, *others = seen["targets"]
        assert_same_bits(others, [over_tcp] * 3)


def test_a_restarted_attempt_ends_on_the_same_bits(ranks, start_server, tmp_path):
    """This run also has TLS and a token, from the environment."""
    authority = Authority(tmp_path, "authority")
    own, theirs = authority.issue("worker"), authority.issue("server", "DNS:reducer")
    tokens = tmp_path / "tokens"
    tokens.write_text("\nfirst-token-of-two\r\nsecond-token-of-two\n")
    flags = [f"--tls-cert={theirs.cert}", f"--tls-key={theirs.key}", f"--token-file={tokens}"]
    settings = {
        "FANFOLD_TARGET": start_server(*flags, f"--tls-client-ca={authority.cert}").tcp,
        "FANFOLD_TOKEN_FILE": tokens,
        "FANFOLD_TLS_CA": authority.cert,
        "FANFOLD_TLS_CLIENT_CERT": own.cert,
        "FANFOLD_TLS_CLIENT_KEY": own.key,
        "FANFOLD_TLS_SERVER_NAME": "reducer",
    }
    again = torchrun(tmp_path, "restarted", flags=["--max-restarts=1"], **settings)
    for seen, first in zip(again, ranks, strict=True):
        assert seen["attempt"] == 1
        assert_same_bits(seen["weights"], first["targets"][0])


def test_new_groups_train_apart(ranks):
    for seen in ranks:
        assert_within_rounding(seen["pairs"], seen["gloo pairs"])
    assert not torch.equal(*(seen["pairs"]["body.0.bias"] for seen in ranks[:2]))


def test_forked_loaders_change_nothing_over_three_epochs(ranks):
    for seen in ranks:
        assert_same_bits(seen["loaders"], seen["targets"][0])


def test_the_hook_averages_beside_another_back_end(ranks):
    for seen in ranks:
        assert_within_rounding(seen["hook"], seen["gloo"])
        assert_within_rounding(seen["hook pairs"], seen["gloo pairs"])


@pytest.mark.parametrize(("hook", "tolerance"), [("bf16 hook", 2e-3), ("int8 hook", 5e-3)])
def test_a_lossy_hook_ends_near_gloos_weights_with_the_same_bits_on_each_rank(
    ranks, hook, tolerance
):
    for seen in ranks:
        torch.testing.assert_close(seen[hook], seen["gloo"], rtol=0, atol=tolerance)
        assert not torch.equal(seen[hook]["body.2.weight"], seen["hook"]["body.2.weight"])
        assert_same_bits(parameters(seen[hook]), parameters(ranks[0][hook]))


def test_the_collectives(ranks):
    for rank, seen in enumerate(ranks):
        seen = dict(seen["collectives"])
        seen["rows"] = torch.stack(seen["rows"])
        assert {k: v if isinstance(v, list) else v.tolist() for k, v in seen.items()} == {
            "SUM": [6, -12],
            "AVG": [1.5, -3],
            "MIN": [0, -6],
            "MAX": [3, 0],
            "strided": [[6, rank]] * 3,
            "complex": [6 + 4j],
            "int16": 1002,
            "rows": [[0, 0], [1, 1], [2, 2], [3, 3]],
            "table": [0, 0, 1, 1, 2, 2, 3, 3],
            "objects": ["", "x", "xx", "xxx"],
            "inference": [0, 1, 2, 3],
        }


def test_work_is_asynchronous(ranks):
    completed_at_once, impatient, chained = ranks[0]["asynchronous"]
    assert not completed_at_once and "did not finish" in impatient
    assert chained.tolist() == [5, 5]


def test_a_hook_may_wait_inside_a_callback(ranks):
    assert ranks[0]["waiting hook"].abs().sum() > 0
    assert_same_bits([seen["waiting hook"] for seen in ranks], [ranks[0]["waiting hook"]] * 4)


def test_a_lost_rank_is_named_by_the_training_step(ranks):
    for rank in (0, 1, 3):
        assert "rank 2" in ranks[rank]["lost rank"]


@pytest.mark.serial
def test_what_a_dead_attempt_left_in_the_store_is_not_used(client):
    store, patience = dist.HashStore(), datetime.timedelta(seconds=PATIENCE)

    def attempt(rank, timeout=patience):
        return join_through(
            store, rank, 3, timeout, lambda name: client.join(name, rank=rank, world_size=3)
        )

    brief = datetime.timedelta(milliseconds=30)
    with pytest.raises(RuntimeError):
        attempt(1, brief)
    with refused(Code.DEADLINE_EXCEEDED, "1 of 3"):
        attempt(0, brief)
    names = [{job.name for job in together([2, 1, 0], attempt)} for _ in range(2)]
    assert len(names[0]) == len(names[1]) == 1 and names[0] != names[1]


def test_bad_settings_are_named(monkeypatch, tmp_path):
    with invalid("dtype", "int8"):
        fanfold.torch.HookState(dtype=torch.int8)
    monkeypatch.setenv("FANFOLD_TOKEN_FILE", str(tmp_path / "tokens"))
    with invalid("FANFOLD_TOKEN_FILE", "No such file"):
        dist.init_process_group("fanfold", store=dist.HashStore(), rank=0, world_size=1)
    (tmp_path / "tokens").write_text("\n \n")
    with invalid("FANFOLD_TOKEN_FILE", "no token"):
        fanfold.torch.HookState()
