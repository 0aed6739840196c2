"""From jagged tensors to their values and back, in less host time than PyTorch's views take."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    get_tensor_symint,
    nested_view_from_values_offsets_lengths,
)
from torch.utils._python_dispatch import _disable_current_modes

from .jagged_getters import untraced

Jagged = Any  # PyTorch's NestedTensor, as (batch, heads, ragged length, dim).
Bounds = dict[str, Any]  # Its `_metadata_cache`: tensors as long as its shortest and longest.

_BOUNDS = ("min_seqlen", "max_seqlen")
_VIEW = torch.ops.aten._nested_view_from_jagged.default
_KEYS = DispatchKeySet(DispatchKey.NestedTensor).add(DispatchKey.AutogradNestedTensor)


def rows_of(query: Jagged, key: Jagged, value: Jagged) -> Sequence[torch.Tensor]:
    """The values of each, as (total length, heads, dim)."""
    if not type(query._values) is type(key._values) is type(value._values) is torch.Tensor:
        return [x.values().transpose(0, 1) for x in (query, key, value)]  # Such as fake tensors.
    if torch.is_grad_enabled():
        return _Rows.apply(query, key, value)
    return [x._values.transpose(0, 1) for x in (query, key, value)]


class _Rows(torch.autograd.Function):
    """One node for the three `values()`, whose backwards would take most of a step's host time."""

    @staticmethod
    def forward(ctx: Any, *tensors: Jagged) -> tuple[torch.Tensor, ...]:
        rows = [each._values.transpose(0, 1).detach() for each in tensors]
        ctx.save_for_backward(*tensors)
        ctx.nesting = [(each._offsets, each._size[2], each._metadata_cache) for each in tensors]
        ctx.set_materialize_grads(False)
        if not all(learns := ctx.needs_input_grad):
            ctx.mark_non_differentiable(*(x for index, x in enumerate(rows) if not learns[index]))
        return tuple(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Jagged, ...]:
        try:
            _ = ctx.saved_tensors  # A change in place does not show in the values' own version.
        except NotImplementedError:  # From wording PyTorch's message about it.
            raise RuntimeError(
                "sdpa_ext: a jagged query, key or value that the backward needs has been modified "
                "by an inplace operation"
            ) from None
        results: list[Jagged] = []
        for rows, (offsets, ragged, bounds) in zip(gradients, ctx.nesting, strict=True):
            if rows is None:
                results.append(None)
            elif torch.is_grad_enabled() or type(rows) is not torch.Tensor:
                results.append(jagged_view(rows.transpose(0, 1), offsets, bounds))  # With a graph.
            else:
                results.append(_nested(rows.transpose(0, 1), offsets, ragged, dict(bounds)))
        return tuple(results)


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
    # PyTorch's own is fake if a trace was the first to need it.
    with _disable_current_modes(), torch.inference_mode(False):
        offsets = torch.zeros(3, dtype=torch.int64, device="meta")
        dummy: Jagged = NestedTensor(torch.zeros(3, 3, device="meta"), offsets)
    marks = tuple(vars(dummy._values))  # Where `__init__` tells Dynamo that the ragged dim varies.

    @untraced
    def dispatch(op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if op is not _VIEW:
            return NestedTensor.__torch_dispatch__(op, types, arguments, keywords)
        values, offsets, _, _, _, *known = arguments
        for name in marks:
            setattr(values, name, {1})
        pairs = zip(_BOUNDS, known, strict=False)
        bounds = {name: x for name, x in pairs if x is not None}
        return _nested(values, offsets, get_tensor_symint(offsets), bounds)

    dummy.__torch_dispatch__ = dispatch
    return dummy


def _nested(values: torch.Tensor, offsets: torch.Tensor, ragged: Any, bounds: Bounds) -> Jagged:
    """The constructor without its checks, its SymInt arithmetic and its marking of dynamic dims.

    `ragged` is the nested int that stands for the lengths in a shape.
    """
    heads, _, dim = values.shape
    inner, node = values.stride(), ragged.node
    size = (offsets.size(0) - 1, heads, ragged, dim)
    strides: tuple[Any, ...] = (torch.SymInt(node.mul(node.wrap_int(inner[1]))), *inner)
    nested: Jagged = torch.Tensor._make_wrapper_subclass(
        NestedTensor,
        size,
        strides,
        storage_offset=0,
        dtype=values.dtype,
        layout=torch.jagged,
        device=values.device,
        dispatch_sizes_strides_policy="sizes",
        dispatch_layout=True,
        _extra_dispatch_keys=_KEYS,
        storage_size=values.untyped_storage().size(),
    )
    nested._size, nested._strides, nested._ragged_idx = size, strides, 2
    nested._values, nested._offsets, nested._lengths = values, offsets, None
    nested._metadata_cache = bounds
    return nested
