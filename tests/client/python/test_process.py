"""Ctrl-C, forks and exits, each in an interpreter of its own."""

import signal

import numpy as np
import pytest

from harness.checks import Code, refused
from harness.commands import output_of, python
from harness.raw_rounds import wait_for_arrivals
from harness.server import PATIENCE, wait_until


@pytest.mark.parametrize("target", ["tcp", "unix"])
def test_ctrl_c_cancels_the_call_and_leaves_the_client_usable(start_server, target):
    server = start_server("--max-batch-delay=1h")
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = fanfold.connect(sys.argv[1])
        try:
            client.run("neg", np.float32(1))
        except KeyboardInterrupt:
            sys.stdin.read()
            print(len(client.explain("neg", np.float32([1, 2])).kernels))
    """
    process = python(script, getattr(server, target))
    wait_until(lambda: server.metric("fanfold_queue_depth") == 1)
    process.send_signal(signal.SIGINT)
    wait_until(lambda: server.metric("fanfold_queue_depth") == 0)
    assert output_of(process) == "1"


def test_interrupts_at_random_moments_never_corrupt_a_later_call(server):
    script = """
        import random, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        moments = random.Random(0)
        client = fanfold.connect(sys.argv[1])
        interrupts = 0
        for i in range(400):
            x = np.full(moments.randrange(1, 200_000), i)
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, 5e-4))
                client.run("neg", client.shared_empty(1) if i % 2 else x)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            assert (client.run("neg", x) == -i).all()
        print(interrupts > 0)
    """
    assert output_of(python(script, server.unix)) == "True"


def test_exits_in_silence_with_calls_open(server):
    script = """
        clients = [fanfold.connect(target) for target in sys.argv[1:]]
        x = np.ones(1 << 20, "f4")
        kept = [client.run("neg", x) for client in clients], clients[1].shared_empty(4)
        futures = [client.submit("neg", x) for client in clients for _ in range(20)]
    """
    process = python(script, server.tcp, server.unix)
    assert process.communicate(timeout=PATIENCE) == ("", "")
    assert process.returncode == 0


def test_a_forked_child_is_told_and_keeps_its_arrays(server):
    script = """
        client = fanfold.connect(sys.argv[1])
        x = np.ones(1 << 20, "f4")
        y, buffer = client.run("add", x, 1), client.shared_empty(1)
        read_end, write_end = os.pipe()
        if os.fork() == 0:
            for attempt in (lambda: client.run("neg", 1), lambda: fanfold.connect(sys.argv[1])):
                try:
                    attempt()
                except fanfold.Error as error:
                    print(error.code.name, "spawn" in error.message)
            del buffer
            os.read(read_end, 1)
            print(y.min(), y.max(), flush=True)
            os._exit(0)
        del y
        later = [client.run("add", x, 5) for _ in range(4)]
        os.write(write_end, b".")
        assert os.wait()[1] == 0
        buffer[0] = 3
        print(client.run("neg", buffer))
    """
    told = ["FAILED_PRECONDITION True"] * 2
    assert output_of(python(script, server.unix)).splitlines() == [*told, "2.0 2.0", "[-3.]"]


def test_children_forked_before_connecting_work_and_no_framework_is_imported(server):
    script = """
        import multiprocessing

        def work(i):
            return int(fanfold.connect(sys.argv[1]).run("neg", i))

        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(work, range(3)), work(7), {"torch", "jax"} & set(sys.modules))
    """
    assert output_of(python(script, server.tcp)) == "[0, -1, -2] -7 set()"


@pytest.mark.parametrize(("transport", "size"), [("tcp", 1), ("unix", 1 << 21)])
def test_ctrl_c_in_a_strict_round_tells_the_other_ranks(server, connect, job_name, transport, size):
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        job = fanfold.connect(sys.argv[1]).join(sys.argv[2], rank=1, world_size=3)
        x = np.ones(int(sys.argv[3]))
        try:
            job.all_reduce(x, out=x)
        except KeyboardInterrupt:
            sys.stdin.read()
            print(job.barrier(wait=False).exception().code.name)
    """
    job = connect(server.tcp).join(job_name, rank=0, world_size=3)
    future = job.all_reduce(np.ones(size), wait=False)
    process = python(script, getattr(server, transport), job_name, str(size))
    wait_for_arrivals(server.tcp, job_name, [0, 1])
    process.send_signal(signal.SIGINT)
    with refused(Code.ABORTED, "rank 1", "KeyboardInterrupt"):
        future.result(PATIENCE)
    assert output_of(process) == "ABORTED"


def test_interrupts_at_random_moments_never_corrupt_an_elastic_round(server, job_name):
    script = """
        import random, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        moments = random.Random(0)
        job = fanfold.connect(sys.argv[1]).join(sys.argv[2], world_size=1, min_workers=1)
        interrupts = 0
        for key in range(1, 40):
            x = np.full(moments.choice([1, 500_000]), key)
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, 2e-3))
                job.all_reduce(x, key=key)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            x[:] = -key
            assert set(np.unique(job.all_reduce(x, key=key))) in ({key}, {-key})
        print(interrupts > 0)
    """
    assert output_of(python(script, server.tcp, job_name)) == "True"


def test_exits_in_silence_with_rounds_open(server, job_name):
    script = """
        x = np.ones(1 << 22, "f4")
        for target in sys.argv[2:]:
            client = fanfold.connect(target, namespace=sys.argv[1] + target)
            strict = client.join("strict", rank=0, world_size=2)
            elastic = client.join("elastic", world_size=2, min_workers=2)
            strict.all_reduce(x, wait=False), elastic.all_reduce(x, key=0, wait=False)
    """
    process = python(script, job_name, server.tcp, server.unix)
    assert process.communicate(timeout=PATIENCE) == ("", "")
    assert process.returncode == 0


def test_forks_during_rounds_disturb_nothing_and_each_child_is_told(server, job_name):
    script = """
        jobs = [
            fanfold.connect(target).join(sys.argv[1], rank=rank, world_size=2, timeout=30)
            for rank, target in enumerate(sys.argv[2:])
        ]
        x = np.ones(1 << 19, "f4")
        for i in range(8):
            futures = [job.all_reduce(x, weight=i, wait=False) for _ in range(4) for job in jobs]
            if os.fork() == 0:
                assert len(os.listdir("/proc/self/task")) == 1, "gRPC has started threads"
                try:
                    jobs[0].barrier()
                except fanfold.Error as error:
                    jobs[0].leave()
                    os._exit("spawn" not in error.message)
                os._exit(2)
            assert all((future.result() == 2 * i).all() for future in futures)
            assert os.wait()[1] == 0
        print("done")
    """
    assert output_of(python(script, job_name, server.tcp, server.unix)) == "done"
