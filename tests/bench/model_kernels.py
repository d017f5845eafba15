"""The kernels that models are made of, as workloads written from primitives.

Each is written as people write it, with `x**2` and with no stop_gradient, and uses none of the row
ops. A workload with `grad` returns its result and every gradient.
"""

import functools

from bench.model_formulas import EPSILON, GELU_CUBE, GELU_SCALE
from bench.specs import node, tensor


class _Recorder:
    """Gathers the nodes and the plain numbers of a formula."""

    def __init__(self):
        self.nodes, self.constants = [], {}

    def op(self, op, *operands, **attributes):
        result = f"v{len(self.nodes)}"
        self.nodes.append(node(op, [self._name(o) for o in operands], [result], **attributes))
        return _Value(self, result)

    def along_rows(self, op, x):
        return self.op(op, x, axes=[-1], keepdims=True)

    def _name(self, operand):
        if isinstance(operand, _Value):
            return operand.name
        name = f"c{len(self.constants)}"
        self.constants[name] = operand
        return name


class _Value:
    def __init__(self, recorder, name):
        self.recorder, self.name = recorder, name

    def _apply(self, op, other):
        return self.recorder.op(op, self, other)

    __add__ = __radd__ = functools.partialmethod(_apply, "add")
    __mul__ = __rmul__ = functools.partialmethod(_apply, "mul")
    __sub__ = functools.partialmethod(_apply, "sub")
    __truediv__ = functools.partialmethod(_apply, "div")
    __pow__ = functools.partialmethod(_apply, "pow")


def _softmax(r, _rows, x):
    powers = r.op("exp", x - r.along_rows("max", x))
    return powers / r.along_rows("sum", powers)


def _layer_norm(r, _rows, x, w, b):
    centred = x - r.along_rows("mean", x)
    return centred / r.op("sqrt", r.along_rows("mean", centred**2) + EPSILON) * w + b


def _rms_norm(r, _rows, x, w):
    return x * r.op("rsqrt", r.along_rows("mean", x**2) + EPSILON) * w


def _bias_gelu(r, _rows, x, b):
    u = x + b
    return 0.5 * u * (1 + r.op("tanh", GELU_SCALE * (u + GELU_CUBE * u**3)))


def _cross_entropy(r, rows, x, labels):
    top = r.along_rows("max", x)
    log_total = r.op("log", r.along_rows("sum", r.op("exp", x - top))) + top
    places = r.op("stack", r.op("range", rows), labels, axis=1)
    return r.op("squeeze", log_total, axes=[1]) - r.op("gather_nd", x, places)


# Each formula, and the names of its inputs.
KERNELS = {
    "softmax": (_softmax, ["x"]),
    "layer_norm": (_layer_norm, ["x", "w", "b"]),
    "rms_norm": (_rms_norm, ["x", "w"]),
    "bias_gelu": (_bias_gelu, ["x", "b"]),
    "cross_entropy": (_cross_entropy, ["x", "labels"]),
}


def workload(kernel, rows, width, grad):
    formula, names = KERNELS[kernel]
    specs = {
        "x": tensor("x", [rows, width], range=[-4, 4]),
        "w": tensor("w", [width], range=[0.5, 1.5]),
        "b": tensor("b", [width]),
        "labels": tensor("labels", [rows], "int64", range=[0, width]),
    }
    inputs = [specs[name] for name in names]
    recorder = _Recorder()
    outputs = [formula(recorder, rows, *(_Value(recorder, name) for name in names)).name]
    if grad:
        floats = [name for name in names if name != "labels"]
        inputs.append(tensor("g", [rows] if "labels" in names else [rows, width]))
        recorder.nodes.append(node("grad", [outputs[0], "g", *floats], [f"d{n}" for n in floats]))
        outputs += recorder.nodes[-1]["outputs"]
    return {
        "name": f"grad_{kernel}" if grad else kernel,
        "formula": f"{kernel} grad" if grad else kernel,
        "inputs": inputs,
        "constants": recorder.constants,
        "nodes": recorder.nodes,
        "outputs": outputs,
    }


def workloads():
    shapes = dict.fromkeys(KERNELS, (4096, 1024)) | {"cross_entropy": (256, 50257)}
    return [workload(k, *shapes[k], grad) for k in KERNELS for grad in (False, True)]
