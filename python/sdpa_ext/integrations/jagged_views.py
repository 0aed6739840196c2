"""From jagged tensors to their values and back, in less host time than PyTorch's views take."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    _nt_view_dummy,
    nested_view_from_values_offsets_lengths,
)
from torch.utils._python_dispatch import _disable_current_modes

Jagged = Any  # PyTorch's NestedTensor, as (batch, heads, ragged length, dim).
Bounds = dict[str, Any]  # Its `_metadata_cache`: tensors as long as its shortest and longest.

_BOUNDS = ("min_seqlen", "max_seqlen")
_VIEW = torch.ops.aten._nested_view_from_jagged.default


def values_of(query: Jagged, key: Jagged, value: Jagged) -> Sequence[torch.Tensor]:
    if not type(query._values) is type(key._values) is type(value._values) is torch.Tensor:
        return query.values(), key.values(), value.values()  # Such as a compiler's fake tensors.
    if torch.is_grad_enabled():
        return _Values.apply(query, key, value)
    return query._values, key._values, value._values


class _Values(torch.autograd.Function):
    """`values()` of each tensor, which with its backward would take most of a step's host time."""

    @staticmethod
    def forward(ctx: Any, *tensors: Jagged) -> tuple[torch.Tensor, ...]:
        values = [each._values.detach() for each in tensors]
        ctx.save_for_backward(*tensors)
        ctx.nesting = [(each._offsets, each._metadata_cache) for each in tensors]
        ctx.set_materialize_grads(False)
        if not all(learns := ctx.needs_input_grad):
            ctx.mark_non_differentiable(*(x for index, x in enumerate(values) if not learns[index]))
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Jagged, ...]:
        try:
            _ = ctx.saved_tensors  # A change in place does not show in the values' own version.
        except NotImplementedError:  # From wording PyTorch's message about it.
            raise RuntimeError(
                "sdpa_ext: a jagged query, key or value that the backward needs has been modified "
                "by an inplace operation"
            ) from None
        nest = jagged_view if torch.is_grad_enabled() else _nested  # Only a view keeps the graph.
        pairs = zip(gradients, ctx.nesting, strict=True)
        return tuple(None if x is None else nest(x, *nesting) for x, nesting in pairs)


def jagged_view(values: torch.Tensor, offsets: torch.Tensor, bounds: Bounds) -> Jagged:
    """A true view, so that the backward of `values` notices a change to it in place."""
    known = [bounds.get(name) for name in _BOUNDS]
    if type(values) is not torch.Tensor:
        lengths = (None if each is None else each.size(0) for each in known)
        return nested_view_from_values_offsets_lengths(values, offsets, None, 2, *lengths)
    with torch._C.DisableTorchFunctionSubclass():
        return torch._nested_view_from_jagged(values, offsets, _dummy(), None, 2, *known)


@functools.cache
def _dummy() -> Jagged:
    """The view op takes a jagged tensor only to dispatch on it. This one has a quicker kernel."""
    with _disable_current_modes(), torch.inference_mode(False):
        dummy: Jagged = _nt_view_dummy().detach()
    marks = tuple(vars(dummy._values))  # Where `__init__` tells Dynamo that the ragged dim varies.

    def dispatch(op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if op is not _VIEW:
            return NestedTensor.__torch_dispatch__(op, types, arguments, keywords)
        values, offsets, _, _, _, *known = arguments
        for name in marks:
            setattr(values, name, {1})
        pairs = zip(_BOUNDS, known, strict=False)
        return _nested(values, offsets, {name: x for name, x in pairs if x is not None})

    dummy.__torch_dispatch__ = torch._disable_dynamo(dispatch)
    return dummy


def _nested(values: torch.Tensor, offsets: torch.Tensor, bounds: Bounds) -> Jagged:
    """The constructor without its marking of dynamic dims, which takes most of its time."""
    nested = NestedTensor.__new__(NestedTensor, values, offsets, _ragged_idx=2)
    nested._values, nested._offsets, nested._lengths = values, offsets, None
    nested._metadata_cache = dict(bounds)
    return nested
