"""The kernel workloads on a GPU, beside PyTorch and a device-to-device copy.

Usage: python -m bench.gpu COMMAND..., where the command starts fanfold-kernel-bench. Every time is
between CUDA events, with inputs and results on the card. It imports only PyTorch, since
scripts/gpu-check takes it to machines that have nothing else.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bench import fitness, formulas
from bench.resize import enlarged

# Takes the smallest workload's inputs to 128 MiB, and most to 256 MiB or more.
SCALE = 8
TOLERANCE = {"float32": 1e-5, "bfloat16": 8e-3}


def make_inputs(workload, device):
    torch.manual_seed(1)
    inputs = []
    for spec in workload["inputs"]:
        tensor = torch.empty(spec["shape"], dtype=getattr(torch, spec["dtype"]), device=device)
        if "value" in spec:
            inputs.append(tensor.fill_(spec["value"]))
        else:
            inputs.append(tensor.uniform_(*spec.get("range", (-1, 1))))
    return inputs


def run_fanfold(command, workload, inputs, seconds):
    """The flattened outputs and the figures of a fresh process."""
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        prefix = f"{folder}/{workload['name']}"
        Path(folder, "workloads.json").write_text(json.dumps([workload]))
        for spec, tensor in zip(workload["inputs"], inputs, strict=True):
            file = f"{prefix}.{spec['name']}.bin"
            torch.from_file(file, True, tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
        flags = [f"--workloads={folder}/workloads.json", f"--data={folder}", "--device=cuda"]
        flags += [f"--benchmark_min_time={seconds}", "--benchmark_format=json"]
        (figures,) = json.loads(subprocess.check_output([*command, *flags]))["benchmarks"]
        files = [bytearray(Path(f"{prefix}.{n}.out").read_bytes()) for n in workload["outputs"]]
    return [torch.frombuffer(f, dtype=inputs[0].dtype).to(inputs[0].device) for f in files], figures


def error(workload, inputs, outputs):
    """The largest error against float64, relative to its output's largest element."""
    expected = formulas.plain(torch, workload)(*(tensor.double() for tensor in inputs))
    pairs = zip(outputs, expected if isinstance(expected, tuple) else [expected], strict=True)
    errors = [
        (got.flatten() - right.flatten()).abs().max() / right.abs().max() for got, right in pairs
    ]
    return torch.stack(errors).nan_to_num(math.inf).max().item()


def median_micros(function, *inputs):
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(60)]
    for start, end in events:
        start.record()
        function(*inputs)
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[10:]) * 1e3


def measure(command, workload):
    """Microseconds for Fanfold, eager and compiled, and the bytes that any of them must move."""
    inputs = make_inputs(workload, "cuda")
    outputs, figures = run_fanfold(command, workload, inputs, 0.2)
    if (found := error(workload, inputs, outputs)) > TOLERANCE[workload["inputs"][0]["dtype"]]:
        sys.exit(
            f"Fanfold's result on {workload['name']} is wrong: its relative error is {found:.3g}"
        )
    again, _ = run_fanfold(command, workload, inputs, 0.001)
    for first, second in zip(outputs, again, strict=True):
        if not torch.equal(first.view(torch.uint8), second.view(torch.uint8)):
            sys.exit(f"two runs of {workload['name']} gave different bits")
    eager = formulas.plain(torch, workload)
    compiled = fitness.compile_whole(eager, *inputs)
    peers = [median_micros(function, *inputs) for function in (eager, compiled)]
    return figures["median_us"], *peers, figures["io_bytes"]


def main(command):
    fitness.check_environment()
    source = torch.rand(1 << 28, device="cuda")
    copy_rate = 2 * source.nbytes / median_micros(torch.empty_like(source).copy_, source)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"A copy moves {copy_rate / 1e3:.0f} GB/s, counting bytes read and written.\n")
    print("| Workload | Fanfold us | Eager us | Compiled us | Speed-up | Share of the copy |")
    print("|---|--:|--:|--:|--:|--:|")
    speed_ups, shares = [], []
    for workload in json.loads((Path(__file__).parent / "kernels/workloads.json").read_text()):
        ours, eager, compiled, moved = measure(command, enlarged(workload, SCALE))
        speed_ups.append(min(eager, compiled) / ours)
        shares.append(moved / ours / copy_rate)
        cells = (
            f"{ours:.0f} | {eager:.0f} | {compiled:.0f} | {speed_ups[-1]:.2f} | {shares[-1]:.2f}"
        )
        print(f"| {workload['name']} | {cells} |", flush=True)
    print("\nEvery result is right, and two runs gave the same bits.")
    # As in the other benchmarks, a missed target is a finding and not a failure.
    for name, value, bound in [
        ("Geometric mean of the speed-ups", statistics.geometric_mean(speed_ups), 1.2),
        ("Lowest share of the copy's bandwidth", min(shares), 0.85),
    ]:
        print(
            f"{name}: {value:.2f}; the target of {bound} is {'met' if value >= bound else 'MISSED'}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
