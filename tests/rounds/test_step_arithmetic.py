"""The server's side of a step: master weights, old 16-bit state, and values that are not finite."""

import ml_dtypes
import numpy as np
import pytest
import torch

import fanfold
from fanfold._protocol import pb
from harness.checks import Code, assert_same, invalid, refused
from harness.raw_rounds import Kind, Worker, chunked
from harness.rounds import MIB, noise, together

BF16 = np.dtype(ml_dtypes.bfloat16)
HALVES = [np.dtype("f2"), BF16]
FLOATS = [*HALVES, np.dtype("f4"), np.dtype("f8")]
PLAIN = fanfold.SGD(lr=1.0)
OPTIMIZERS = {
    "momentum": (
        fanfold.SGD(lr=0.01, momentum=0.9),
        lambda w: torch.optim.SGD([w], lr=0.01, momentum=0.9),
    ),
    "adam": (fanfold.Adam(), lambda w: torch.optim.Adam([w])),
}


@pytest.fixture
def job(client):
    return client.join("job", world_size=1, min_workers=1)


def follow(weights, optimizer, gradients):
    for gradient in gradients:
        weights.grad = torch.tensor(gradient.astype("f4"))
        optimizer.step()
    return weights.numpy()


def assert_mastered(client, weights, expected):
    master = client.get("job/optimizer/master/w")
    np.testing.assert_allclose(master, expected, rtol=1e-5, atol=1e-6)
    assert_same(weights, master.astype(weights.dtype))
    state = [handle.name for handle in client.list() if handle.name.startswith("job/optimizer/")]
    assert {client.get(name).dtype for name in state if name.endswith("/w")} == {np.dtype("f4")}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_weights_follow_pytorch_in_float32(client, job, dtype, optimizer):
    update, theirs = OPTIMIZERS[optimizer]
    start, *deltas = ((noise(270_000, "f4", seed) / 1000).astype(dtype) for seed in range(6))
    job.init({"w": start})
    for key, delta in enumerate(deltas):
        _, weights = job.step({"w": delta}, key=key, update=update)
    reference = torch.tensor(start.astype("f4"))
    assert weights["w"].dtype == dtype
    assert_mastered(client, weights["w"], follow(reference, theirs(reference), deltas))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_job_stored_with_16_bit_state_and_no_master_goes_on(client, job, dtype, optimizer):
    update, theirs = OPTIMIZERS[optimizer]
    start, m, v, *deltas = ((noise(50, "f4", seed) / 100).astype(dtype) for seed in range(6))
    state = {"velocity": m} if optimizer == "momentum" else {"adam_m": m, "adam_v": abs(v)}
    stored = {"weights/w": start, "step": np.int64(7), "optimizer/adam_step": np.int64(7)}
    for name, value in (stored | {f"optimizer/{n}/w": x for n, x in state.items()}).items():
        client.put(f"job/{name}", value)
    for key, delta in enumerate(deltas, 7):
        _, weights = job.step({"w": delta}, key=key, update=update)

    reference, m, v = (torch.tensor(x.astype("f4")) for x in (start, m, abs(v)))
    resumed = theirs(reference)
    resumed.state[reference] = (
        {"momentum_buffer": m}
        if optimizer == "momentum"
        else {"step": torch.tensor(7.0), "exp_avg": m, "exp_avg_sq": v}
    )
    assert_mastered(client, weights["w"], follow(reference, resumed, deltas))


@pytest.mark.parametrize("stored", [False, True], ids=["afresh", "stored in float16"])
def test_adams_v_does_not_underflow(client, job, stored):
    job.init({"w": np.float16([1])})
    job.step({"w": np.float16([1e-3])}, key=0, update=fanfold.Adam())
    for name in ("job/optimizer/adam_m/w", "job/optimizer/adam_v/w") if stored else ():
        client.put(name, client.get(name).astype("f2"))
    _, weights = job.step({"w": np.float16([0])}, key=1, update=fanfold.Adam())
    assert weights["w"] == pytest.approx(0.998, abs=1e-3)


