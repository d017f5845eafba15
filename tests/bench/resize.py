"""Workloads at other sizes."""

import copy


def enlarged(workload, factor):
    """The workload with its outermost axis `factor` times as long, wherever that is not 1."""
    larger = copy.deepcopy(workload)
    shapes = [spec["shape"] for spec in larger["inputs"]]
    rank = max(map(len, shapes))
    shapes += [n["attributes"]["shape"] for n in larger["nodes"] if "shape" in n["attributes"]]
    for shape in shapes:
        if len(shape) == rank and shape[0] > 1:
            shape[0] *= factor
    return larger
