"""The calls of an elastic job that keeps its weights on the server."""

import abc
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from fanfold._api.optimizers import SGD, Adam, encode_update
from fanfold._api.round_arguments import to_averaged_names, to_codec, to_fragment, to_merge_fields
from fanfold._api.round_requests import Caller, encoding_of, layout_of, leaves_remainder
from fanfold._memory.arrays import Array
from fanfold._memory.cuda import Staging
from fanfold._rounds.compression.codec import Codec
from fanfold._rounds.compression.decoder import HeldWeights
from fanfold._rounds.fragment_members import FragmentMembers, server_of
from fanfold._rounds.job_member import JobMember
from fanfold._rounds.round import RoundRequest
from fanfold._rounds.tensors import (
    Layout,
    Tensors,
    check_out,
    deliver,
    same_bytes,
    take_out,
    to_tensors,
)
from fanfold._transport.fork import check_not_forked

# Makes a request from the fields that name its fragment, and the member that will send it.
_Prepare = Callable[[Staging, dict[str, Any], JobMember], RoundRequest]


@dataclass(slots=True)
class _Form:
    """A fragment's weights as the caller knows them."""

    tensors: Tensors = field(default_factory=Tensors)  # Without arrays.
    layouts: dict[str, Layout] = field(default_factory=dict)  # Empty until they are known.


class WeightVerbs(abc.ABC):
    """A part of `Job`, whose description gives the arguments that all calls share.

    A `fragment` is a named part of the model, with weights, a step and rounds of its own. The
    fragments are spread over the client's servers.
    """

    _caller: Caller
    _members: FragmentMembers
    _forms: dict[str, _Form]  # By fragment.

    def init(
        self, weights: Any, *, fragment: str | None = None, timeout: float | None = None
    ) -> None:
        """Gives an elastic job its weights, at step 0, unless it has some already.

        It warns if the job's have other names, dtypes or shapes than these.
        """
        self._run_on(fragment, self._init_request(weights), timeout)

    def latest(
        self, *, fragment: str | None = None, out: Any = None, timeout: float | None = None
    ) -> tuple[int, Any]:
        """The step and the weights of an elastic job, in the form that `init` was given."""
        latest: tuple[int, Any] = self._run_on(fragment, self._latest_request(out), timeout)
        return latest

    def step(
        self,
        deltas: Any,
        *,
        key: int | None = None,
        update: SGD | Adam,
        weight: float | None = None,
        average: Collection[str] | None = None,
        compress: str | None = None,
        fragment: str | None = None,
        out: Any = None,
        clip_norm: float | None = None,
        merge: str = "mean",
        timeout: float | None = None,
        wait: bool = True,
        _on_missed: Callable[[float], None] | None = None,
    ) -> Any:
        """Applies `update` to the mean of the ranks' deltas, once. Returns (key + 1, weights).

        `key` is the step of the weights that the deltas belong to. If the server has restarted at
        another step, this returns that step and its weights instead, with no contributors.

        The weights named in `average` have the mean subtracted from them, with no optimizer, as
        BatchNorm's statistics need. Deltas that are not finite are refused, unless `weight` is 0.

        `clip_norm` scales each rank's float deltas down, until those outside `average` have that L2
        norm. `merge="median"` takes the median of each element in place of the mean, and ignores
        any `weight` but 0.

        `compress` is as for `all_reduce`, with error feedback by each delta's name. The job then
        keeps a copy of the weights, so that the server can send only how they have changed.
        """

        def prepare(staging: Staging, place: dict[str, Any], member: JobMember) -> RoundRequest:
            codec, merging = to_codec(compress), to_merge_fields(clip_norm, merge)
            fields = self._fields("step", key, weight, codec, **place, **merging)
            tensors = to_tensors(deltas, staging)
            fields.MergeFromString(encode_update(update))
            fields.average.extend(to_averaged_names(average))
            form = self._forms.setdefault(fields.fragment, _Form())
            form.tensors = _form_after_step(form.tensors, tensors)
            request = _returning_weights(fields, form, out, staging)
            request.tensors.arrays, request.on_missed = tensors.arrays, _on_missed
            if self._caller.can_share_ties:
                request.tied = _tied_deltas(request, tensors.ties, readable=not staging.pending)
            if codec:
                request.encoding = encoding_of(codec, request)
                if leaves_remainder(request):
                    request.encoding.remainder = member.remainders.of_steps(fields.fragment)
            return request

        return self._run_on(fragment, prepare, timeout, wait)

    def _init_request(self, weights: Any, **more: Any) -> _Prepare:
        def prepare(staging: Staging, place: dict[str, Any], member: JobMember) -> RoundRequest:
            fields, tensors = self._fields("init", **place, **more), to_tensors(weights, staging)
            layouts = {name: layout_of(array) for name, array in tensors.arrays.items()}
            self._forms[fields.fragment] = _Form(replace(tensors, arrays={}), layouts)
            tied = tensors.ties if self._caller.can_share_ties else {}
            return RoundRequest(fields, tensors, lambda arrays, step: None, tied=tied)

        return prepare

    def _latest_request(self, out: Any = None, holds: bool = False, **more: Any) -> _Prepare:
        """With `holds`, even the first compressed step gets a difference, and not whole weights."""

        def prepare(staging: Staging, place: dict[str, Any], member: JobMember) -> RoundRequest:
            fields = self._fields("latest", **place, **more)
            form = self._forms.setdefault(fields.fragment, _Form())
            if holds:
                member.held.setdefault(fields.fragment, HeldWeights())
            return _returning_weights(fields, form, out, staging)

        return prepare

    def _run_on(
        self, fragment: str | None, prepare: _Prepare, timeout: float | None, wait: bool = True
    ) -> Any:
        """Makes the call on the fragment's server."""
        check_not_forked()
        place: dict[str, Any] = {}
        if self._caller.elastic and (name := to_fragment(fragment)):
            count = self._members.server_count
            place = {
                "fragment": name,
                "server_index": server_of(name, count),
                "server_count": count,
            }
        member = self._members.on_server(place.get("server_index", 0))
        return self._run(lambda staging: prepare(staging, place, member), timeout, wait, member, 5)

    @abc.abstractmethod
    def _fields(
        self,
        verb: str,
        key: Any = None,
        weight: Any = None,
        codec: Codec | None = None,
        **fields: Any,
    ) -> Any: ...

    @abc.abstractmethod
    def _run(
        self,
        prepare: Callable[[Staging], RoundRequest],
        timeout: float | None,
        wait: bool,
        member: JobMember | None = None,
        stacklevel: int = 4,
    ) -> Any: ...


