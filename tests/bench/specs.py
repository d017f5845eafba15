"""The parts of a workload, in the format that bench.workloads describes."""


def tensor(name, shape, dtype="float32", **more):
    return {"name": name, "dtype": dtype, "shape": list(shape), **more}


def node(op, inputs, outputs, **attributes):
    return {"op": op, "inputs": inputs, "outputs": outputs, "attributes": attributes}
