"""fanfold.torch.DiLoCo, against the same algorithm written out with PyTorch's own optimizers."""

import copy
import time
import warnings

import pytest
import torch
from torch import nn

import fanfold
from fanfold.torch import DiLoCo
from harness.checks import Code, invalid, refused
from harness.rounds import begin, ranks_named, together
from harness.server import PATIENCE, wait_until

ALONE = {"world_size": 1, "min_workers": 1}


def new_model(seed=0):
    """It has tied weights, a frozen one, BatchNorm's buffers, and a mask with infinities."""
    torch.manual_seed(seed)
    layers = nn.Embedding(10, 40), nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Linear(40, 10)
    model = nn.Sequential(*layers)
    model[3].weight = model[0].weight
    model[1].bias.requires_grad_(False).zero_()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("flags", torch.tensor([True, False]))
    return model


class Trainer:
    """Learns that each digit is followed by the next, from batches that depend only on `seed`."""

    def __init__(self, model, seed=0):
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        self.random = torch.Generator().manual_seed(seed)

    def loss(self):
        digits = torch.randint(10, (32,), generator=self.random)
        return nn.functional.cross_entropy(self.model(digits).float(), (digits + 1) % 10)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()

    def diloco(self, job, *arguments, **options):
        return DiLoCo(job, self.model, self.optimizer, *arguments, **options)


