"""Strict and elastic membership as state machines: no server, no thread and no clock."""

import math

import pytest

from fanfold import Error
from fanfold._protocol import pb
from fanfold._rounds.elastic_state import ElasticState
from fanfold._rounds.member_state import MemberConfig, RoundInfo
from fanfold._rounds.strict_state import StrictState
from fanfold._transport.backoff import Backoff
from harness.checks import Code

Kind = pb.Contribution

TIMEOUT = 10.0
GRACE = 2.0
FEATURES = [
    "exactly_once",
    "finite_steps",
    "average",
    "master_weights",
    "narrow_deltas",
    "job_warnings",
    "any_rank",
    "weights_epoch",
    "compression",
]
LOST = Error(Code.UNAVAILABLE, "reset")
REFUSED = Error(Code.UNAVAILABLE, "refused")
ABORTED = Error(Code.ABORTED, "rank 0 left")
INTERRUPTED = Error(Code.CANCELLED, "KeyboardInterrupt")


class Recorder:
    """A driver that lists the actions asked of it, with each error as its text."""

    def __init__(self):
        self.actions = []

    def __getattr__(self, action):
        return lambda *arguments: self.actions.append(
            (action, *(str(a) if isinstance(a, Error) else a for a in arguments))
        )

    def take(self):
        actions, self.actions = self.actions, []
        return actions


@pytest.fixture
def driver():
    return Recorder()


def joined(rank=1, epoch=7, without=()):
    return pb.JoinResponse(rank=rank, epoch=epoch, features=set(FEATURES) - set(without))


def start_round(state, round_id, now=0.0, kind=Kind.KIND_ALL_REDUCE, has_average=False):
    state.on_round_started(round_id, RoundInfo(kind, now + TIMEOUT, ["average"] * has_average), now)


def new_strict(driver):
    state = StrictState(MemberConfig(pb.JoinRequest(rank=1), TIMEOUT, ["a", "b"]), driver)
    state.start()
    return state


def new_elastic(driver, **join):
    state = ElasticState(
        MemberConfig(pb.JoinRequest(min_workers=1, **join), TIMEOUT, ["a"]), driver
    )
    state.start()
    return state


@pytest.fixture
def strict(driver):
    """Admitted by the servers "a" and "b", with rounds 1 and 2 open since time 0."""
    state = new_strict(driver)
    for server in (0, 1):
        state.on_joined(server, joined())
    for round_id in (1, 2):
        start_round(state, round_id)
    driver.take()
    return state


@pytest.fixture
def elastic(driver):
    """Admitted as rank 1 in epoch 7, with no round open."""
    state = new_elastic(driver)
    state.on_joined(0, joined())
    driver.take()
    return state


def answer(state, round_id, now=0.0):
    for server in (0, 1):
        state.on_shard_done(server, round_id, None, now)


def test_a_strict_worker_joins_its_servers_in_order(driver):
    state = new_strict(driver)
    assert driver.take() == [("connect", 0)]
    state.on_joined(0, joined(epoch=7))
    assert driver.take() == [("connect", 1)]
    state.on_joined(1, joined(epoch=8))
    assert driver.take() == [("admit",)]
    assert (state.rank, state.epoch) == (1, 7)


def test_a_refusal_by_a_later_server_is_told_to_the_first(driver):
    state = new_strict(driver)
    state.on_joined(0, joined())
    state.on_stream_lost(1, REFUSED, [], 0)
    state.on_streams_closed()
    assert driver.take()[2:] == [("close_streams", "refused"), ("report_ended", str(REFUSED))]


def test_a_strict_round_needs_every_server(strict, driver):
    strict.on_shard_done(1, 1, None, 0)
    assert driver.take() == []
    strict.on_shard_done(0, 1, None, 0)
    assert driver.take() == [("finish", 1, None)]


def test_a_lost_stream_spares_the_rounds_that_it_had_answered(strict, driver):
    strict.on_shard_done(0, 1, None, 0)
    strict.on_stream_lost(0, ABORTED, [2], 0)
    start_round(strict, 3)
    assert driver.take() == [("finish", 3, str(ABORTED))]
    strict.on_shard_done(1, 1, None, 0)
    assert driver.take() == [("finish", 1, None), ("close_streams", "rank 0 left")]
    strict.on_streams_closed()
    assert driver.take() == [("finish", 2, str(ABORTED)), ("report_ended", str(ABORTED))]


def test_a_doomed_round_keeps_the_first_failure_even_if_it_is_answered(strict, driver):
    strict.on_abort(ABORTED)
    answer(strict, 1)
    strict.on_stream_lost(1, LOST, [2], 0)
    assert driver.take() == [("close_streams", "rank 0 left")]
    strict.on_streams_closed()
    assert driver.take()[:2] == [("finish", 1, str(ABORTED)), ("finish", 2, str(ABORTED))]


