"""Fine-tunes distilgpt2 with DiLoCo, through the server at FANFOLD_TARGET.

    python client/examples/finetune_gpt2.py --output tuned

Three workers train on a text. Two of them are killed on the way, and started again. The result is
a folder that transformers loads. It needs transformers, and `fanfold` on the PATH.
"""

import argparse
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fanfold
import fanfold.torch

WORKERS, BATCH, LENGTH, HELD_OUT = 3, 2, 64, 16


def load_rows(args: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """The text as rows of tokens: those to train on, and those held out."""
    text = (
        args.text.read_text("utf-8-sig") if args.text else "\n".join(dict.fromkeys(topics.values()))
    )
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False))
    if len(tokens) < 2 * HELD_OUT * LENGTH:
        raise SystemExit(f"the text has {len(tokens)} tokens, and needs {2 * HELD_OUT * LENGTH}")
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def work(args: argparse.Namespace) -> None:
    """A worker keeps no state. Whenever it starts, it gets the weights from the job."""
    rows, _ = load_rows(args)
    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    torch.seed()
    with (
        fanfold.connect().join(
            args.job, rank=args.rank, world_size=WORKERS, min_workers=2, straggler_wait=60
        ) as job,
        fanfold.torch.DiLoCo(
            job, model, optimizer, sync_every=8, fragments=4, overlap=1, compress="int8"
        ) as diloco,
    ):
        print(f"rank {job.rank} joins at step {diloco.job_step}", flush=True)
        while diloco.job_step < args.steps:
            if args.die_at and diloco.job_step >= args.die_at:
                print(f"rank {job.rank} is killed at step {diloco.job_step}", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            batch = rows[torch.randint(len(rows), (BATCH,))]
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()


def supervise(args: argparse.Namespace) -> None:
    """Runs the workers, and starts any that is killed again, as a cluster's scheduler would."""
    threads = max(1, len(os.sched_getaffinity(0)) // WORKERS)

    def start(rank: int, die_at: int = 0) -> subprocess.Popen[bytes]:
        own = [f"--job={args.job}", f"--rank={rank}", f"--die-at={die_at}"]
        environment = {"OMP_NUM_THREADS": str(threads)} | dict(os.environ)
        return subprocess.Popen([sys.executable, *sys.argv, *own], env=environment)

    workers = {rank: start(rank, die_at=rank * args.steps // WORKERS) for rank in range(WORKERS)}
    try:
        while any(worker.returncode != 0 for worker in workers.values()):
            time.sleep(0.1)
            for rank, worker in workers.items():
                if worker.poll() == -signal.SIGKILL:
                    workers[rank] = start(rank)
                elif worker.returncode:
                    raise SystemExit(f"rank {rank} failed")
    finally:
        for worker in workers.values():
            worker.kill()


@torch.no_grad()
def loss_of(source: str | Path, rows: torch.Tensor) -> float:
    return float(AutoModelForCausalLM.from_pretrained(source)(rows, labels=rows).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--text", type=Path, help="UTF-8; by default Python's language reference")
    parser.add_argument("--output", type=Path, default=Path("tuned"))
    parser.add_argument("--steps", type=int, default=72, help="of the workers' own optimizers")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--job", default=f"gpt2-{secrets.token_hex(4)}", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--die-at", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank is not None:
        work(args)
        return
    if not shutil.which("fanfold"):
        parser.error("the command `fanfold` is not on the PATH")

    client = fanfold.connect()
    _, held_out = load_rows(args)
    print(f"held-out loss before: {loss_of(args.model, held_out):.3f}", flush=True)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.output)
    AutoConfig.from_pretrained(args.model).save_pretrained(args.output)
    supervise(args)
    weights = args.output / "model.safetensors"
    subprocess.run(["fanfold", "export", args.job, "-o", weights], check=True)
    client.abort(args.job, remove_weights=True)
    print(f"held-out loss after: {loss_of(args.output, held_out):.3f}, from {args.output}")


if __name__ == "__main__":
    main()
