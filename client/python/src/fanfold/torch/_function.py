"""Fanfold programs inside PyTorch's autograd."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fanfold._api.client import Client
from fanfold._api.program import Program
from fanfold._api.value import Value
from fanfold._calls.operands import Handle
from fanfold._errors import invalid
from fanfold._memory.arrays import from_numpy, to_numpy


def function(client: Client, program: Program) -> Callable[..., Any]:
    """A differentiable function that runs the program, as it is now, on the server.

    It takes the program's inputs by name, or by position in the order declared. It returns a
    tensor, or a dict of them if the program has several outputs.

    The backward pass is one more call, which sends the inputs again and recomputes what it needs,
    and which can itself be differentiated. So the program may have no updates, and the backward
    pass fails with FAILED_PRECONDITION if a resident tensor that it reads has changed meanwhile.
    """
    if any(client._binder.ops.traits(op).is_update for op in program._to_graph().ops):
        raise invalid("a function's program is run again for its gradient, so it may not update")
    if not program._outputs:
        raise invalid("the program has no outputs")
    own = program._without_outputs()
    own.output(**{name: Value(own, index) for name, index in program._outputs.items()})
    remote = _Remote(client, own)

    def call(*args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(remote.inputs, args, strict=False)) | kwargs
        if len(inputs) != len(args) + len(kwargs) or inputs.keys() != set(remote.inputs):
            raise invalid(
                f"the function takes each of {remote.inputs} once, and got {len(args)} by position"
                f" and {list(kwargs)} by name"
            )
        values = [inputs[name] for name in remote.inputs]
        results = _Run.apply(remote, remote.versions_to_hold(values), *values)
        return results[0] if len(results) == 1 else dict(zip(remote.outputs, results, strict=True))

    return call


class _Remote:
    """A program on a server, with the programs for its gradients."""

    def __init__(self, client: Client, program: Program) -> None:
        self.client = client
        self.program = program
        self.inputs = list(program._inputs)
        self.outputs = list(program._outputs)
        self._backwards: dict[tuple[tuple[int, ...], tuple[int, ...]], _Remote] = {}

    def versions_to_hold(self, values: Sequence[Any]) -> dict[str, int] | None:
        """The versions of the resident tensors that a later backward pass must read again."""
        if not (torch.is_grad_enabled() and any(_is_tensor(v) and v.requires_grad for v in values)):
            return None
        names = [*self.program._residents, *(v.name for v in values if isinstance(v, Handle))]
        return {name: self.client.handle(name).version for name in names} or None

    def backward(self, seeded: tuple[int, ...], wanted: tuple[int, ...]) -> "_Remote":
        """The program for the gradients of the `wanted` inputs.

        It takes the same inputs as this one, and then a gradient for each `seeded` output.
        """
        if (seeded, wanted) not in self._backwards:
            p = self.program._without_outputs()
            values = [p.input(self.inputs[i]) for i in wanted]
            terms = []
            for i in seeded:
                name = f"gradient of {self.outputs[i]}"
                while name in p._inputs:
                    name += "'"
                y = Value(p, self.program._outputs[self.outputs[i]])
                terms.append(p.grad(y, values, upstream=p.input(name)))
            for i, parts in zip(wanted, zip(*terms, strict=True), strict=True):
                p.output(**{f"d({self.inputs[i]})": p.add_n(parts) if parts[1:] else parts[0]})
            self._backwards[seeded, wanted] = _Remote(self.client, p)
        return self._backwards[seeded, wanted]


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, remote: _Remote, versions: Mapping[str, int] | None, *values: Any
    ) -> tuple[Any, ...]:
        ctx.remote, ctx.versions = remote, versions
        ctx.others = [None if _is_tensor(value) else value for value in values]
        ctx.save_for_backward(*(value if _is_tensor(value) else None for value in values))
        ctx.set_materialize_grads(False)
        inputs = dict(zip(remote.inputs, values, strict=True))
        results = remote.client.run(remote.program, inputs=inputs, if_version=versions).values()
        return tuple(
            r if r is None or _is_tensor(r) else from_numpy(to_numpy(r)[0], "torch")
            for r in results
        )

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Any, ...]:
        values = [o if t is None else t for t, o in zip(ctx.saved_tensors, ctx.others, strict=True)]
        seeded = tuple(i for i, upstream in enumerate(upstreams) if upstream is not None)
        wanted = tuple(i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
        gradients = {}
        if seeded:
            backward = ctx.remote.backward(seeded, wanted)
            seeds = [upstreams[i] for i in seeded]
            results = _Run.apply(backward, ctx.versions, *values, *seeds)
            gradients = dict(zip(wanted, results, strict=True))
        return None, None, *(gradients.get(i) for i in range(len(values)))