def _returning_weights(fields: Any, form: _Form, out: Any, staging: Staging) -> RoundRequest:
    """`out` is checked against the last weights that came, and again against these."""
    tensors = replace(form.tensors, ties=dict(form.tensors.ties))
    if out is not None:
        structure = take_out(tensors, out, staging)
        tensors.structure = tensors.structure or structure
        if form.layouts:
            check_out(tensors, form.layouts, "the weight")

    def value(arrays: dict[str, Array], step: int) -> tuple[int, Any]:
        if not arrays:
            return step, None
        form.layouts = {name: layout_of(array) for name, array in arrays.items()}
        form.layouts = {
            n: form.layouts[first] for n, first in tensors.ties.items() if first in arrays
        } | form.layouts
        check_out(tensors, form.layouts, "the weight")
        return step, deliver(tensors, arrays)

    return RoundRequest(fields, tensors, value)


def _form_after_step(known: Tensors, deltas: Tensors) -> Tensors:
    """The weights come back like the deltas. A tree whose deltas leave some out stays as it was."""
    left_out = {name: kind for name, kind in known.kinds.items() if name not in deltas.kinds}
    keeps_tree = left_out and known.structure and not known.structure.is_flat_dict
    structure = known.structure if keeps_tree else deltas.structure
    return Tensors(deltas.kinds | left_out, structure=structure, ties=known.ties)


def _tied_deltas(step: RoundRequest, aliases: dict[str, str], readable: bool) -> dict[str, str]:
    """The ties of the weights that hold for their deltas too.

    `aliases` has the deltas that are one array. Most are separate arrays, so those that are
    `readable` are compared.
    """
    deltas, averaged = step.tensors.arrays, set(step.fields.average)
    return {
        name: first
        for name, first in step.tensors.ties.items()
        if {name, first} <= deltas.keys()
        and (name in averaged) == (first in averaged)
        and (aliases.get(name) == first or (readable and same_bytes(deltas[name], deltas[first])))
    }
