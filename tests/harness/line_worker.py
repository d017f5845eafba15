"""An elastic worker that a test drives through stdin and stdout: python -m harness.line_worker.

tests/client/cpp/line_worker.cc is its twin for the C++ client. Each line is a JSON object, and each
command gets one reply.

    call        the other keys of the command       of the reply
    join        target, job, options
    leave
    init        tensors
    latest                                          tensors, step
    all_reduce  tensors, key                        tensors
    step        tensors, key, sgd, weight, average  tensors, step

Every reply has the call's `warnings`, the job's `rank` and `contributors` if there is a job, and
`code` and `message` if the call failed. `tensors` maps names to vectors whose elements are all
alike: a `dtype`, the bytes of one `element`, and a `size` or, in a reply, whether it is `uniform`.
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


def _write(tensors, step=0):
    def describe(array):
        element = array[:1].tobytes()
        uniform = array.tobytes() == element * array.size
        return {"dtype": array.dtype.name, "element": list(element), "uniform": uniform}

    return {"tensors": {name: describe(array) for name, array in tensors.items()}, "step": step}


class _Worker:
    client = job = None

    def answer(self, command):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                reply = getattr(self, command.pop("call"))(**command) or {}
            except fanfold.Error as error:
                reply = {"code": error.code.name, "message": error.message}
        if self.job:
            reply |= {"rank": self.job.rank, "contributors": self.job.contributors}
        return reply | {"warnings": [str(warning.message) for warning in caught]}

    def join(self, target, job, options):
        self.leave()
        self.client = fanfold.connect(target)
        self.job = self.client.join(job, **options)

    def leave(self):
        if self.client:
            self.client.close()
        self.client = self.job = None

    def init(self, tensors):
        self.job.init(_read(tensors))

    def latest(self):
        step, weights = self.job.latest()
        return _write(weights, step)

    def all_reduce(self, tensors, key):
        return _write(self.job.all_reduce(_read(tensors), key=key))

    def step(self, tensors, sgd, **options):
        step, weights = self.job.step(_read(tensors), update=fanfold.SGD(**sgd), **options)
        return _write(weights, step)


if __name__ == "__main__":
    worker = _Worker()
    for line in sys.stdin:
        print(json.dumps(worker.answer(json.loads(line))), flush=True)
