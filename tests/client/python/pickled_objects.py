"""Usage: pickled_objects.py dump|load TARGET FOLDER

Pickles every kind of public object that can be pickled, or loads each and checks it. It runs under
any release of the client, and prints where that was imported from.
"""

import pickle
import sys
from pathlib import Path

import grpc
import numpy as np

import fanfold

INPUTS = {"x": np.float32([1, 2]), "axis": 0}


def plain_values(client):
    """The objects that are equal to their copies."""
    workers = (fanfold.JobInfo.Worker(0, "host", 1, True),)
    rounds = (fanfold.JobInfo.OpenRound(0, "barrier", 0.5, (0,), (1,)),)
    return {
        "sgd": fanfold.SGD(lr=0.5),
        "adam": fanfold.Adam(beta1=0.5),
        "handle": client.handle("w"),
        "checkpoint": fanfold.Checkpoint(1, 8),
        "job_info": fanfold.JobInfo("job", 7, 2, 0, workers, rounds, 3),
        "plan": client.explain("neg", INPUTS["x"]),
        "info": client.info(),
        "limits": client.info().limits,
    }


def new_program():
    """It has an array, a plain number, a resident tensor and an attribute that is an input."""
    p = fanfold.Program()
    y = (p.input("x") + np.float32([10, 20])) * 2 + p.resident("w")
    p.output(y=p.expand_dims(y, axis=p.input("axis")))
    return p


def dump(client, folder):
    client.put("w", np.float32([100, 200]))
    used = new_program()
    objects = plain_values(client) | {
        "error": fanfold.Error(grpc.StatusCode.ABORTED, "why"),
        "outputs": client.run(used, inputs=INPUTS),
        "program": new_program(),
        "used_program": used,
        "value": new_program().input("x"),
    }
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


def load(client, folder):
    loaded = {path.stem: pickle.loads(path.read_bytes()) for path in folder.glob("*.pickle")}
    for name, value in plain_values(client).items():
        assert loaded[name] == value, name
    assert str(loaded["error"]) == "ABORTED: why"
    assert repr(loaded["value"] + 1).startswith("<fanfold.Value add")
    assert loaded["outputs"]["y"].tolist() == [[122, 244]] and loaded["outputs"].updated == {}
    for name in ("program", "used_program"):
        assert client.run(loaded[name], inputs=INPUTS)["y"].tolist() == [[122, 244]]


if __name__ == "__main__":
    action, target, folder = sys.argv[1:]
    with fanfold.connect(target, namespace="pickles") as client:
        {"dump": dump, "load": load}[action](client, Path(folder))
    print(fanfold.__file__)
