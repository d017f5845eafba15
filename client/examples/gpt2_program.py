"""distilgpt2 as a Fanfold program, fine-tuned on the server at FANFOLD_TARGET.

    python client/examples/gpt2_program.py

The weights and Adam's state stay on the server. Each step sends a batch of tokens and gets back its
loss. It needs transformers, for the download and the tokenizer, and a server with 3 GiB of memory.
"""

import argparse
import time
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import fanfold
from fanfold import Handle, Program, Value


def gpt2(p: Program, weights: Mapping[str, Value], config: Any, tokens: Value) -> Value:
    """The logits for tokens of shape [batch, length]."""
    width, heads = config.n_embd, config.n_head
    batch, length = p.shape(tokens)[0], p.shape(tokens)[1]
    positions = p.range(length)

    def linear(x: Value, name: str) -> Value:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x: Value, name: str) -> Value:
        weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return p.layer_norm(x, weight, bias, epsilon=config.layer_norm_epsilon)

    def attention(x: Value, name: str) -> Value:
        qkv = linear(x, f"{name}.c_attn").reshape(batch, length, 3, heads, -1)
        q, k, v = p.unstack(p.transpose(qkv, perm=[2, 0, 3, 1, 4]), num=3)  # [batch, head, ...]
        scores = p.matmul(q, k, transpose_b=True) * (width // heads) ** -0.5
        mixed = p.softmax(p.where(positions[:, None] >= positions, scores, -np.inf)) @ v
        return linear(p.transpose(mixed, perm=[0, 2, 1, 3]).reshape(-1, width), f"{name}.c_proj")

    x = p.gather(weights["wte.weight"], tokens) + p.gather(weights["wpe.weight"], positions)
    x = x.reshape(-1, width)  # One row for each token, so that each layer is a single matmul.
    for block in (f"h.{i}" for i in range(config.n_layer)):
        x += attention(norm(x, f"{block}.ln_1"), f"{block}.attn")
        hidden = p.gelu(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"), approximate="tanh")
        x += linear(hidden, f"{block}.mlp.c_proj")
    return (norm(x, "ln_f") @ weights["wte.weight"].T).reshape(batch, length, -1)


def load_weights(client: fanfold.Client, model: str) -> dict[str, Handle]:
    """Puts the model's file on the server, and returns its parameters."""
    from transformers.utils.hub import cached_file

    handles = client.put_all(str(cached_file(model, "model.safetensors")))
    # Older files also hold each block's causal mask, and the embeddings again as the last layer.
    unused = (".attn.bias", ".attn.masked_bias", "lm_head.weight")
    return {n.removeprefix("transformer."): h for n, h in handles.items() if not n.endswith(unused)}


def loss_of(p: Program, weights: Mapping[str, Handle], config: Any) -> tuple[Value, Value]:
    """The mean loss of predicting each of the input `tokens` but the first, and the logits."""
    tokens = p.input("tokens")
    logits = gpt2(p, {n: p.resident(h) for n, h in weights.items()}, config, tokens[:, :-1])
    return p.mean(p.cross_entropy(logits, tokens[:, 1:])), logits


def training_step(client: fanfold.Client, weights: Mapping[str, Handle], config: Any) -> Program:
    """One step of AdamW, which takes `tokens` and `lr`, and gives `loss`."""
    p = Program()
    loss, _ = loss_of(p, weights, config)
    step = client.put_zeros("adam/step", [], "int64")
    for w, g in zip(weights.values(), p.grad(loss, list(weights.values())), strict=True):
        m, v = (client.put_zeros(f"adam/{moment}/{w.name}", w.shape) for moment in "mv")
        p.apply_adam(w, g, m, v, step, lr=p.input("lr"), weight_decay=0.01)
    p.output(loss=loss)
    return p


def main() -> None:
    from transformers import AutoConfig, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--text", type=Path, help="UTF-8; by default Python's language reference")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--lr", type=float, default=5e-5)
    args = parser.parse_args()

    text = (
        args.text.read_text("utf-8-sig") if args.text else "\n".join(dict.fromkeys(topics.values()))
    )
    tokens = np.array(AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False))
    count = len(tokens) // (args.length + 1)
    if count < 2 * args.batch:
        parser.error(f"the text has {len(tokens)} tokens, which is less than two batches")
    random = np.random.default_rng(0)
    rows = random.permutation(tokens[: count * (args.length + 1)].reshape(count, -1))
    held_out, rows = rows[: args.batch], rows[args.batch :]

    config = AutoConfig.from_pretrained(args.model)
    with fanfold.connect(namespace="gpt2") as client:
        weights = load_weights(client, args.model)
        train, evaluate = training_step(client, weights, config), Program()
        evaluate.output(loss=loss_of(evaluate, weights, config)[0])

        print(
            f"held-out loss before: {client.run(evaluate, inputs={'tokens': held_out})['loss']:.3f}"
        )
        for step in range(args.steps):
            batch, lr = random.choice(rows, args.batch), args.lr * (1 - step / args.steps)
            start = time.perf_counter()
            loss = client.run(train, inputs={"tokens": batch, "lr": lr})["loss"]
            print(f"step {step}: loss {loss:.3f}, {time.perf_counter() - start:.2f} s", flush=True)
        print(
            f"held-out loss after: {client.run(evaluate, inputs={'tokens': held_out})['loss']:.3f}"
        )
        print("the weights are on the server; see `fanfold ls --namespace gpt2`")


if __name__ == "__main__":
    main()
