"""What a server says about itself, its plans, its checkpoints and its jobs."""

from dataclasses import dataclass, field, fields
from typing import Any

from fanfold._protocol import pb


@dataclass(frozen=True)
class Plan:
    """How the server would run a program. Printing it shows the plan as text."""

    __module__ = "fanfold"

    @dataclass(frozen=True)
    class Kernel:
        __module__ = "fanfold"

        kind: str
        shape: tuple[int, ...]
        nodes: tuple[str, ...]
        summary: str

    kernels: tuple[Kernel, ...]
    folded: tuple[str, ...]
    dead: tuple[str, ...]
    peak_bytes: int
    text: str = field(repr=False)
    dot: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ServerInfo:
    """A server's build, device, ops (by name) and limits.

    `path` is how large tensors travel to it from this client: "shared_memory", "lanes" or "chunks".
    """

    __module__ = "fanfold"

    @dataclass(frozen=True)
    class Op:
        __module__ = "fanfold"

        operands: tuple[str, ...]
        attributes: tuple[str, ...]
        results: int
        kind: str

    @dataclass(frozen=True)
    class Limits:
        __module__ = "fanfold"

        max_message_bytes: int
        memory_limit_bytes: int
        max_rank: int
        max_nodes: int
        max_name_bytes: int
        max_batch_size: int
        max_queue_size: int

    version: str
    device: str
    instruction_set: str
    threads: int
    ops: dict[str, Op] = field(repr=False)
    dtypes: tuple[str, ...]
    features: tuple[str, ...]
    limits: Limits
    path: str = field(default="chunks", compare=False)  # It describes the client too.


@dataclass(frozen=True)
class Checkpoint:
    """What a durable checkpoint holds."""

    __module__ = "fanfold"

    tensors: int
    bytes: int


@dataclass(frozen=True)
class JobInfo:
    """A job as a server sees it. `min_workers` is 0 for a strict one."""

    __module__ = "fanfold"

    @dataclass(frozen=True)
    class Worker:
        __module__ = "fanfold"

        rank: int
        host: str
        pid: int
        connected: bool

        # In an elastic job, totals for the rank.
        counted: int = field(default=0, compare=False)
        missed: int = field(default=0, compare=False)
        refused: int = field(default=0, compare=False)
        clipped: int = field(default=0, compare=False)
        bytes: int = field(default=0, compare=False)
        # As in its last round. `norm_ratio` is the norm over the median of that round's.
        lateness_seconds: float = field(default=0.0, compare=False)
        norm: float | None = field(default=None, compare=False)
        norm_ratio: float | None = field(default=None, compare=False)

    @dataclass(frozen=True)
    class OpenRound:
        __module__ = "fanfold"

        key: int  # In a strict job: a collective's position, from 0, or a send's tag.
        kind: str
        age_seconds: float
        arrived: tuple[int, ...]
        missing: tuple[int, ...]
        fragment: str = ""

    @dataclass(frozen=True)
    class PastRound:
        __module__ = "fanfold"

        @dataclass(frozen=True)
        class Entry:
            __module__ = "fanfold"

            rank: int
            outcome: str  # "counted", "clipped", "refused", "late" or "absent".
            lateness_seconds: float
            norm: float | None

        kind: str
        fragment: str
        key: int
        end_time: float  # As time.time() gives it.
        duration_seconds: float
        entries: tuple[Entry, ...]

    name: str
    epoch: int
    world_size: int
    min_workers: int
    workers: tuple[Worker, ...]
    open_rounds: tuple[OpenRound, ...]
    completed_rounds: int
    idle: bool = False
    durable: bool = False
    # The step of each fragment. Weights that are in no fragment have the name "".
    steps: dict[str, int] = field(default_factory=dict, compare=False)
    history: tuple[PastRound, ...] = field(default=(), repr=False, compare=False)


def _copy(cls: Any, message: Any, **converted: Any) -> Any:
    """Fills a dataclass from the message's fields of the same names."""
    values = {f.name: getattr(message, f.name) for f in fields(cls) if f.name not in converted}
    plain = {k: v if isinstance(v, int | str) else tuple(v) for k, v in values.items()}
    return cls(**plain, **converted)


def to_plan(response: Any) -> Plan:
    kernels = tuple(_copy(Plan.Kernel, kernel) for kernel in response.kernels)
    plan: Plan = _copy(Plan, response, kernels=kernels)
    return plan


def to_server_info(response: Any, path: str) -> ServerInfo:
    ops = {op.name: _copy(ServerInfo.Op, op) for op in response.ops}
    limits = _copy(ServerInfo.Limits, response.limits)
    info: ServerInfo = _copy(ServerInfo, response, ops=ops, limits=limits, path=path)
    return info


def _measures(message: Any, *optional: str) -> dict[str, Any]:
    given = {name: getattr(message, name) if message.HasField(name) else None for name in optional}
    return given | {"lateness_seconds": message.lateness_micros / 1e6}


def _to_past_round(past: Any) -> JobInfo.PastRound:
    entries = tuple(_copy(JobInfo.PastRound.Entry, e, **_measures(e, "norm")) for e in past.entries)
    end_time, seconds = past.end_unix_micros / 1e6, past.duration_micros / 1e6
    return JobInfo.PastRound(past.kind_name, past.fragment, past.key, end_time, seconds, entries)


def to_job_info(job: Any) -> JobInfo:
    workers = tuple(
        _copy(JobInfo.Worker, worker, **_measures(worker, "norm", "norm_ratio"))
        for worker in job.workers
    )
    steps = {fragment.name: fragment.step for fragment in job.fragments}
    history = tuple(map(_to_past_round, job.history))
    rounds = tuple(
        _copy(
            JobInfo.OpenRound,
            entry,
            kind=entry.kind_name
            or pb.Contribution.Kind.Name(entry.kind).removeprefix("KIND_").lower(),
            age_seconds=entry.age_micros / 1e6,
        )
        for entry in job.open_rounds
    )
    info: JobInfo = _copy(
        JobInfo, job, workers=workers, open_rounds=rounds, steps=steps, history=history
    )
    return info