def test_a_job_whose_float16_v_had_overflowed_goes_on(client, job):
    job.init({"w": np.float16([0])})
    stored = {
        "adam_m/w": np.float16([1000]),
        "adam_v/w": np.float16([np.inf]),
        "adam_step": np.int64(1),
    }
    for name, value in stored.items():
        client.put(f"job/optimizer/{name}", value)
    _, weights = job.step({"w": np.float16([0])}, key=0, update=fanfold.Adam(lr=1))
    m, v = 900 / (1 - 0.9**2), 0.999 * 65504 / (1 - 0.999**2)
    assert weights["w"] == pytest.approx(-m / v**0.5, rel=1e-3)


def test_the_mean_of_narrow_deltas_is_not_rounded_to_their_dtype(server, join):
    jobs = join([server.tcp] * 2, min_workers=2)
    jobs[0].init(np.zeros(1, "f4"))
    deltas = np.array([[1], [2**-10]], BF16)
    for _, weights in together(jobs, lambda job: job.step(deltas[job.rank], key=0, update=PLAIN)):
        assert_same(weights, np.float32([-(0.5 + 2**-11)]))


def test_what_a_user_writes_over_a_weight_prevails_over_its_master(client, job):
    def step(key, size=2):
        return job.step({"w": np.full(size, 2**-10, BF16)}, key=key, update=PLAIN)[1]["w"].tolist()

    job.init({"w": np.ones(2, BF16)})
    assert step(0) == [1, 1]
    client.put("job/weights/w", np.array([5, 1], BF16))
    assert [step(1), step(2)] == [[5, 1], [5, 1 - 2**-8]]
    client.run("assign_add", client.handle("job/weights/w"), 2)
    assert step(3) == [7, 3]
    client.put("job/weights/w", np.full(3, 9, BF16))
    assert step(4, 3) == [9, 9, 9]


def test_a_master_outlives_a_restart(start_server, connect, tmp_path):
    for key in range(3):
        server = start_server(f"--state-dir={tmp_path}")
        with connect(server.tcp).join("job", world_size=1, min_workers=1) as job:
            job.init(np.ones(1, BF16))
            _, weights = job.step(np.full(1, 2**-10, BF16), key=key, update=PLAIN)
        assert server.stop() == 0
    assert weights == 1 - 2**-8


def test_the_master_of_an_averaged_variance_does_not_make_it_negative(job):
    def step(key, delta):
        deltas = {"var": np.array([delta], BF16)}
        return job.step(deltas, key=key, update=fanfold.Adam(), average="var")[1]["var"]

    job.init({"var": np.ones(1, BF16)})
    assert [step(key, 2**-10) for key in range(3)] == [1, 1, 1 - 2**-8]
    assert step(3, 2**-9) == 1 - 2**-8
    assert step(4, 1 - 2**-8) == 0


def test_a_step_of_16_bit_weights_is_refused_before_the_upload_if_its_state_cannot_fit(
    start_server, connect
):
    server = start_server("--memory-limit=64MiB")
    job = connect(server.tcp).join("job", world_size=1, min_workers=1)
    ones = np.ones(4 * MIB, BF16)
    job.init(ones)
    with refused(Code.RESOURCE_EXHAUSTED, "the job needs"):
        job.step(ones, key=0, update=fanfold.Adam())
    assert not job.step(ones, key=0, update=PLAIN)[1].any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_bad_element_is_found_anywhere_and_the_largest_numbers_pass(job, dtype):
    size, largest = 70_001, ml_dtypes.finfo(dtype).max
    job.init({"w": np.zeros(size, dtype)})
    deltas = np.resize(np.array([largest, -largest], dtype), size)
    for index, value in [(0, np.nan), (255, np.inf), (256, -np.inf), (size - 1, -np.nan)]:
        spoiled = deltas.copy()
        spoiled[index] = value
        with invalid('"w"', f"element {index} is"):
            job.step({"w": spoiled}, key=0, update=PLAIN)
    assert_same(job.step({"w": deltas}, key=0, update=PLAIN)[1]["w"], -deltas)


