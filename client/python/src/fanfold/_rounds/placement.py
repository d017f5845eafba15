"""The memory that a strict round is read from and written to."""

import math
from dataclasses import dataclass

import numpy as np

from fanfold._memory.arrays import Array, wire_dtype
from fanfold._memory.pool import Pool, allocate, is_worth_lending
from fanfold._memory.shared_memory import SMALLEST_STAGED, SharedMemory, align
from fanfold._rounds.tensors import Tensors, to_dense


@dataclass(slots=True)
class Placement:
    """Dense arrays by name. A source may be its own result."""

    sources: dict[str, Array]  # Empty if this rank sends only shapes.
    results: dict[str, Array]
    is_shared: bool = False
    staging: Array | None = None  # On loan from `pool`.
    pool: Pool | None = None

    def take_results(self, tensors: Tensors, buffers: Pool) -> dict[str, Array]:
        """The results. They are copied out of the staging if they would tie up too much of it."""
        if self.staging is None or self.pool is None:
            return self.results
        kept = [name for name in self.results if name not in tensors.destinations]
        size = sum(self.results[name].nbytes for name in kept)
        if not is_worth_lending(size, self.staging, self.pool):
            for name in kept:
                staged = self.results[name]
                self.results[name] = allocate(staged.shape, staged.dtype, buffers)
                np.copyto(self.results[name], staged)
        return self.results

    def abandon(self) -> None:
        """A server may still be writing to the staging memory, so it must not be lent again."""
        if self.staging is not None and self.pool is not None:
            self.pool.disown(self.staging)


def place(
    tensors: Tensors,
    sources: dict[str, Array],
    leading: tuple[int, ...],
    shared: SharedMemory | None,
    buffers: Pool,
) -> Placement:
    """Finds memory for the results, each of its tensor's shape behind the `leading` axes.

    `sources` are the tensors whose elements are sent, from `safe_from_results`. Results of
    SMALLEST_STAGED bytes or more in all go to `shared` memory, if there is room.
    """
    if shared:
        size = math.prod(leading) * sum(array.nbytes for array in tensors.arrays.values())
        if size >= SMALLEST_STAGED and (staged := _stage(tensors, sources, leading, shared)):
            return staged
    results = {
        name: tensors.destinations[name]
        if name in tensors.destinations
        else allocate(leading + array.shape, wire_dtype(array), buffers)
        for name, array in tensors.arrays.items()
    }
    return Placement({name: to_dense(array) for name, array in sources.items()}, results)


def _stage(
    tensors: Tensors, sources: dict[str, Array], leading: tuple[int, ...], shared: SharedMemory
) -> Placement | None:
    """Puts sources and results in shared memory, or returns None if there is no room.

    A source is copied to its result's place, unless `leading` axes make the result larger.
    """
    results = {n: a for n, a in tensors.destinations.items() if shared.locate(a) is not None}
    unshared = [name for name, array in sources.items() if shared.locate(array) is None]
    unplaced = [name for name in tensors.arrays if name not in results]
    wanted = [(tensors.arrays[name], leading) for name in unplaced]
    wanted += [(sources[name], ()) for name in unshared if leading]
    sizes = [align(math.prod(axes) * array.nbytes) for array, axes in wanted]

    staging = None
    if any(sizes):
        if (space := shared.borrow(sum(sizes))) is None:
            return None
        staging = space.memory
    slots, offset = [], 0
    for (array, axes), size in zip(wanted, sizes, strict=True):
        slots.append(np.ndarray(axes + array.shape, wire_dtype(array), staging, offset))
        offset += size

    results.update(zip(unplaced, slots, strict=False))
    copies = slots[len(unplaced) :] if leading else [results[name] for name in unshared]
    sources = dict(sources)
    for name, copy in zip(unshared, copies, strict=True):
        np.copyto(copy, sources[name])
        sources[name] = copy
    in_order = {name: results[name] for name in tensors.arrays}
    return Placement(sources, in_order, True, staging, shared.pool)
