"""The C++ and Python clients have the same parts, under the same names."""

import ast
import re

import pytest

from harness.server import ROOT

CPP = ROOT / "client/cpp"
PYTHON = ROOT / "client/python/src/fanfold"

# The classes that both clients have, by unit.
PARTS = {
    "rounds/job_member": ["JobMember", "JobNews"],
    "rounds/fragment_members": ["FragmentMembers"],
    "rounds/stream_pipes": ["StreamPipes"],
    "rounds/member_state": ["MemberState", "MemberConfig", "RoundInfo", "Driver"],
    "rounds/strict_state": ["StrictState"],
    "rounds/elastic_state": ["ElasticState"],
    "rounds/round": ["Round", "RoundRequest"],
    "rounds/server_shard": ["ServerShard", "ShardTarget"],
    "rounds/shard_queue": ["ShardQueue"],
    "rounds/job_stream": ["JobStream"],
    "rounds/pipe_copier": ["PipeCopier"],
    "calls/call": ["Call", "Request"],
    "calls/call_attempt": ["CallAttempt"],
    "calls/call_queue": ["CallQueue"],
    "calls/call_stream": ["CallStream"],
    "calls/endpoint": ["Endpoint"],
    "calls/dispatcher": ["Dispatcher"],
    "calls/graph": ["Graph"],
    "calls/kept_programs": ["KeptPrograms"],
    "transport/call_socket": ["CallSocket"],
    "memory/region": ["Region"],
    "memory/pool": ["Pool"],
    "transport/address": ["Address"],
    "transport/proxy": ["Proxy"],
    "transport/channel_factory": ["ChannelFactory"],
    "transport/backoff": ["Backoff"],
    "transport/region_socket": ["RegionSocket"],
    "transport/shm_pipe": ["ShmPipe"],
    "transport/stream_lanes": ["StreamLanes"],
}

# The classes that do no I/O have the same public methods too, apart from these that only C++ needs.
ONLY_IN_CPP = {
    ("rounds/member_state", "MemberState"): set(),
    ("rounds/member_state", "Driver"): set(),
    ("rounds/shard_queue", "ShardQueue"): set(),
    ("calls/call_queue", "CallQueue"): {"full"},
    ("transport/backoff", "Backoff"): set(),
}


def cpp_body(unit, name):
    """The text of a class, without comments or indentation of its own, or None."""
    text = re.sub(r"//.*", "", (CPP / f"{unit}.h").read_text())
    found = re.search(rf"^( *)(?:class|struct) {name}\b[^;]*?{{\n(.*?)^\1}};", text, re.M | re.S)
    return found and re.sub(f"(?m)^{found[1]}", "", found[2])


def cpp_methods(unit, name):
    """The public methods, in snake case. clang-format indents a class's own members by 2."""
    public = re.split(r"^ (?:protected|private):", cpp_body(unit, name), flags=re.M)[0]
    methods = set(re.findall(r"^  \w[^(=\n]* (\w+)\(", public, re.M)) - {name}
    return {re.sub(r"(?<=.)(?=[A-Z])", "_", method).lower() for method in methods}


def python_class(unit, name):
    module = ast.parse((PYTHON / f"_{unit}.py").read_text())
    return next((n for n in module.body if isinstance(n, ast.ClassDef) and n.name == name), None)


def python_methods(unit, name):
    methods = [n.name for n in python_class(unit, name).body if isinstance(n, ast.FunctionDef)]
    return {method for method in methods if not method.startswith("_")}


def test_the_folders_are_the_same():
    cpp = {path.parent.name for path in CPP.glob("*/*.cc")}
    python = {path.parent.name.removeprefix("_") for path in PYTHON.glob("*/__init__.py")}
    assert cpp == python - {"torch", "jax"}


@pytest.mark.parametrize("unit", PARTS)
def test_both_clients_have_the_unit_and_its_classes(unit):
    for name in PARTS[unit]:
        assert cpp_body(unit, name), f"C++ lacks {name}"
        assert python_class(unit, name), f"Python lacks {name}"


@pytest.mark.parametrize(("unit", "name"), ONLY_IN_CPP)
def test_the_classes_with_no_io_have_the_same_methods(unit, name):
    # C++ has no finalizers, so it gives up a program in the message of a later call.
    in_python = python_methods(unit, name) - {"add_forget"}
    assert cpp_methods(unit, name) == in_python | ONLY_IN_CPP[unit, name]
