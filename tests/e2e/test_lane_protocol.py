"""The server's side of lanes.proto, against clients that keep its rules and clients that do not."""

import concurrent.futures
import contextlib
import os
import ssl
import time

import grpc
import numpy as np
import pytest

from fanfold._protocol import pb
from harness import raw, raw_lanes, raw_rounds
from harness.certificates import Authority
from harness.checks import Code
from harness.raw_lanes import HEADER, PREFACE, Lane
from harness.raw_rounds import Kind, chunked
from harness.server import refusal, wait_until

MIB = 1 << 20
DATA = np.random.default_rng(0).integers(-100, 100, MIB, np.int8)


def ending(stream):
    with contextlib.suppress(grpc.RpcError):
        list(stream.messages)
    return stream.messages.code(), stream.messages.details()


def negate(stream, tag, lane_tag):
    stream.call(tag, raw.chunked_request(MIB), lane_tag=lane_tag)


def expect_negated(stream, tag):
    lane_tag = stream.expect(tag).lane_tag
    assert stream.lane.download(lane_tag, MIB) == (-DATA).tobytes()
    return lane_tag


def test_a_frame_may_overtake_its_call_and_frames_may_have_any_size(start_server):
    server, data = start_server(), DATA.tobytes()
    with raw_lanes.Stream(server.tcp) as stream:
        stream.lane.send(5, 0, data[:1])
        stream.lane.send(0)
        negate(stream, 1, lane_tag=5)
        stream.lane.send(5, 1, data[1:])
        expect_negated(stream, 1)
        wait_until(lambda: server.moved_bytes()["lane"] == 2 * MIB)
        assert server.moved_bytes()["grpc"] < 1000
        assert server.metric("fanfold_lanes") == 1
    wait_until(lambda: server.metric("fanfold_lanes") == 0)


def test_a_stream_ends_only_after_its_receipts(server):
    with raw_lanes.Stream(server.tcp) as stream:
        negate(stream, 1, lane_tag=1)
        stream.lane.send(1, 0, DATA.tobytes())
        lane_tag = expect_negated(stream, 1)
        stream.half_close()
        time.sleep(0.1)
        assert stream.messages.is_active()
        stream.lane.send(lane_tag)
        assert ending(stream)[0] is Code.OK


def test_the_frames_of_a_refused_or_cancelled_call_are_discarded(server):
    data = DATA.tobytes()
    with raw_lanes.Stream(server.tcp) as stream:
        stream.call(1, raw.chunked_request(1 << 50), lane_tag=1)
        stream.expect(1, Code.RESOURCE_EXHAUSTED)
        stream.lane.send(1, 0, data)

        # The call's tag is used again while half a frame of its first use is still to come.
        negate(stream, 1, lane_tag=2)
        stream.lane.socket.sendall(HEADER.pack(2, 0, MIB) + data[:1000])
        stream.send(cancel=[1])
        stream.expect(1, Code.CANCELLED)
        negate(stream, 1, lane_tag=3)
        stream.lane.socket.sendall(bytes(MIB - 1000))
        stream.lane.send(3, 0, data)
        expect_negated(stream, 1)


def test_a_call_cannot_have_both_a_lane_tag_and_chunks(server):
    with raw_lanes.Stream(server.tcp) as stream:
        negate(stream, 1, lane_tag=1)
        stream.send(chunk_tag=1, chunk=DATA.tobytes())
        stream.expect(1, Code.INVALID_ARGUMENT, "lane_tag")
        stream.assert_open()


BAD_FRAMES = {
    "past the end": ([(1, MIB - 3, 4)], "ends past"),
    "wrapping offset": ([(1, 2**64 - 2, 4)], "ends past"),
    "overlap": ([(1, 0, 8), (1, 7, 8)], "overlaps"),
    "repeat": ([(1, 16, 8), (1, 16, 8)], "overlaps"),
    "huge": ([(1, 0, 2**63)], "over the limit"),
    "no tag": ([(0, 0, 4)], "no tag"),
    "scattered": ([(1, 2 * i, 1) for i in range(16385)], "gaps"),
}


def frame_bytes(headers):
    return b"".join(HEADER.pack(*header) + bytes(min(header[2], 8)) for header in headers)


