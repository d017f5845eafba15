"""Kernels on a GPU, beside PyTorch and a device-to-device copy.

Usage: python -m bench.gpu SUITE COMMAND..., where SUITE is `broadcasts` or `models`. The command
starts fanfold-kernel-bench. Every time is between CUDA events, with inputs and results on the card.
It imports only PyTorch, since scripts/gpu-check takes it to machines that have nothing else.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bench import fitness, formulas, gpu_workloads
from bench.torch_models import FUSED

TOLERANCE = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}

# For each suite's groups: the workloads, and the targets for the geometric mean of the speed-ups,
# the lowest speed-up, and the lowest share of the copy's bandwidth.
SUITES = {
    "broadcasts": {"Broadcasts and gradients": (gpu_workloads.broadcasts, 1.2, None, 0.85)},
    "models": {
        "Row kernels": (gpu_workloads.row_kernels, None, None, None),
        "16-bit products": (gpu_workloads.half_products, None, 1 / 1.1, None),
        "Sparse updates in place": (gpu_workloads.sparse_updates, None, None, None),
    },
}


def _add_rows_in_place(table, ids, rows):
    return table.index_add_(0, ids[:, 0], rows)


TUNED = FUSED | {"scatter_nd_add assign": [_add_rows_in_place]}


def make_inputs(workload, device):
    torch.manual_seed(1)
    inputs = []
    for spec in workload["inputs"]:
        tensor = torch.empty(spec["shape"], dtype=getattr(torch, spec["dtype"]), device=device)
        fill = tensor.uniform_ if tensor.is_floating_point() else tensor.random_
        if "value" in spec:
            inputs.append(tensor.fill_(spec["value"]))
        else:
            inputs.append(fill(*spec.get("range", (-1, 1))))
    return inputs


def run_fanfold(command, workload, inputs, seconds):
    """The flattened outputs and the figures of a fresh process."""
    torch.cuda.empty_cache()  # That process takes its memory from what is free.
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        prefix = f"{folder}/{workload['name']}"
        Path(folder, "workloads.json").write_text(json.dumps([workload]))
        for spec, tensor in zip(workload["inputs"], inputs, strict=True):
            file = f"{prefix}.{spec['name']}.bin"
            mapped = torch.from_file(file, True, tensor.numel(), dtype=tensor.dtype, device="cpu")
            mapped.copy_(tensor.flatten())
        flags = [f"--workloads={folder}/workloads.json", f"--data={folder}", "--device=cuda"]
        flags += [f"--benchmark_min_time={seconds}", "--benchmark_format=json"]
        (figures,) = json.loads(subprocess.check_output([*command, *flags]))["benchmarks"]
        results = workload["outputs"] or [workload["inputs"][0]["name"]]
        files = [bytearray(Path(f"{prefix}.{n}.out").read_bytes()) for n in results]
    return [torch.frombuffer(f, dtype=inputs[0].dtype).to(inputs[0].device) for f in files], figures


def error(workload, inputs, outputs):
    """The largest error against float64, relative to its output's largest element."""
    expected = formulas.plain(torch, workload)(
        *(t.double() if t.is_floating_point() else t for t in inputs)
    )
    pairs = zip(outputs, expected if isinstance(expected, tuple) else [expected], strict=True)
    errors = [
        (got.flatten() - right.flatten()).abs().max() / right.abs().max() for got, right in pairs
    ]
    return torch.stack(errors).nan_to_num(math.inf).max().item()


def median_micros(function, *inputs):
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(60)]
    function(*inputs)
    # The calls queue up behind this, so that no time includes Python's or a launch's delay.
    torch.cuda._sleep(200_000_000)
    for start, end in events:
        start.record()
        function(*inputs)
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[10:]) * 1e3


def checked_figures(command, workload, inputs, seconds):
    """Fanfold's figures, once its results are found to be right and to repeat."""
    name, first_input = workload["name"], workload["inputs"][0]
    outputs, figures = run_fanfold(command, workload, inputs, seconds)
    if (found := error(workload, inputs, outputs)) > TOLERANCE[first_input["dtype"]]:
        sys.exit(f"Fanfold's result on {name} is wrong: its relative error is {found:.3g}")
    again, _ = run_fanfold(command, workload, inputs, 0.001)
    for first, second in zip(outputs, again, strict=True):
        if not torch.equal(first.view(torch.uint8), second.view(torch.uint8)):
            sys.exit(f"two runs of {name} gave different bits")
    return figures


def why_nothing_compiles(device):
    """Empty if torch.compile works. On a GPU it needs Triton, which needs a C compiler."""
    try:
        fitness.compile_whole(lambda x: x * x + 1, torch.ones(8, device=device))
    except Exception as failure:
        return str(failure).strip().splitlines()[0]
    return ""


def time_peers(workload, inputs, compiles):
    """Microseconds for PyTorch's fastest eager spelling, and for the compiled one or infinity."""
    spellings = formulas.with_tuned(torch, workload, TUNED)
    eager = min(median_micros(function, *inputs) for function in spellings)
    # For a lone product, torch.compile only calls cuBLAS as eager code does.
    if not compiles or formulas.kind(workload) == "matmul":
        return eager, math.inf
    in_place = workload["inputs"][0].get("resident")
    compiled = fitness.compile_whole(spellings[-1 if in_place else 0], *inputs)
    return eager, median_micros(compiled, *inputs)


def report_group(command, title, group, copy_rate, compiles):
    workloads, *bounds = group
    print(f"\n| {title} | Fanfold us | Eager us | Compiled us | Speed-up | Share of the copy |")
    print("|---|--:|--:|--:|--:|--:|")
    speed_ups, shares = [], []
    for workload in workloads():
        inputs = make_inputs(workload, "cuda")
        figures = checked_figures(command, workload, inputs, 0.2)
        ours, peers = figures["median_us"], time_peers(workload, inputs, compiles)
        speed_ups.append(min(peers) / ours)
        shares.append(figures["io_bytes"] / ours / copy_rate)
        times = " | ".join(f"{t:.0f}" if t < math.inf else "" for t in (ours, *peers))
        # An update in place moves only the rows that it names.
        share = "" if workload["inputs"][0].get("resident") else f"{shares[-1]:.2f}"
        print(f"| {workload['name']} | {times} | {speed_ups[-1]:.2f} | {share} |", flush=True)
    summary = {
        "Geometric mean of the speed-ups": statistics.geometric_mean(speed_ups),
        "Lowest speed-up": min(speed_ups),
        "Lowest share of the copy's bandwidth": min(shares),
    }
    # As in the other benchmarks, a missed target is a finding and not a failure.
    for (name, value), bound in zip(summary.items(), bounds, strict=True):
        if bound is not None:
            verdict = "met" if value >= bound else "MISSED"
            print(f"\n{name}: {value:.2f}; the target of {bound:.2f} is {verdict}")


def main(suite, *command):
    fitness.check_environment()
    torch.set_default_device("cuda")
    source = torch.rand(1 << 28)
    copy_rate = 2 * source.nbytes / median_micros(torch.empty_like(source).copy_, source)
    del source
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"A copy moves {copy_rate / 1e3:.0f} GB/s, counting bytes read and written.")
    if reason := why_nothing_compiles("cuda"):
        print(f"The speed-ups are over EAGER PYTORCH ALONE, since torch.compile fails: {reason}")
    for title, group in SUITES[suite].items():
        report_group(command, title, group, copy_rate, compiles=not reason)
    print("\nEvery result is right, and two runs gave the same bits.")


if __name__ == "__main__":
    main(*sys.argv[1:])