def assert_same_model(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def assert_trained(model):
    digits = torch.arange(10)
    assert (model.eval()(digits).argmax(1) == (digits + 1) % 10).all()


@torch.no_grad()
def streaming_diloco(trainers, fragments, period, overlap, steps):
    """The job's final model. `fragments` has each one's names."""
    shared = copy.deepcopy(trainers[0].model)
    weights = shared.state_dict(keep_vars=True)
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    states, due = [trainer.model.state_dict() for trainer in trainers], {}
    for step in range(1, steps + 1):
        with torch.enable_grad():
            for trainer in trainers:
                trainer.train(1)
        for turn, names in enumerate(fragments):
            if step % period != (turn + 1) * period // len(fragments) % period:
                continue
            sent = [{name: state[name].clone() for name in names} for state in states]
            outer.zero_grad()
            for name in names:
                mean = torch.stack([each[name] for each in sent]).double().mean(0)
                if isinstance(weights[name], nn.Parameter):
                    weights[name].grad = (weights[name] - mean).float()
                else:
                    weights[name].copy_(mean)
            outer.step()
            due[step + overlap] = sent
        for state, sent in zip(states, due.pop(step, ()), strict=False):
            for name, before in sent.items():
                since = state[name] - before if isinstance(weights[name], nn.Parameter) else 0
                state[name].copy_(weights[name] + since)
    return shared


@pytest.mark.parametrize(("fragments", "overlap"), [(1, 0), (1, 3), (3, 0), (3, 4)])
def test_it_is_streaming_diloco(start_server, connect, join, job_name, fragments, overlap):
    servers = [start_server() for _ in range(2)]
    jobs = join([f"{servers[0].tcp},{servers[1].unix}"] * 2, min_workers=2)
    trainers = [Trainer(new_model(), rank) for rank in range(2)]

    def train(job):
        with trainers[job.rank].diloco(job, 6, fragments, overlap) as diloco:
            trainers[job.rank].train(26)
        return diloco.step

    assert together(jobs, train) == [26, 26]
    assert_same_model(trainers[0].model, trainers[1].model)

    held = {}
    for resident in (each for server in servers for each in connect(server.tcp).list()):
        fragment, _, name = resident.name.partition("/weights/")
        held.setdefault(fragment, []).extend([name] if name else [])
    held = [names for _, names in sorted(held.items()) if names]
    assert len(held) == fragments
    assert set(new_model().state_dict()) - set().union(*held) == {"1.bias", "3.weight", "flags"}

    expected = streaming_diloco([Trainer(new_model(), r) for r in range(2)], held, 6, overlap, 26)
    torch.testing.assert_close(
        trainers[0].model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-4
    )
    assert trainers[0].model[3].weight is trainers[0].model[0].weight


def test_a_worker_that_comes_later_starts_from_the_jobs_weights(client):
    first, second = Trainer(new_model(0)), Trainer(new_model(1))
    with client.join("job", **ALONE) as job, first.diloco(job, 10, 2):
        first.train(35)
    with client.join("job", **ALONE) as job, second.diloco(job, 10, 2) as diloco:
        assert_same_model(first.model, second.model)
        assert (diloco.step, diloco.job_step) == (0, 35)
        second.train(5)
        assert client.jobs()[0].steps == {"0": 4, "1": 4}


@pytest.mark.parametrize("behind", [2, 9])
@pytest.mark.parametrize(("fragments", "overlap"), [(1, 0), (2, 1)])
def test_a_worker_that_falls_behind_catches_up_unasked(client, behind, fragments, overlap):
    fast, slow = Trainer(new_model(), 0), Trainer(new_model(), 1)
    jobs = [client.join("job", world_size=2, min_workers=1) for _ in range(2)]
    with slow.diloco(jobs[1], 4, fragments, overlap) as diloco:
        with fast.diloco(jobs[0], 4, fragments, overlap):
            fast.train(4 * behind)
        slow.train(4 // fragments + overlap)
        assert diloco.job_step == 4 * behind
        assert_same_model(slow.model, fast.model)
        slow.train(4)
    (info,) = client.jobs()
    assert set(info.steps.values()) == {behind + 1} and info.workers[1].counted == fragments


@pytest.mark.parametrize("durable", [False, True])
def test_it_goes_on_through_a_crash_of_the_server(
    start_server, new_port, connect, tmp_path, durable
):
    listen = [f"127.0.0.1:{new_port()}"]
    server, trainer = start_server(f"--state-dir={tmp_path}", listen=listen), Trainer(new_model())
    job = connect(server.tcp).join("job", durable=durable, **ALONE)
    with trainer.diloco(job, 10, 2, compress="int8") as diloco:
        trainer.train(50)
        server.kill()
        start_server(f"--state-dir={tmp_path}", listen=listen)
        with warnings.catch_warnings(record=True, action="always") as caught:
            while diloco.job_step < 200:
                trainer.train(1)
    assert diloco.step == (200 if durable else 255)
    said = {str(warning.message).partition(",")[0] for warning in caught}
    assert said == (set() if durable else {"the job has gone back from step 5 to step 0"})
    assert_trained(trainer.model)


def test_a_worker_that_is_out_of_phase_skips_ahead_by_its_lateness(client):
    early, late = Trainer(new_model(), 0), Trainer(new_model(), 1)
    jobs = [client.join("job", world_size=2, min_workers=1) for _ in range(2)]

    def slowly(steps):
        for _ in range(steps):
            time.sleep(0.01)
            late.train(1)

    with late.diloco(jobs[1], 40, overlap=1) as diloco, early.diloco(jobs[0], 40):
        slowly(20)
        early.train(40)
        slowly(21)
        # It sent 20 of its own steps after the other. A busy machine blurs that.
        assert 10 <= diloco.job_step - diloco.step <= 40


@pytest.mark.filterwarnings("ignore:the job has gone back")
def test_a_worker_that_waits_in_a_lost_future_goes_back_for_the_others(
    start_server, new_port, connect, tmp_path
):
    listen, terms = [f"127.0.0.1:{new_port()}"], {"world_size": 2, "min_workers": 2}
    server = start_server(f"--state-dir={tmp_path}", listen=listen)

    def train(rank, last, at_step_8=None):
        trainer, client = Trainer(new_model(), rank), connect(listen[0])
        with client.join("job", rank=rank, **terms) as job, trainer.diloco(job, 8, 4) as diloco:
            while diloco.job_step < last:
                trainer.train(1)
                if diloco.step == 8 and at_step_8:
                    at_step_8()
        return trainer.model

    # The survivor waits in the second fragment, and the checkpoint lacks a step of the first.
    survivor = begin(train, 0, 24)
    train(1, 10, at_step_8=connect(server.tcp).checkpoint)
    watcher = connect(server.tcp)
    wait_until(lambda: [r.fragment for r in watcher.jobs()[0].open_rounds] == ["1"])
    server.kill()
    start_server(f"--state-dir={tmp_path}", listen=listen)
    assert_same_model(begin(train, 1, 24).result(PATIENCE), survivor.result(PATIENCE))


def test_an_optimizer_that_calls_its_base_class_counts_each_step_once(client):
    class Derived(torch.optim.SGD):
        def step(self):
            return super().step()

    trainer = Trainer(new_model())
    trainer.optimizer = Derived(trainer.model.parameters(), lr=0.01)
    with trainer.diloco(client.join("job", **ALONE), 5) as diloco:
        trainer.train(5)
    assert diloco.step == 5


def test_what_would_be_lost_in_silence_is_not(client):
    trainer, job = Trainer(new_model()), client.join("job", **ALONE)
    with pytest.warns(UserWarning, match="after 3 steps"), trainer.diloco(job, 4):
        trainer.train(3)
    with pytest.warns(UserWarning, match="'2.running_var' is not finite"), trainer.diloco(job, 4):
        trainer.model[2].running_var[0] = torch.nan
        trainer.train(4)
    assert (trainer.model[2].running_var == 1).all()
    with invalid("'1.bias' was frozen"), trainer.diloco(job, 4):
        trainer.model.requires_grad_()
        trainer.train(4)


def test_an_optimizer_that_is_not_the_models_or_not_dilocos_is_noticed(client):
    trainer, job = Trainer(new_model()), client.join("job", **ALONE)
    with invalid("none of the model's parameters"):
        fanfold.torch.DiLoCo(job, new_model(), trainer.optimizer)
    with pytest.warns(UserWarning, match="after 0 steps"), trainer.diloco(job, 4):
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.1)
        trainer.train(8)
    trainer.optimizer.add_param_group({"params": torch.nn.Linear(1, 1).parameters()})
    with pytest.warns(UserWarning, match="2 of the optimizer's parameters"):
        trainer.diloco(job, 4).close()


def test_a_fragment_that_one_server_has_lost_is_noticed(start_server, connect):
    targets, trainer = [start_server().tcp for _ in range(2)], Trainer(new_model())
    with connect(targets).join("job", **ALONE) as job, trainer.diloco(job, 4, 2):
        trainer.train(12)
    connect(targets[1]).abort("job", remove_weights=True)
    with pytest.warns(UserWarning, match="fragment 1 starts afresh, and others are at step 3"):
        trainer.diloco(connect(targets).join("job", **ALONE), 4, 2).close()


@pytest.mark.parametrize("compress", [None, "int4"])
@pytest.mark.parametrize("precision", ["autocast", "bfloat16 weights", "compiled"])
def test_mixed_precision_and_compiled_models(server, join, precision, compress):
    jobs = join([server.tcp] * 2, min_workers=2)
    models = [new_model(rank) for rank in range(2)]
    if precision == "bfloat16 weights":
        models = [model.bfloat16() for model in models]
    wrapped = [torch.compile(models[0], backend="eager") if precision == "compiled" else models[0]]
    trainers = [Trainer(model, rank) for rank, model in enumerate([*wrapped, models[1]])]

    def train(job):
        trainer = trainers[job.rank]
        scaler = torch.amp.GradScaler("cpu", 2.0**24, enabled=precision == "autocast")
        with trainer.diloco(job, 10, 2, 2, compress=compress) as diloco:
            while diloco.job_step < 150:
                trainer.optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16, enabled=precision == "autocast"):
                    loss = trainer.loss()
                scaler.scale(loss).backward()
                scaler.step(trainer.optimizer)
                scaler.update()
        return scaler.get_scale()

    assert max(together(jobs, train)) < 2**24, "the scaler should have skipped some steps"
    assert_same_model(*models)
    assert_trained(models[0])