@pytest.mark.parametrize(("headers", "words"), BAD_FRAMES.values(), ids=BAD_FRAMES)
def test_a_bad_frame_fails_only_its_own_stream(server, headers, words):
    with raw_lanes.Stream(server.tcp) as good, raw_lanes.Stream(server.tcp) as bad:
        negate(good, 1, lane_tag=1)
        negate(bad, 1, lane_tag=1)
        bad.lane.socket.sendall(frame_bytes(headers))
        code, message = ending(bad)
        assert code is Code.INVALID_ARGUMENT and words in message
        good.lane.send(1, 0, DATA.tobytes())
        expect_negated(good, 1)


def test_a_bad_frame_does_not_count_in_an_elastic_round(server, job_name):
    join = {"job": job_name, "world_size": 2, "min_workers": 1, "straggler_wait_micros": 10**8}
    with (
        raw_lanes.Worker(server.tcp, **join) as good,
        raw_lanes.Worker(server.tcp, **join) as bad,
    ):
        for worker in (good, bad):
            worker.contribute(1, chunked([MIB], "int8"), lane_tag=1)
            worker.read_until(lambda w=worker: 1 in w.accepted)
        bad.lane.send(1, 0, bytes(MIB - 1))
        bad.lane.send(1, MIB - 2, b"ab")
        assert bad.ending()[0] is Code.INVALID_ARGUMENT
        good.lane.send(1, 0, DATA.tobytes())
        result = good.announced(1)
        assert list(result.contributors) == [0]
        assert good.lane.download(result.lane_tag, MIB) == DATA.tobytes()


def test_lane_tags_must_rise_and_need_a_lane(server):
    with raw_lanes.Stream(server.tcp) as stream:
        negate(stream, 1, lane_tag=7)
        negate(stream, 2, lane_tag=7)
        assert ending(stream) == (Code.INVALID_ARGUMENT, "lane_tag 7 is not above the last one, 7")
    with raw.Stream(server.tcp) as stream:
        negate(stream, 1, lane_tag=1)
        code, message = ending(stream)
        assert code is Code.INVALID_ARGUMENT and "no open lane" in message


def test_a_strict_job_reads_only_a_window_ahead_of_its_slowest_rank(start_server, job_name):
    server, size = start_server("--memory-limit=32MiB"), 64 * MIB
    data = np.tile(DATA, 64).tobytes()
    join = {"job": job_name, "world_size": 2}

    def take_part(worker):
        worker.contribute(1, chunked([size], "int8"), lane_tag=1, op="max")
        for offset in range(0, size, 16 * MIB):
            worker.lane.send(1, offset, data[offset : offset + 16 * MIB])

    def download(worker):
        lane_tag, pieces = worker.announced(1).lane_tag, []
        while sum(map(len, pieces)) < size:
            tag, _, piece = worker.lane.next_frame()
            assert tag in (0, lane_tag)
            pieces.append(piece)
        return b"".join(pieces)

    with (
        concurrent.futures.ThreadPoolExecutor(4) as pool,
        raw_lanes.Worker(server.tcp, rank=0, **join) as early,
        raw_lanes.Worker(server.tcp, rank=1, **join) as late,
    ):
        upload = pool.submit(take_part, early)
        wait_until(lambda: server.metric("fanfold_memory_bytes") >= MIB)
        time.sleep(0.2)
        assert not upload.done() and server.metric("fanfold_memory_bytes") < 3 * MIB
        pool.submit(take_part, late)
        assert all(result == data for result in pool.map(download, [early, late]))


def test_a_worker_that_wants_no_more_of_a_result_holds_up_nobody(server, job_name):
    size, join = 64 * MIB, {"job": job_name, "world_size": 2}
    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        raw_lanes.Worker(server.tcp, rank=0, **join) as deaf,
        raw_rounds.Worker(server.tcp, rank=1, **join) as root,
    ):
        shape = pb.Tensor(dtype="int8", shape=[size])
        deaf.contribute(1, shape, kind=Kind.KIND_BROADCAST, root=1)
        root.contribute(1, chunked([size], "int8"), kind=Kind.KIND_BROADCAST, root=1)
        upload = pool.submit(root.upload, 1, np.tile(DATA, 64).tobytes(), [MIB] * 64)
        lane_tag = deaf.announced(1).lane_tag
        time.sleep(0.3)
        assert not upload.done()
        deaf.lane.send(lane_tag)
        upload.result()
        assert root.result(1).tensors[0].raw == np.tile(DATA, 64).tobytes()