def test_chunks_that_end_inside_an_element_hide_nothing(server, connect, job_name):
    terms = {"world_size": 2, "min_workers": 1}
    job = connect(server.tcp).join(job_name, **terms)
    job.init({"a": np.zeros(3, "i1"), "b": np.zeros(2, "f8")})
    step = {"kind": Kind.KIND_STEP, "optimizer": "apply_sgd"}
    step["optimizer_settings"] = [pb.Attribute(name="lr", number=1)]
    with Worker(server.tcp, job=job_name, **terms) as worker:
        for tag, (last, code) in enumerate([(np.nan, Code.INVALID_ARGUMENT), (2, Code.OK)]):
            worker.contribute(tag, chunked([3], "int8", "a"), chunked([2], "float64", "b"), **step)
            worker.upload(tag, b"\xff" * 3 + np.float64([1, last]).tobytes(), [2, 4, 7, 5, 1])
            worker.result(tag, code)
    assert job.latest()[1]["b"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("start", "delta", "update", "name"),
    [
        (np.float32([0, 3e38]), -3e38, PLAIN, "weights/w"),
        (np.float16([0, 6e4]), -6e4, PLAIN, "weights/w"),
        (np.float32([0, 0]), 1e30, fanfold.Adam(), "optimizer/adam_v/w"),
    ],
    ids=["float32", "only in float16", "only the state"],
)
def test_a_step_that_would_overflow_changes_nothing(client, job, start, delta, update, name):
    job.init({"w": start})
    with refused(Code.ABORTED, f'"job/{name}"', "element 1", "not be finite"):
        job.step({"w": np.array([1, delta], start.dtype)}, key=0, update=update)
    assert [handle.name for handle in client.list()] == ["job/step", "job/weights/w"]
    step, weights = job.step({"w": np.zeros_like(start)}, key=0, update=update)
    assert step == 1
    assert_same(weights["w"], start)


@pytest.mark.parametrize("name", ["job/weights/w", "job/optimizer/velocity/w"])
def test_a_nan_in_the_jobs_own_tensors_is_named_and_can_be_repaired(client, job, name):
    update, zeros = fanfold.SGD(lr=1.0, momentum=0.5), np.zeros(1)
    job.init({"w": zeros})
    client.put(name, np.full(1, np.nan))
    with refused(Code.FAILED_PRECONDITION, f'"{name}"', "put"):
        job.step({"w": zeros}, key=0, update=update)
    client.put(name, zeros)
    assert job.step({"w": np.ones(1)}, key=0, update=update)[1]["w"] == -1


def test_init_refuses_a_nan_only_if_it_would_set_the_weights(job):
    spoiled = {"b": np.ones(1), "w": np.float32([1, np.nan])}
    with invalid('"w"', "element 1", "NaN"):
        job.init(spoiled)
    job.init(spoiled | {"w": np.float32([1, 2])})
    job.init(spoiled)
    assert job.latest()[1]["w"].tolist() == [1, 2]


@pytest.mark.parametrize("dtype", [BF16, np.dtype("f4")], ids=str)
def test_the_infinities_of_a_mask_stay(job, dtype):
    mask = np.array([0, -np.inf], dtype)
    job.init({"mask": mask})
    for key in range(2):
        _, weights = job.step({"mask": np.zeros_like(mask)}, key=key, update=fanfold.Adam())
    assert_same(weights["mask"], mask)


def test_average_takes_any_collection_of_names_and_may_name_what_is_left_out(job):
    job.init({"var": np.ones(1), "flag": np.ones(1, bool), "seen": np.int64([3])})
    step = {"deltas": {"var": np.full(1, 0.25)}, "update": fanfold.SGD(lr=100.0)}
    for bad in (True, [1], iter(["var"])):
        with invalid("average"):
            job.step(key=0, average=bad, **step)
    for key, average in enumerate([{"var": 0}, {"var", "flag"}, ("seen", "var"), "var"]):
        _, weights = job.step(key=key, average=average, **step)
    assert {name: x.item() for name, x in weights.items()} == {"var": 0, "flag": True, "seen": 3}


def test_a_warning_points_at_the_users_line_and_is_in_the_servers_log(start_server, connect):
    server = start_server()
    job = connect(server.tcp).join("job", world_size=1, min_workers=1)
    job.init({"old": np.ones(1)})
    with pytest.warns(UserWarning, match="and 93 more") as caught:
        job.init({f"new{i}": np.ones(1) for i in range(100)})
    assert [warning.filename for warning in caught] == [__file__]
    job.leave()
    assert server.stop() == 0 and str(caught[0].message) in server.log
