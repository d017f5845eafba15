"""The example's distilgpt2, beside that of transformers in eager PyTorch. Neither has dropout."""

import runpy
import sys
from pathlib import Path

import numpy as np

from bench import fitness, processes
from bench.checks import Check, serving, take_turns
from bench.report import Target
from bench.timing import median_seconds

MODEL, BATCH, LENGTH, LEARNING_RATE = "distilbert/distilgpt2", 4, 128, 5e-5
EXAMPLE = Path(__file__).parents[3] / "client/examples/gpt2_program.py"

_steps = []  # Each contender's process keeps its training step here, between its turns.


def _tokens():
    return np.random.default_rng(0).integers(0, 50257, (BATCH, LENGTH + 1))


def _torch_model():
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(processes.threads())
    fitness.check_torch(processes.threads())
    model, tokens = AutoModelForCausalLM.from_pretrained(MODEL).eval(), torch.tensor(_tokens())

    def forward():
        logits = model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), tokens[:, 1:].flatten()
        ), logits

    return model, forward


def prepare_torch():
    import torch

    model, forward = _torch_model()
    torch.set_flush_denormal(True)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step():
        optimizer.zero_grad()
        loss, _ = forward()
        loss.backward()
        optimizer.step()
        return loss.item()

    _steps.append(step)
    return [step(), step()]


def prepare_fanfold(target):
    from transformers import AutoConfig

    import fanfold

    example, client = runpy.run_path(EXAMPLE), fanfold.connect(target)
    weights = example["load_weights"](client, MODEL)
    program = example["training_step"](client, weights, AutoConfig.from_pretrained(MODEL))
    inputs = {"tokens": _tokens(), "lr": LEARNING_RATE}
    _steps.append(lambda: float(client.run(program, inputs=inputs)["loss"]))
    return [_steps[0](), _steps[0]()]


def time_step(seconds):
    return median_seconds(_steps[0], seconds)


def compare(target):
    """The largest errors of the logits and of any gradient, over the tensor's largest value."""
    import fanfold

    model, forward = _torch_model()
    loss, logits = forward()
    loss.backward()
    expected = {name: w.grad for name, w in model.transformer.named_parameters()}
    example, p = runpy.run_path(EXAMPLE), fanfold.Program()
    with fanfold.connect(target) as client:
        weights = example["load_weights"](client, MODEL)
        our_loss, our_logits = example["loss_of"](p, weights, model.config)
        gradients = p.grad(our_loss, [weights[name] for name in expected])
        p.output(logits=our_logits, **dict(zip(expected, gradients, strict=True)))
        ours = client.run(p, inputs={"tokens": _tokens()})

    def error(name, theirs):
        return float(np.abs(ours[name] - theirs.detach().numpy()).max() / theirs.abs().max().item())

    return error("logits", logits), max(error(*item) for item in expected.items())


def _measure(options):
    with serving() as server, processes.worker() as ours, processes.worker() as theirs:
        errors = processes.call_once(f"{__name__}:compare", target=server.unix)
        losses = (
            ours(f"{__name__}:prepare_fanfold", target=server.unix),
            theirs(f"{__name__}:prepare_torch"),
        )
        if not np.allclose(*losses, rtol=1e-3):
            sys.exit(f"The first two losses differ between Fanfold and PyTorch: {losses}")
        seconds = take_turns(
            {
                "Fanfold": lambda seconds: ours(f"{__name__}:time_step", seconds=seconds),
                "PyTorch": lambda seconds: theirs(f"{__name__}:time_step", seconds=seconds),
            },
            options.seconds,
        )
    return {f"distilgpt2 step, {who}: ms": 1e3 * time for who, time in seconds.items()} | {
        "distilgpt2, error of the logits: parts per million": 1e6 * errors[0],
        "distilgpt2, error of the gradients: parts per million": 1e6 * errors[1],
    }


GPT2 = Check(
    _measure,
    lambda ours, theirs, logits, gradients: [
        Target("distilgpt2 step: PyTorch's time over Fanfold's", theirs / ours, ">=", 1.3),
        Target("distilgpt2: largest error, parts per million", max(logits, gradients), "<=", 1000),
    ],
)
