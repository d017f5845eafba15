"""A worker that a test drives through stdin and stdout: python -m harness.line_worker.

tests/client/cpp/line_worker.cc is its twin for the C++ client. Each line is a JSON object, and each
command gets one reply.

    call        the other keys of the command       of the reply
    connect     target, tls_ca
    join        target, tls_ca, job, options
    leave
    init        tensors
    latest                                          tensors, step
    all_reduce  tensors, key, op, weight            tensors
    step        tensors, key, sgd, weight, average  tensors, step
    run         op, tensors                         tensors
    put         tensors
    get         name                                tensors
    collective  verb, files, folder, options        files

Every reply has the call's `warnings`, the job's `rank` and `contributors` if there is a job, and
`code` and `message` if the call failed. A strict job's options have no `min_workers`, and its
rounds no `key`. `run` applies the op to each tensor in turn. `all_reduce` and `step` also take
`compress`, and `all_reduce` takes `feedback`. `init`, `latest` and `step` take `fragment`, the last
two `out`, which is like `tensors`, and `step` also `clip_norm` and `merge`.

`tensors` maps names to vectors that repeat a pattern. Each has a `dtype`, the pattern's bytes as
`element`, and the number of repeats as `size`. In a reply the pattern is the first `period` values,
as the command gives that or else 1, and `uniform` says whether the rest of the vector repeats it.

`collective` makes any call of a strict job. Its `files` list tensors by `name`, `dtype`, `shape`
and `path`, and its results are written to the `folder`, rank by rank if they are a list. Its
`options` are Python's arguments, except that `out` is a list like `files`, without paths.
"""

import json
import sys
import warnings

import numpy as np

import fanfold


def _read(tensors):
    return {
        name: np.frombuffer(bytes(given["element"]) * given["size"], given["dtype"])
        for name, given in tensors.items()
    }


def _write(tensors, period, step=0):
    def describe(array):
        element = array[:period].tobytes()
        uniform = array[period:].tobytes() == array[:-period].tobytes()
        return {"dtype": array.dtype.name, "element": list(element), "uniform": uniform}

    return {"tensors": {name: describe(array) for name, array in tensors.items()}, "step": step}


class _Worker:
    client = job = None
    period = 1

    def answer(self, command):
        self.period = command.pop("period", 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                reply = getattr(self, command.pop("call"))(**command) or {}
            except fanfold.Error as error:
                reply = {"code": error.code.name, "message": error.message}
        if self.job:
            reply |= {"rank": self.job.rank, "contributors": self.job.contributors}
        return reply | {"warnings": [str(warning.message) for warning in caught]}

    def connect(self, target, tls_ca=None):
        self.leave()
        self.client = fanfold.connect(target, tls_ca=tls_ca)

    def join(self, job, options, **connection):
        self.connect(**connection)
        self.job = self.client.join(job, **options)

    def leave(self):
        if self.client:
            self.client.close()
        self.client = self.job = None

    def init(self, tensors, **options):
        self.job.init(_read(tensors), **options)

    def latest(self, **options):
        return self._weights_from(self.job.latest, **options)

    def _weights_from(self, call, *arguments, out=None, **options):
        out = out and {name: array.copy() for name, array in _read(out).items()}
        step, weights = call(*arguments, out=out, **options)
        return _write(out or weights, self.period, step)

    def all_reduce(self, tensors, **options):
        return _write(self.job.all_reduce(_read(tensors), **options), self.period)

    def collective(self, verb, files, folder, options):
        if "out" in options:
            options["out"] = {t["name"]: np.empty(t["shape"], t["dtype"]) for t in options["out"]}
        tensors = {t["name"]: np.fromfile(t["path"], t["dtype"]).reshape(t["shape"]) for t in files}
        arguments = [] if verb == "recv" else [tensors or None]
        result = getattr(self.job, verb)(*arguments, **options)
        trees = result if isinstance(result, list) else [result or {}]
        written = []
        for index, (name, array) in enumerate(entry for tree in trees for entry in tree.items()):
            array.tofile(path := f"{folder}/result {index}")
            written.append(
                {"name": name, "dtype": array.dtype.name, "shape": array.shape, "path": path}
            )
        return {"files": written}

    def step(self, tensors, sgd, **options):
        return self._weights_from(
            self.job.step, _read(tensors), update=fanfold.SGD(**sgd), **options
        )

    def run(self, op, tensors):
        return _write({n: self.client.run(op, x) for n, x in _read(tensors).items()}, self.period)

    def put(self, tensors):
        for name, array in _read(tensors).items():
            self.client.put(name, array)

    def get(self, name):
        return _write({name: self.client.get(name)}, self.period)


if __name__ == "__main__":
    worker = _Worker()
    for line in sys.stdin:
        print(json.dumps(worker.answer(json.loads(line))), flush=True)
