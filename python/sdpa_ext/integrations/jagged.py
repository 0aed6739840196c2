"""Serves F.scaled_dot_product_attention on nested tensors of the jagged layout.

Each operation on such a tensor runs in Python, even `dim()`, and takes about as long as a small
attention call. So this reads their attributes instead.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nested._internal import ops
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    nested_view_from_values_offsets_lengths,
)
from torch.nested._internal.sdpa import _autocast, _can_use_flash_sdpa_jagged
from torch.nested._internal.sdpa import jagged_scaled_dot_product_attention as _stock

from .. import _setting
from .._attention import varlen_attention
from .._index_checks import check_indices, require_unread
from .routes import replace, takes

Jagged = Any  # PyTorch's NestedTensor, as (batch, heads, ragged length, dim).


def _attend(
    query: Jagged,
    key: Jagged,
    value: Jagged,
    attn_mask: None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Jagged:
    if not _is_ragged_attention(query, key, value, attn_mask) or not takes(
        "jagged tensors",
        query._values,
        value._values,
        stock_is_fused=query._values.is_cuda,
        obstacle=_obstacle(query, key, value),
    ):
        return _stock(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    if value._offsets is not key._offsets:
        check_indices("the value's offsets", value._offsets, key._values, key._offsets.shape)
        require_unread(value._offsets == key._offsets, "value must have the key's lengths")
    same_sequences = key._offsets is query._offsets
    query_offsets, max_q = _sequences(query)
    key_offsets, max_k = (query_offsets, max_q) if same_sequences else _sequences(key)
    lower_right = (
        is_causal
        and not same_sequences
        and _stock_would_run_flash(query, key, value, dropout_p, enable_gqa)
    )
    query_rows, key_rows, value_rows = (x.transpose(0, 1) for x in _values_of(query, key, value))
    out = varlen_attention(
        query_rows,
        key_rows,
        value_rows,
        query_offsets,
        key_offsets,
        max_q,
        max_k,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        alignment="lower_right" if lower_right else "upper_left",
        backend=_setting.current.backend,
    )
    return nested_view_from_values_offsets_lengths(
        out.transpose(0, 1),
        query._offsets,
        None,
        ragged_idx=2,
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )


def _values_of(*tensors: Jagged) -> Sequence[torch.Tensor]:
    if detect_fake_mode():
        return [each.values() for each in tensors]
    return _Values.apply(*tensors) if torch.is_grad_enabled() else [x._values for x in tensors]


class _Values(torch.autograd.Function):
    """`values()` of each tensor, which with its backward would take most of a step's host time."""

    @staticmethod
    def forward(ctx: Any, *tensors: Jagged) -> tuple[torch.Tensor, ...]:
        values = tuple(each._values.detach() for each in tensors)
        ctx.save_for_backward(*tensors)
        ctx.nesting = [(each._offsets, each._metadata_cache) for each in tensors]
        ctx.set_materialize_grads(False)
        learns = ctx.needs_input_grad
        ctx.mark_non_differentiable(*(x for index, x in enumerate(values) if not learns[index]))
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Jagged, ...]:
        try:
            _ = ctx.saved_tensors  # A change in place does not show in the values' own version.
        except NotImplementedError:  # From wording PyTorch's message about it.
            raise RuntimeError(
                "sdpa_ext: a jagged query, key or value that the backward needs has been modified "
                "by an inplace operation"
            ) from None
        pairs = zip(gradients, ctx.nesting, strict=True)
        return tuple(None if x is None else _nested(x, *nesting) for x, nesting in pairs)


def _nested(gradient: torch.Tensor, offsets: torch.Tensor, length_bounds: dict[str, Any]) -> Jagged:
    if torch.is_grad_enabled():  # Only a view keeps the graph.
        return nested_view_from_values_offsets_lengths(gradient, offsets, None, 2)
    # The rest of `__init__` marks dims as dynamic, which no compiled backward looks at.
    nested = NestedTensor.__new__(NestedTensor, gradient, offsets, _ragged_idx=2)
    nested._values, nested._offsets, nested._lengths = gradient, offsets, None
    nested._metadata_cache = dict(length_bounds)
    return nested


def _is_ragged_attention(query: Jagged, key: Jagged, value: Jagged, mask: object) -> bool:
    """PyTorch refuses the other calls, or if heads follow the ragged dim, makes dense ones."""
    return (
        mask is None
        and all(isinstance(each, NestedTensor) for each in (query, key, value))
        and (query._ragged_idx > 1 or len(query._size) == 3)
    )


def _obstacle(*tensors: Jagged) -> str | None:
    if any(len(each._size) != 4 or each._ragged_idx != 2 for each in tensors):
        return "the tensors are not (batch, heads, ragged length, dim)"
    if any(each._lengths is not None for each in tensors):
        return "there are gaps between the sequences; call contiguous() first"
    return None


def _stock_would_run_flash(
    query: Jagged, key: Jagged, value: Jagged, dropout_p: float, enable_gqa: bool
) -> bool:
    """That kernel puts the diagonal at the lower right, and PyTorch's others at the upper left."""
    query, key, value, _ = _autocast(query, key, value, None)
    call = SDPAParams(query, key, value, None, dropout_p, True, enable_gqa)
    return can_use_flash_attention(call) and _can_use_flash_sdpa_jagged(call)


def _sequences(tensor: Jagged) -> tuple[torch.Tensor, int]:
    """The offsets, and a bound on the lengths.

    If the tensor does not know its longest, reading that from the device breaks a compiled graph,
    as it does for PyTorch. A graph that may not break gets the total length, which is slower.
    """
    offsets, longest = tensor._offsets.int(), tensor._maybe_max_seqlen
    if longest is not None:
        return offsets, longest
    shapes = getattr(detect_fake_mode(), "shape_env", None)
    if offsets.size(0) <= 2 or (shapes is not None and shapes.allow_scalar_outputs):
        return offsets, tensor._values.size(1)
    return offsets, int(offsets.diff().max())


def install(undo: contextlib.ExitStack) -> None:
    replace(undo, ops, "jagged_scaled_dot_product_attention", torch._disable_dynamo(_attend))
