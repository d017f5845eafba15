"""What a job's stream sends next, by the server's policy, credit and acceptances."""

import collections

import numpy as np

from fanfold._protocol import pb
from fanfold._rounds.server_shard import ServerShard
from fanfold._rounds.shard_queue import ShardQueue


def new_queue(elastic=False, **policy):
    queue = ShardQueue(elastic)
    queue.set_policy(pb.SendPolicy(**policy))
    return queue


def add(queue, tag, *tensors, **options):
    upload = collections.deque(np.frombuffer(tensor, np.uint8) for tensor in tensors)
    shard = ServerShard(b"", upload, collections.deque(), tag=tag, **options)
    queue.add(shard)
    return shard


def drain(queue):
    """Each message that is ready, as its contributions' tags, its chunk's tag and its chunk."""
    messages = []
    while queue.has_message():
        message = pb.WorkerMessage.FromString(queue.next_message())
        messages.append(([c.tag for c in message.contributions], message.chunk_tag, message.chunk))
    return messages


def test_a_strict_upload_needs_credit_spans_tensors_and_holds_back_later_rounds():
    queue = new_queue(chunk_bytes=4)
    add(queue, 1)
    large = add(queue, 2, b"abc", b"defgh")
    add(queue, 3)
    assert drain(queue) == [([1, 2], 0, b"")]
    queue.on_credit(6)
    assert drain(queue) == [([], 2, b"abcd"), ([], 2, b"ef")] and not large.sent
    queue.on_credit(100)
    assert drain(queue) == [([], 2, b"gh"), ([3], 0, b"")] and large.sent


def test_an_upload_stays_within_its_lead():
    queue = new_queue(chunk_bytes=2)
    queue.on_credit(100)
    shard = add(queue, 1, b"abcdefgh", max_lead_bytes=3)
    assert drain(queue) == [([1], 1, b"ab"), ([], 1, b"c")]
    shard.downloaded_bytes += 2
    assert drain(queue) == [([], 1, b"de")]


def test_only_so_many_contributions_are_open():
    queue = new_queue(max_open_contributions=2)
    first, *_ = [add(queue, tag) for tag in (1, 2, 3, 4)]
    assert drain(queue) == [([1, 2], 0, b"")]
    queue.on_shard_done(first)
    assert drain(queue) == [([3], 0, b"")]


def test_sends_and_receives_pass_a_collective_that_has_no_credit_and_no_room():
    queue = new_queue(chunk_bytes=4, max_open_contributions=1)
    add(queue, 1, b"abcd")
    add(queue, 2)
    assert drain(queue) == [([1], 0, b"")]
    queue.on_credit(0, 6)
    add(queue, 3, b"efgh", point_to_point=True)
    add(queue, 4, b"ijkl", point_to_point=True)
    add(queue, 5, point_to_point=True)
    assert drain(queue) == [([5, 3], 3, b"efgh"), ([4], 4, b"ij")]


def test_with_no_policy_the_protocols_limits_apply():
    queue = new_queue()
    queue.on_credit(1 << 30)
    add(queue, 1, bytes((1 << 20) + 1))
    for tag in range(2, 2000):
        add(queue, tag)
    messages = drain(queue)
    assert [len(chunk) for _, _, chunk in messages] == [1 << 20, 1, 0]
    assert messages[-1][0] == list(range(2, 1025))


def test_an_elastic_upload_runs_from_its_acceptance_to_its_result():
    queue = new_queue(elastic=True, chunk_bytes=2)
    first, second = add(queue, 1, b"abcd"), add(queue, 2, b"efgh")
    assert drain(queue) == [([1, 2], 0, b"")]
    queue.on_accepted(second)
    queue.on_accepted(first)
    assert pb.WorkerMessage.FromString(queue.next_message()).chunk == b"ef"
    second.on_result(pb.RoundResult(tag=2))
    queue.on_result(second)
    assert drain(queue) == [([], 1, b"ab"), ([], 1, b"cd")]


def test_a_contribution_larger_than_a_chunk_travels_alone():
    queue = new_queue()
    queue.on_credit(100)
    add(queue, 1)
    add(queue, 2, b"abc").fields = pb.Contribution(op="x" * (2 << 20)).SerializeToString()
    assert drain(queue) == [([1], 0, b""), ([2], 0, b""), ([], 2, b"abc")]