def test_a_strict_timeout_runs_from_the_last_progress_and_names_the_silent(strict, driver):
    assert strict.next_deadline() == TIMEOUT + GRACE
    answer(strict, 1, now=5)
    strict.on_shard_done(0, 2, None, 6)
    driver.take()
    strict.on_timer(5 + TIMEOUT + GRACE - 0.1)
    assert driver.take() == []
    strict.on_timer(5 + TIMEOUT + GRACE)
    assert driver.take() == [("close_streams", "b did not end the round within timeout=10.0 s")]
    assert strict.next_deadline() == math.inf


def test_a_later_round_that_ends_does_not_restart_the_oldests_timeout(strict):
    answer(strict, 2, now=5)
    assert strict.next_deadline() == TIMEOUT + GRACE


@pytest.mark.parametrize("event", [("on_cancel", 2), ("on_bad_call",)])
def test_a_callers_failure_ends_a_strict_job(strict, driver, event):
    getattr(strict, event[0])(*event[1:], INTERRUPTED)
    strict.on_streams_closed()
    error = "ABORTED: rank 1 failed: KeyboardInterrupt"
    assert driver.take() == [
        ("close_streams", "KeyboardInterrupt"),
        ("finish", 1, error),
        ("finish", 2, error),
        ("report_ended", error),
    ]


def test_leaving_refuses_new_rounds_and_waits_for_the_open_ones(strict, driver):
    strict.on_leave()
    start_round(strict, 3)
    strict.on_cancel(3, INTERRUPTED)
    assert driver.take() == [("finish", 3, "FAILED_PRECONDITION: this worker has left the job")]
    answer(strict, 1)
    answer(strict, 2)
    strict.on_streams_closed()
    assert driver.take() == [
        ("finish", 1, None),
        ("finish", 2, None),
        ("close_streams", ""),
        ("report_ended", None),
    ]


@pytest.mark.parametrize(("join", "any_rank"), [({}, True), ({"rank": 1}, False)])
def test_a_rejoin_asks_for_its_rank_and_takes_any_unless_one_was_named(driver, join, any_rank):
    state = new_elastic(driver, **join)
    assert not state.join_request().rejoin
    state.on_joined(0, joined(rank=1))
    request = state.join_request()
    assert (request.rank, request.rejoin, request.any_rank) == (1, True, any_rank)


def test_a_first_join_that_fails_is_not_repeated(driver):
    new_elastic(driver).on_stream_lost(0, REFUSED, [], 0)
    assert driver.take() == [("connect", 0), ("close_streams", "")]


def test_open_rounds_are_sent_again_after_a_drain(elastic, driver):
    start_round(elastic, 1)
    elastic.on_shard_done(0, 1, Error(Code.UNAVAILABLE, "draining"), 0)
    elastic.on_stream_lost(0, LOST, [], 1)
    start_round(elastic, 2, now=1)
    assert driver.take() == [("send", 1, 0), ("connect", 0)]
    elastic.on_joined(0, joined(rank=2))
    assert driver.take() == [("send", 1, 0), ("send", 2, 0)]
    assert elastic.rank == 2


def test_a_step_names_the_epoch_of_the_last_weights(elastic, driver):
    elastic.on_stream_lost(0, LOST, [], 0)
    elastic.on_joined(0, joined(epoch=8))
    for round_id, error in [(1, ABORTED), (2, None), (3, None)]:
        start_round(elastic, round_id, kind=Kind.KIND_STEP)
        elastic.on_shard_done(0, round_id, error, 0)
    assert [action[2] for action in driver.take() if action[0] == "send"] == [7, 7, 8]


def test_an_elastic_call_fails_alone(elastic, driver):
    for round_id in (1, 2, 3):
        start_round(elastic, round_id, now=round_id)
    driver.take()
    elastic.on_bad_call(INTERRUPTED)
    elastic.on_cancel(3, INTERRUPTED)
    assert elastic.next_deadline() == 1 + TIMEOUT + GRACE
    elastic.on_timer(elastic.next_deadline())
    elastic.on_shard_done(0, 1, None, 13)
    elastic.on_shard_done(0, 2, None, 13)
    assert driver.take() == [
        ("withdraw", 3),
        ("finish", 3, str(INTERRUPTED)),
        ("withdraw", 1),
        ("finish", 1, "DEADLINE_EXCEEDED: a gave no result in timeout=10.0 s"),
        ("finish", 2, None),
    ]


def refuse_every_dial(state, driver, now):
    """Runs the timer until nothing is due. Returns the times of the dials, and other actions."""
    dials, others = [], []
    while True:
        for action in driver.take():
            if action == ("connect", 0):
                dials.append(now)
                state.on_stream_lost(0, REFUSED, [], now)
            else:
                others.append((now, *action))
        if (now := state.next_deadline()) == math.inf:
            return dials, others
        state.on_timer(now)


