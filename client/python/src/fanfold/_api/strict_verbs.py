"""The calls that only a strict job has."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from fanfold._api.round_arguments import to_integer, to_sizes
from fanfold._api.round_requests import (
    Caller,
    PartedCall,
    between_buffers,
    layout_of,
    split_rows,
    unstack,
    with_ties_once,
)
from fanfold._errors import check_text, invalid
from fanfold._memory.arrays import Array
from fanfold._memory.cuda import Staging
from fanfold._rounds.round import RoundRequest
from fanfold._rounds.tensors import Layout, Tensors, to_tensors, to_tensors_with_out


class StrictVerbs(abc.ABC):
    """A part of `Job`, whose description gives the arguments that all calls share."""

    _caller: Caller

    def broadcast(
        self,
        tensors: Any,
        root: int = 0,
        *,
        out: Any = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """The root's tensors. Those of other ranks give only names, dtypes and shapes."""

        def prepare(staging: Staging) -> RoundRequest:
            fields = self._fields("broadcast", root=to_integer(root, "root"))
            return with_ties_once(self._caller, fields, to_tensors_with_out(tensors, out, staging))

        return self._run(prepare, timeout, wait)

    def all_gather(
        self,
        tensors: Any,
        *,
        stack: bool = True,
        out: Any = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """Every rank's tensors, stacked along a new first axis in the order of the ranks.

        With `stack=False` the result is a list by rank, and the ranks' shapes may differ.
        """

        def prepare(staging: Staging) -> RoundRequest:
            if not stack:
                verb = "uneven_all_gather"
                call = PartedCall(self._caller, verb, self._fields(verb), "list")
                return call.request(to_tensors(tensors, staging), out, staging)
            fields, rows = self._fields("all_gather"), (self._caller.world_size,)
            return with_ties_once(
                self._caller, fields, to_tensors_with_out(tensors, out, staging, rows)
            )

        return self._run(prepare, timeout, wait)

    def barrier(self, *, timeout: float | None = None, wait: bool = True) -> Any:
        """Ends once every rank has called it."""

        def prepare(staging: Staging) -> RoundRequest:
            return RoundRequest(self._fields("barrier"), Tensors(), lambda arrays, step: None)

        return self._run(prepare, timeout, wait)

    def reduce(
        self,
        tensors: Any,
        root: int = 0,
        op: str = "sum",
        *,
        weight: float | None = None,
        out: Any = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """As `all_reduce` at the root. The other ranks get None, and their `out` is not used."""

        def prepare(staging: Staging) -> RoundRequest:
            fields = self._fields(
                "reduce", None, weight, root=self._root(root), op=check_text(op, "op")
            )
            return PartedCall(self._caller, "reduce", fields, "only").request(
                to_tensors(tensors, staging), out, staging, predict=lambda own: [layout_of(own[0])]
            )

        return self._run(prepare, timeout, wait)

    def gather(
        self,
        tensors: Any,
        root: int = 0,
        *,
        stack: bool = True,
        out: Any = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """As `all_gather` at the root. The other ranks get None, and their `out` is not used."""

        def prepare(staging: Staging) -> RoundRequest:
            fields = self._fields("gather", root=self._root(root))
            call = PartedCall(self._caller, "gather", fields, "stack" if stack else "list")
            asks = not stack and fields.root == self._caller.rank
            predict = None if asks else self._same_from_each_rank
            return call.request(to_tensors(tensors, staging), out, staging, predict=predict)

        return self._run(prepare, timeout, wait)

    def scatter(
        self,
        tensors: Any,
        root: int = 0,
        *,
        sizes: Sequence[int] | None = None,
        out: Any = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """Row r of the root's tensors at rank r, which undoes `gather`.

        With `sizes`, rank r gets a run of sizes[r] rows. The other ranks may pass None. Any tensors
        that they do pass give only names, dtypes and shapes, which must be the root's.
        """

        def prepare(staging: Staging) -> RoundRequest:
            fields, world_size = (
                self._fields("scatter", root=self._root(root)),
                self._caller.world_size,
            )
            rows = to_sizes(sizes, "sizes", world_size)
            call = PartedCall(self._caller, "scatter", fields, "only")
            if tensors is None and fields.root != self._caller.rank:
                call.rows = rows[self._caller.rank] if rows else None
                return call.request(Tensors(), out, staging)

            def split(name: str, array: Array) -> list[Array]:
                return (
                    split_rows(name, array, rows, world_size)
                    if rows
                    else unstack(name, array, world_size)
                )

            return call.request(to_tensors(tensors, staging), out, staging, split, self._own_piece)

        return self._run(prepare, timeout, wait)

    def reduce_scatter(
        self,
        tensors: Any,
        op: str = "sum",
        *,
        sizes: Sequence[int] | None = None,
        weight: float | None = None,
        out: Any = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """This rank's run of rows of what `all_reduce` gives. The runs are equal, or of `sizes`."""

        def prepare(staging: Staging) -> RoundRequest:
            fields = self._fields("reduce_scatter", None, weight, op=check_text(op, "op"))
            return PartedCall(self._caller, "reduce_scatter", fields, "only").request(
                to_tensors(tensors, staging), out, staging, self._splitter(sizes), self._own_piece
            )

        return self._run(prepare, timeout, wait)

    def all_to_all(
        self,
        tensors: Any,
        sizes: Sequence[int] | None = None,
        *,
        out_sizes: Sequence[int] | None = None,
        out: Any = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """Sends each rank a run of rows, and joins the runs that come, in the order of the ranks.

        `sizes` has the rows for each rank, and `out_sizes` those from each. With neither, all runs
        must be equal. With `sizes` alone, the call first asks the server what will come.
        """

        def prepare(staging: Staging) -> RoundRequest:
            call = PartedCall(self._caller, "all_to_all", self._fields("all_to_all"), "concatenate")
            rows = to_sizes(out_sizes, "out_sizes", self._caller.world_size)

            def from_out_sizes(own: Sequence[Array]) -> list[Layout]:
                dtype, shape = layout_of(own[0])
                return [(dtype, (count, *shape[1:])) for count in rows or ()]

            predict = (
                from_out_sizes if rows else self._same_from_each_rank if sizes is None else None
            )
            return call.request(
                to_tensors(tensors, staging), out, staging, self._splitter(sizes), predict
            )

        return self._run(prepare, timeout, wait)

    def send(
        self,
        tensors: Any,
        to: int,
        tag: int = 0,
        *,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """Gives the tensors to a `recv` with the same tag at the rank `to`, and ends with it.

        It needs no other rank, and has no place in the order of the collectives.
        """

        def prepare(staging: Staging) -> RoundRequest:
            fields = self._fields("send", tag, peer=to_integer(to, "to"))
            return PartedCall(self._caller, "send", fields, "only").request(
                to_tensors(tensors, staging), None, staging
            )

        return self._run(prepare, timeout, wait)

    def recv(
        self,
        source: int,
        tag: int = 0,
        out: Any = None,
        *,
        timeout: float | None = None,
        wait: bool = True,
    ) -> Any:
        """The tensors of the oldest `send` with this tag from the rank `source`."""

        def prepare(staging: Staging) -> RoundRequest:
            if source is None:
                raise invalid("recv needs the rank of its source; recv_any receives from any rank")
            fields = self._fields("recv", tag, peer=to_integer(source, "source"))
            return PartedCall(self._caller, "recv", fields, "only").request(Tensors(), out, staging)

        return self._run(prepare, timeout, wait)

    def recv_any(
        self, tag: int = 0, *, out: Any = None, timeout: float | None = None, wait: bool = True
    ) -> Any:
        """As `recv`, from any rank. Returns that rank and its tensors."""

        def prepare(staging: Staging) -> RoundRequest:
            fields = self._fields("recv", tag)
            return PartedCall(self._caller, "recv", fields, "only").request(Tensors(), out, staging)

        return self._run(prepare, timeout, wait)

    def _start_between_buffers(
        self,
        verb: str,
        given: Sequence[Sequence[Any]],
        received: Sequence[Sequence[Any]],
        *,
        timeout: float | None,
        tag: int | None = None,
        **fields: Any,
    ) -> Any:
        """The future of `between_buffers`, which serves torch.distributed's lists of tensors."""

        def prepare(staging: Staging) -> RoundRequest:
            made = self._fields(verb, tag, **fields)
            return between_buffers(self._caller, verb, made, given, received, staging)

        return self._run(prepare, timeout, False)

    def _root(self, root: Any) -> int:
        number, last = to_integer(root, "root"), self._caller.world_size - 1
        if not 0 <= number <= last:
            raise invalid(f"root {number} is not from 0 to {last}")
        return number

    def _splitter(self, sizes: Any) -> Callable[[str, Array], list[Array]]:
        world_size = self._caller.world_size
        rows = to_sizes(sizes, "sizes", world_size)
        return lambda name, array: split_rows(name, array, rows, world_size)

    def _own_piece(self, pieces: Sequence[Array]) -> list[Layout]:
        return [layout_of(pieces[self._caller.rank])]

    def _same_from_each_rank(self, pieces: Sequence[Array]) -> list[Layout]:
        return [layout_of(pieces[0])] * self._caller.world_size

    @abc.abstractmethod
    def _fields(
        self, verb: str, key: Any = None, weight: Any = None, codec: Any = None, **fields: Any
    ) -> Any:
        """The Contribution for a verb, without tensors."""

    @abc.abstractmethod
    def _run(
        self, prepare: Callable[[Staging], RoundRequest], timeout: float | None, wait: bool
    ) -> Any:
        """Runs the round that `prepare` makes from the call's arguments."""
