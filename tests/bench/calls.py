"""A data folder's workload as a whole call to a server, through shared buffers."""

import contextlib

from bench import checks, processes, workloads
from bench.timing import median_seconds
from harness.server import BIN_DIR


def to_program(workload):
    import fanfold

    p = fanfold.Program()
    values = {spec["name"]: p.input(spec["name"]) for spec in workload["inputs"]}
    values |= workload.get("constants", {})
    for node in workload["nodes"]:
        operands = [values[name] for name in node["inputs"]]
        if node["op"] == "grad":
            results = p.grad(operands[0], operands[2:], upstream=operands[1])
        else:
            results = [getattr(p, node["op"])(*operands, **node["attributes"])]
        values |= zip(node["outputs"], results, strict=True)
    p.output(**{name: values[name] for name in workload["outputs"]})
    return p


def time_python(target, folder, seconds):
    """Runs in a process of its own. It leaves the outputs of its last call in the folder."""
    import fanfold

    (workload,) = workloads.load(folder)
    program = to_program(workload)
    with fanfold.connect(target) as client:
        inputs = {}
        for spec, array in zip(
            workload["inputs"], workloads.read_inputs(folder, workload), strict=True
        ):
            inputs[spec["name"]] = client.shared_empty(array.shape, array.dtype)
            inputs[spec["name"]][...] = array
        first = client.run(program, inputs=inputs)
        out = {name: client.shared_empty(a.shape, a.dtype) for name, a in first.items()}
        del first
        median = median_seconds(lambda: client.run(program, inputs=inputs, out=out), seconds)
        workloads.write_outputs(folder, workload, out)
    return median


@contextlib.contextmanager
def contenders(languages):
    """By language, a function of a folder and the seconds to take, as `time_fanfold` is."""
    with checks.serving() as server, processes.worker() as call:
        timers = {
            "python": lambda folder, seconds: call(
                f"{__name__}:time_python", target=server.unix, folder=folder, seconds=seconds
            ),
            "c++": lambda folder, seconds: processes.run(
                [BIN_DIR / "fanfold-call-bench", server.unix, folder, seconds]
            ),
        }

        def checked(timer):
            return lambda folder, seconds: {
                "seconds": timer(folder, seconds),
                "error": workloads.check_outputs(folder),
            }

        yield {language: checked(timers[language]) for language in languages}