def test_unread_results_on_a_lane_count_as_their_clients(start_server):
    server = start_server("--memory-limit=128MiB")
    one, shape = raw.tensor("x", np.int8([1])), raw.tensor("shape", np.int64([2 * MIB]))
    with raw_lanes.Stream(server.tcp) as stream:
        for tag in range(128):
            stream.call(tag, raw.one_op("broadcast_to", one, shape))
            if (reply := stream.reply()).code:
                break
        assert "three quarters" in reply.message


def test_a_ticket_is_random_and_good_once_for_its_own_stream(start_server):
    server = start_server()
    with raw_lanes.Stream(server.tcp) as first, raw.Stream(server.tcp) as second:
        (ticket,) = raw_lanes.ask_for_lanes(second).tickets
        assert len(ticket) == 16 and ticket != first.ticket
        for bad in (first.ticket, os.urandom(16), bytes(16)):
            with Lane(server.tcp, bad) as lane:
                assert not lane.is_admitted()
        assert server.metric("fanfold_refusals_total", reason="ticket") == 3
        with Lane(server.tcp, ticket) as lane:
            assert lane.is_admitted()
            first.send(lanes=pb.LaneRequest(opened=[ticket]))
            assert ending(first)[0] is Code.INVALID_ARGUMENT


def test_a_ticket_ends_with_its_stream(server):
    with raw.Stream(server.tcp) as stream:
        (ticket,) = raw_lanes.ask_for_lanes(stream).tickets
        stream.send_bytes(b"\xff")
        assert ending(stream)[0] is Code.INVALID_ARGUMENT
    with Lane(server.tcp, ticket) as lane:
        assert not lane.is_admitted()


def test_a_stolen_ticket_gets_no_bytes_and_gives_none(server):
    with raw.Stream(server.tcp) as stream:
        (ticket,) = raw_lanes.ask_for_lanes(stream).tickets
        with Lane(server.tcp, ticket) as thief:
            assert thief.is_admitted()
            thief.send(1, 0, b"junk")
            stream.call(1, raw.one_op("neg", raw.tensor("x", DATA)))
            assert stream.expect(1).lane_tag == 0
            stream.cut()
            assert raw_lanes.read(thief.socket, 1) == b""


def test_silent_connections_and_old_tickets_are_dropped(server):
    with raw.Stream(server.tcp) as stream, contextlib.ExitStack() as stack:
        (ticket,) = raw_lanes.ask_for_lanes(stream).tickets
        expiry = time.monotonic() + 10
        connections = [stack.enter_context(raw_lanes.dial(server.tcp)) for _ in range(3)]
        connections[1].sendall(PREFACE[:3])
        connections[2].sendall(PREFACE + ticket[:8])
        raw.assert_serving(server.tcp)
        assert [raw_lanes.read(connection, 1) for connection in connections] == [b""] * 3
        time.sleep(max(0, expiry - time.monotonic()))
        with Lane(server.tcp, ticket) as lane:
            assert not lane.is_admitted()


def test_with_lanes_off_none_is_offered(start_server, connect, job_name):
    server = start_server("--lanes=off")
    assert "lanes" not in connect(server.tcp).info().features
    with raw_rounds.Worker(server.tcp) as worker:
        join = pb.JoinRequest(job=job_name, world_size=1, rank=0)
        worker.send(join=join, lanes=pb.LaneRequest(wanted=True))
        first = next(worker.messages)
        assert first.HasField("joined") and not first.HasField("lanes")
    assert "is not on or off" in refusal("--lanes=maybe")


def test_a_lane_needs_the_tls_and_the_client_certificate_that_grpc_does(start_server, tmp_path):
    authority, stranger = Authority(tmp_path, "ca"), Authority(tmp_path, "other")
    cert, key = authority.issue("server", "DNS:localhost")
    own, foreign = authority.issue("client", "DNS:a"), stranger.issue("foreign", "DNS:b")
    server = start_server(
        f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-client-ca={authority.cert}"
    )

    def is_admitted(tls):
        try:
            with Lane(server.tcp, ticket, tls) as lane:
                return lane.is_admitted()
        except (ssl.SSLError, ConnectionError):
            return False

    def context(*identity):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(authority.cert)
        if identity:
            tls.load_cert_chain(*identity)
        return tls

    # The Unix socket needs no TLS, and its tickets are as good as any.
    with raw.Stream(server.unix) as stream:
        (ticket,) = raw_lanes.ask_for_lanes(stream).tickets
        assert not any(map(is_admitted, [None, context(), context(*foreign)]))
        assert is_admitted(context(*own))
