"""Which parts of a round a rank gives and receives. Contribution in rounds.proto has the table."""

from dataclasses import dataclass

from fanfold._memory.arrays import Array

Part = dict[str, Array]  # Sorted by name.


@dataclass(slots=True)
class Parts:
    """One rank's parts by number, in ascending order. Those that it receives are dense."""

    given: dict[int, Part]
    received: dict[int, Part]


def part_numbers(verb: str, rank: int, world_size: int, root: int) -> tuple[list[int], list[int]]:
    """The numbers of the parts that a rank gives, and of those that it receives.

    Where there is one for each rank, they are in the order of those ranks.
    """
    everyone = list(range(world_size))
    if verb == "all_to_all":
        return (
            [(other - rank) % world_size * world_size + rank for other in everyone],
            [(rank - other) % world_size * world_size + other for other in everyone],
        )
    at_root = everyone if rank == root else []
    return {
        "reduce": ([0], at_root[:1]),
        "gather": ([rank], at_root),
        "scatter": (at_root, [rank]),
        "reduce_scatter": (everyone, [rank]),
        "uneven_all_gather": ([rank], everyone),
        "send": ([0], []),
        "recv": ([], [0]),
    }[verb]


def by_number(numbers: list[int], parts: list[Part]) -> dict[int, Part]:
    return dict(sorted(zip(numbers, parts, strict=True), key=lambda entry: entry[0]))
