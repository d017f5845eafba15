"""What earlier releases stored still opens, and their clients still work.

Each folder here is named for a release's commit, and was written by scripts/record-release.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import ml_dtypes
import numpy as np
import pytest
import safetensors

import fanfold
from harness.checks import assert_same
from harness.server import PATIENCE, environment

HERE = Path(__file__).parent
RELEASES = sorted(wheel.parent.name for wheel in HERE.glob("*/*.whl"))
DTYPES = {"F16": "f2", "BF16": ml_dtypes.bfloat16, "F32": "f4", "F64": "f8", "BOOL": "bool"}
DTYPES |= {"I8": "i1", "U8": "u1", "I32": "i4", "I64": "i8"}

pytestmark = pytest.mark.parametrize("release", sorted({"dae1ff7", *RELEASES}))


@pytest.fixture
def stored(release):
    """The tensors of the release's checkpoint, by namespace and name, as safetensors reads them."""
    data = (HERE / release / "state" / "checkpoint.safetensors").read_bytes()
    tensors = {}
    for key, tensor in safetensors.deserialize(data):
        namespace, _, name = key.partition("/")
        array = np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        tensors[unquote(namespace), name] = array
    return tensors


@pytest.fixture
def start(start_server, release, tmp_path):
    """Starts today's server on a copy of the release's state directory."""
    shutil.copytree(HERE / release / "state", tmp_path / "state")
    return lambda: start_server(f"--state-dir={tmp_path / 'state'}")


def test_its_python_client_passes_a_tour(release, start_server, tmp_path):
    server = start_server(f"--state-dir={tmp_path}")
    (wheel,) = (HERE / release).glob("*.whl")
    command = [sys.executable, HERE / "tour.py", server.tcp, server.unix]
    env = environment(PYTHONPATH=str(wheel))
    imported = subprocess.check_output(command, env=env, text=True, timeout=2 * PATIENCE)
    assert imported.startswith(str(wheel))


def test_its_state_directory_opens_whole_and_is_written_back_whole(start, stored, connect):
    namespaces = {namespace for namespace, _ in stored}
    assert len(namespaces) == 3
    for _ in range(2):
        server = start()
        for namespace in namespaces:
            client = connect(server.tcp, namespace=namespace)
            names = [name for space, name in stored if space == namespace]
            assert [handle.name for handle in client.list()] == sorted(names)
            for name in names:
                assert_same(client.get(name), stored[namespace, name])
        connect(server.tcp, namespace="new").put("forces a checkpoint", 1)
        assert server.stop() == 0


def sgd_steps(w, state, g):
    velocity = state("velocity/w")
    while True:
        velocity = 0.9 * velocity + g
        w = w - 0.25 * (g + 0.9 * velocity)
        yield w


def adam_steps(w, state, g):
    m, v, t = state("adam_m/w"), state("adam_v/w"), state("adam_step")
    while True:
        m, v, t = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, t + 1
        w = w - 0.0625 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        yield w


OPTIMIZERS = {
    "sgd": (fanfold.SGD(lr=0.25, momentum=0.9, nesterov=True), sgd_steps),
    "adam": (fanfold.Adam(lr=0.0625), adam_steps),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_its_jobs_go_on_from_where_they_were(start, stored, connect, optimizer, dtype):
    name, (update, reference) = f"{optimizer}-{dtype}", OPTIMIZERS[optimizer]
    w = stored["jobs", f"{name}/weights/w"]
    delta = np.full_like(w, -0.125)  # Against the stored momentum, so that losing it would show.
    expected = reference(
        w.astype("f8"),
        lambda part: stored["jobs", f"{name}/optimizer/{part}"].astype("f8"),
        delta.astype("f8"),
    )
    # The second server starts from what the first made of the old state.
    for key in (3, 4):
        server = start()
        client = connect(server.tcp, namespace="jobs")
        with client.join(name, world_size=1, min_workers=1, timeout=PATIENCE) as job:
            step, weights = job.latest()
            assert step == key and weights["count"] == key
            assert_same(weights["w"], w)
            step, weights = job.step({"w": delta, "count": np.int64(-1)}, key=key, update=update)
        w, exact = weights["w"], next(expected)
        assert step == key + 1 and w.dtype.name == dtype
        rounding = float(ml_dtypes.finfo(w.dtype).eps) / 2
        np.testing.assert_allclose(w.astype("f8"), exact, rtol=rounding, atol=1e-6)
        assert server.stop() == 0


def test_a_second_moment_that_was_stored_as_0_does_not_ruin_the_weights(start, connect):
    client = connect(start().tcp, namespace="jobs")
    with client.join("small-deltas", world_size=1, min_workers=1, timeout=PATIENCE) as job:
        _, weights = job.step({"w": np.zeros(8, "f2")}, key=1, update=fanfold.Adam(lr=0.001))
    np.testing.assert_allclose(weights["w"], 0.998, atol=2e-3)