def test_it_passes_on_the_options_of_step(client):
    trainer = Trainer(new_model())
    start = copy.deepcopy(trainer.model)
    options = {"outer": fanfold.SGD(lr=1), "clip_norm": 1e-3, "merge": "median"}
    with trainer.diloco(client.join("job", **ALONE), 5, **options):
        trainer.train(5)
    moved = nn.utils.parameters_to_vector(trainer.model.parameters())
    assert 0 < (moved - nn.utils.parameters_to_vector(start.parameters())).norm() < 1.01e-3


def test_leaving_removes_the_hook_even_after_an_error(client):
    trainer, job = Trainer(new_model()), client.join("job", **ALONE)
    with pytest.raises(ZeroDivisionError), trainer.diloco(job, 1) as diloco:
        trainer.train(2)
        raise ZeroDivisionError
    trainer.train(2)
    assert diloco.step == 2 and job.latest()[0] == 2


@pytest.mark.filterwarnings("ignore:the buffer")
def test_a_model_that_has_diverged_is_an_error_and_spoils_nothing(client):
    trainer, job = Trainer(new_model()), client.join("job", **ALONE)
    with invalid("not finite"), trainer.diloco(job, 2):
        trainer.train(2)
        trainer.model[1].weight.data[0, 0] = torch.nan
        trainer.train(2)
    with trainer.diloco(job, 2) as diloco:
        assert diloco.job_step == 2 and trainer.loss().isfinite()


@pytest.mark.parametrize("counts", [(1, 2), (2, 1), (2, 3), (3, 2)])
def test_workers_that_cut_the_model_differently_are_told_with_both_ranks(server, join, counts):
    jobs = join([server.tcp] * 2, min_workers=2)
    Trainer(new_model()).diloco(jobs[0], 6, counts[0])
    with refused(Code.FAILED_PRECONDITION) as refusal:
        Trainer(new_model()).diloco(jobs[1], 6, counts[1])
    assert ranks_named(refusal.value.message) == {0, 1}


@pytest.mark.parametrize(
    "options",
    [
        {"sync_every": 0},
        {"sync_every": 2.5},
        {"fragments": 101},
        {"overlap": -1},
        {"overlap": 101},
        {"compress": "int2"},
        {"merge": "mode"},
        {"clip_norm": 0},
        {"average": ["missing"]},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_once(client, options):
    with invalid(*options):
        Trainer(new_model()).diloco(client.join("job", **ALONE), **options)
    assert client.list() == []


def test_a_strict_job_is_refused(client):
    with invalid("min_workers"):
        Trainer(new_model()).diloco(client.join("job", rank=0, world_size=1))
