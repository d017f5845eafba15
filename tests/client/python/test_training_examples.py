"""The training examples in client/examples."""

import inspect
import os
import re
import runpy
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import fanfold
from harness.server import BIN_DIR, ROOT, environment

EXAMPLES = ROOT / "client" / "examples"


def output_of(*arguments, target):
    command = [sys.executable, *map(str, arguments)]
    env = environment(FANFOLD_TARGET=target, PATH=f"{BIN_DIR}:{os.environ['PATH']}")
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def accuracy_in(output):
    return float(re.findall(r"test accuracy (\S+)", output)[-1])


def test_ddp_learns_and_int8_costs_less_than_half_a_point(server):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [EXAMPLES / "ddp.py", "--epochs=1"]
    plain, int8 = (
        accuracy_in(output_of(*torchrun, "--nproc-per-node=2", *script, *flags, target=server.unix))
        for flags in ([], ["--compress=int8"])
    )
    assert plain > 0.8 and abs(int8 - plain) < 0.005


@pytest.mark.parametrize("flags", [[], ["--compress=int4"]], ids=["plain", "int4"])
def test_local_sgd_learns_through_a_kill_and_leaves_nothing_behind(start_server, connect, flags):
    server = start_server()
    output = output_of(EXAMPLES / "local_sgd.py", "--steps=8", *flags, target=server.tcp)
    assert "rank 3 is killed at step 2" in output
    assert "step 3 from ranks [0, 1, 2]\n" in output
    assert "step 8 from ranks [0, 1, 2, 3]\n" in output
    assert accuracy_in(output) > 0.75
    assert connect(server.tcp).list() == []


@pytest.fixture
def small_gpt2(tmp_path):
    """A very small GPT-2, whose tokens are bytes, stands in for distilgpt2."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    transformers.GPT2Tokenizer({c: i for i, c in enumerate(alphabet)}, []).save_pretrained(tmp_path)
    sizes = {"vocab_size": 257, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=256, eos_token_id=256, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    return tmp_path


def test_fine_tuning_survives_kills_and_ends_in_a_folder_that_transformers_loads(
    start_server, connect, small_gpt2
):
    server, tuned = start_server(), small_gpt2 / "tuned"
    flags = f"--model={small_gpt2}", f"--output={tuned}", "--lr=1e-3"
    output = output_of(EXAMPLES / "finetune_gpt2.py", *flags, target=server.unix)
    assert re.search(r"(?s)rank (\d) is killed.*rank \1 joins at step [1-9]", output)
    before, after = map(float, re.findall(r"held-out loss \w+: ([\d.]+)", output))
    assert after < before - 1
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tuned, output_loading_info=True
    )
    assert not any(report.values()) and model.lm_head.weight is model.transformer.wte.weight
    assert connect(server.tcp).list() == []


def test_gpt2_as_a_program_has_the_logits_and_gradients_of_transformers(client, small_gpt2):
    example = runpy.run_path(EXAMPLES / "gpt2_program.py")
    assert len(inspect.getsourcelines(example["gpt2"])[0]) < 60
    model = transformers.GPT2LMHeadModel.from_pretrained(small_gpt2).eval()
    parameters = dict(model.transformer.named_parameters())
    weights = example["load_weights"](client, str(small_gpt2))
    assert weights.keys() == parameters.keys()
    p = fanfold.Program()
    loss, logits = example["loss_of"](p, weights, model.config)
    p.output(logits=logits, **dict(zip(weights, p.grad(loss, list(weights.values())), strict=True)))
    for shape in [(3, 20), (1, 65)]:
        tokens = torch.randint(257, shape, generator=torch.Generator().manual_seed(0))
        theirs = model(tokens[:, :-1]).logits
        their_loss = torch.nn.functional.cross_entropy(theirs.transpose(1, 2), tokens[:, 1:])
        gradients = torch.autograd.grad(their_loss, list(parameters.values()))
        expected = dict(zip(parameters, gradients, strict=True), logits=theirs)
        torch.testing.assert_close(
            dict(client.run(p, inputs={"tokens": tokens})), expected, rtol=1e-4, atol=1e-6
        )


def test_gpt2_as_a_program_learns(start_server, small_gpt2):
    flags = f"--model={small_gpt2}", "--length=64", "--lr=1e-2"
    output = output_of(EXAMPLES / "gpt2_program.py", *flags, target=start_server().unix)
    before, after = map(float, re.findall(r"held-out loss \w+: ([\d.]+)", output))
    assert after < before - 1