def test_dialling_backs_off_until_the_timeout_and_resumes_with_the_next_call(elastic, driver):
    start_round(elastic, 1)
    driver.take()
    elastic.on_stream_lost(0, LOST, [1], 1)
    dials, others = refuse_every_dial(elastic, driver, 1)
    assert dials[0] == 1 and dials[1] <= 1.02 and 0.5 <= dials[-1] - dials[-2] <= 1
    assert TIMEOUT <= dials[-1] <= 1 + TIMEOUT
    error = "could not join again within timeout=10.0 s: refused; the call had been cut off: reset"
    assert others == [(TIMEOUT, "withdraw", 1), (TIMEOUT, "finish", 1, f"UNAVAILABLE: {error}")]

    start_round(elastic, 2, now=100)
    dials, _ = refuse_every_dial(elastic, driver, 100)
    assert dials[0] == 100 and dials[1] <= 100.02


def test_a_round_loses_its_grace_only_while_the_last_dial_has_failed(elastic):
    start_round(elastic, 1)
    elastic.on_stream_lost(0, LOST, [1], TIMEOUT - 1)
    assert elastic.next_deadline() == TIMEOUT + GRACE
    elastic.on_stream_lost(0, REFUSED, [], TIMEOUT - 1)
    elastic.on_timer(elastic.next_deadline())
    assert elastic.next_deadline() == TIMEOUT
    elastic.on_joined(0, joined())
    assert elastic.next_deadline() == TIMEOUT + GRACE


def test_a_fenced_worker_fails_for_good(elastic, driver):
    fenced = Error(Code.FAILED_PRECONDITION, "another worker has taken rank 1")
    start_round(elastic, 1)
    elastic.on_stream_lost(0, fenced, [1], 0)
    start_round(elastic, 2)
    assert driver.take()[1:] == [
        ("withdraw", 1),
        ("finish", 1, str(fenced)),
        ("close_streams", ""),
        ("finish", 2, str(fenced)),
    ]


def test_an_older_server_is_named_once_and_gets_nothing_that_it_would_get_wrong(driver):
    older = ["average", "exactly_once", "weights_epoch"]
    lacks = "the server at a is older than this client, and lacks the feature"
    state = new_elastic(driver)
    state.on_joined(0, joined(without=older))
    start_round(state, 1, kind=Kind.KIND_STEP, has_average=True)
    assert driver.take()[1:] == [
        ("warn", f"{lacks}s average, exactly_once, weights_epoch"),
        ("admit",),
        ("finish", 1, f"UNIMPLEMENTED: {lacks} average"),
    ]
    start_round(state, 2)
    start_round(state, 3, kind=Kind.KIND_LATEST)
    state.on_stream_lost(0, LOST, [2, 3], 0)
    driver.take()
    state.on_joined(0, joined(rank=2, without=older))
    (_, failed, error), resent = driver.take()
    assert failed == 2 and error.startswith("ABORTED") and "exactly_once" in error
    assert resent == ("send", 3, 0)


def start_compressed(state, round_id, remainder, now=0.0):
    info = RoundInfo(Kind.KIND_ALL_REDUCE, now + TIMEOUT, ["compression"], remainder)
    state.on_round_started(round_id, info, now)


def sent(driver):
    return [action[1] for action in driver.take() if action[0] == "send"]


def test_rounds_that_share_a_remainder_go_one_by_one_however_each_ends(elastic, driver):
    for round_id, remainder in enumerate(["a", "b", None, None, "a", "a", "a", "a", "a"], 1):
        start_compressed(elastic, round_id, remainder, now=round_id)
    assert sent(driver) == [1, 2, 3, 4]
    elastic.on_shard_done(0, 2, None, 9)
    elastic.on_cancel(5, INTERRUPTED)
    assert sent(driver) == []
    elastic.on_timer(1 + TIMEOUT + GRACE)
    assert sent(driver) == [6]
    elastic.on_shard_done(0, 6, ABORTED, 14)
    assert sent(driver) == [7]
    elastic.on_cancel(7, INTERRUPTED)
    assert sent(driver) == [8]
    elastic.on_shard_done(0, 8, None, 14)
    assert sent(driver) == [9]


def test_a_round_that_is_held_back_is_sent_once_on_the_next_stream(elastic, driver):
    for round_id in (1, 2, 3):
        start_compressed(elastic, round_id, "a")
    elastic.on_stream_lost(0, LOST, [1], 0)
    elastic.on_cancel(1, INTERRUPTED)
    assert sent(driver) == [1]
    elastic.on_joined(0, joined())
    elastic.on_timer(1)
    assert sent(driver) == [2]
    elastic.on_shard_done(0, 2, None, 1)
    assert sent(driver) == [3]


def test_a_strict_round_is_not_compressed_unless_every_server_can(driver):
    state = new_strict(driver)
    state.on_joined(0, joined())
    state.on_joined(1, joined(without=["compression"]))
    driver.take()
    start_compressed(state, 1, None)
    lacks = "the server at b is older than this client, and lacks the feature compression"
    assert driver.take() == [("close_streams", lacks)]


def test_pauses_double_up_to_a_second_and_differ_among_workers():
    backoff = Backoff(seed=1)
    for _ in range(2):
        for longest in [0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1, 1]:
            assert longest / 2 <= backoff.next() <= longest
        backoff.reset()
    assert Backoff(seed=1).next() != Backoff(seed=2).next()
