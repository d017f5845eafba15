"""A client says which feature an older server lacks."""

import concurrent.futures
import contextlib

import grpc
import numpy as np
import pytest

from fanfold._protocol import pb
from harness import raw
from harness.checks import Code, refused
from harness.raw_rounds import wait_for_arrivals, wait_for_workers
from harness.relay import Relay
from harness.workers import filled

FEATURES = [
    "exactly_once",
    "finite_steps",
    "average",
    "master_weights",
    "narrow_deltas",
    "job_warnings",
]


class WithoutFeatures(grpc.GenericRpcHandler):
    """Passes calls on to a server, and hides the features that it gives to a worker."""

    def __init__(self, channel):
        self._channel = channel

    def service(self, details):
        def forward(requests, context):
            replies = self._channel.stream_stream(details.method)(requests)
            context.add_callback(replies.cancel)
            try:
                for reply in replies:
                    yield self._hide(reply) if details.method.endswith("/Join") else reply
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)

    @staticmethod
    def _hide(frame):
        message = pb.JobMessage.FromString(frame)
        if not message.HasField("joined"):
            return frame
        message.joined.ClearField("features")
        return message.SerializeToString()


@contextlib.contextmanager
def older_front(server):
    with raw.channel(server.tcp) as channel, concurrent.futures.ThreadPoolExecutor(16) as threads:
        front = grpc.server(threads, [WithoutFeatures(channel)])
        port = front.add_insecure_port("127.0.0.1:0")
        front.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            front.stop(0).wait()


@pytest.fixture
def older(server):
    with older_front(server) as target:
        yield target


def test_info_lists_the_features_and_a_worker_misses_none(
    client, server, new_worker, language, job_name
):
    assert set(FEATURES) <= set(client.info().features)
    assert not new_worker(language).join(server.tcp, job_name, world_size=1, min_workers=1).warnings


def test_joining_warns_and_average_is_refused(older, new_worker, language, job_name):
    worker = new_worker(language).join(older, job_name, world_size=1, min_workers=1)
    (warning,) = worker.warnings
    assert all(word in warning for word in [older, *FEATURES])
    step = {"tensors": {"w": filled(1)}, "key": 0, "sgd": {"lr": 0.5}}
    worker.call("init", tensors=step["tensors"])
    with refused(Code.UNIMPLEMENTED, older, "average"):
        worker.call("step", average=["w"], **step)
    assert worker.call("step", **step) == {"w": 0.5}


def test_compression_is_refused_in_an_elastic_job_that_goes_on(
    older, new_worker, language, job_name
):
    worker = new_worker(language).join(older, job_name, world_size=1, min_workers=1)
    call = {"tensors": {"w": filled(1, 2000)}, "key": 0}
    worker.call("init", tensors=call["tensors"])
    with refused(Code.UNIMPLEMENTED, older, "compression"):
        worker.call("all_reduce", compress="int8", **call)
    with refused(Code.UNIMPLEMENTED, older, "compression"):
        worker.call("step", compress="int8", sgd={"lr": 0.5}, **call)
    assert worker.call("step", sgd={"lr": 0.5}, **call) == {"w": 0.5}


def test_compression_is_refused_in_a_strict_job(older, new_worker, language, job_name):
    worker = new_worker(language).join(older, job_name, rank=0, world_size=1)
    assert worker.call("all_reduce", tensors={"x": filled(1, 2000)}) == {"x": 1}
    with refused(Code.UNIMPLEMENTED, older, "compression"):
        worker.call("all_reduce", tensors={"x": filled(1, 2000)}, compress="int8")


def test_a_call_is_not_sent_again_under_another_rank(
    older, server, connect, new_worker, language, job_name
):
    terms = {"world_size": 3, "min_workers": 2}
    with Relay(older) as relay, connect(server.tcp) as client:
        worker = new_worker(language).join(relay.target, job_name, **terms)
        others = [client.join(job_name, **terms)]
        worker.begin("all_reduce", tensors={"x": filled(1)}, key=0)
        wait_for_arrivals(server.tcp, job_name, [0])
        relay.cut()
        wait_for_workers(server.tcp, job_name, [1])
        others.append(client.join(job_name, rank=0, **terms))
        relay.resume()
        with refused(Code.ABORTED, "exactly_once"):
            worker.result()
        assert worker.rank == 2


@pytest.mark.parametrize(
    ("verb", "options", "feature"),
    [("reduce_scatter", {}, "reduce_scatter"), ("all_reduce", {"op": "product"}, "product")],
)
def test_a_newer_collective_or_op_is_refused_by_name(
    older, client, new_worker, language, job_name, tmp_path, verb, options, feature
):
    assert feature in client.info().features
    worker = new_worker(language).join(older, job_name, rank=0, world_size=1)
    worker.begin_collective(verb, {"x": np.ones(2)}, tmp_path, **options)
    with refused(Code.UNIMPLEMENTED, older, f"the feature {feature}"):
        worker.result()


@pytest.mark.parametrize(
    ("option", "feature"),
    [
        ({"fragment": "a"}, "fragments"),
        ({"clip_norm": 1}, "clip_norm"),
        ({"merge": "median"}, "median"),
    ],
)
def test_an_option_that_it_would_ignore_is_refused_by_name(
    older, new_worker, language, job_name, option, feature
):
    worker = new_worker(language).join(older, job_name, world_size=1, min_workers=1)
    worker.call("init", tensors={"w": filled(1)})
    with refused(Code.UNIMPLEMENTED, older, f"the feature {feature}"):
        worker.call("step", tensors={"w": filled(1)}, key=0, sgd={"lr": 1}, **option)


def test_durable_is_refused(start_server, new_worker, language, tmp_path):
    server = start_server(f"--state-dir={tmp_path}")
    with older_front(server) as older, refused(Code.UNIMPLEMENTED, older, "the feature durable"):
        new_worker(language).join(older, "job", world_size=1, min_workers=1, durable=True)
