"""Serves F.scaled_dot_product_attention on nested tensors of the jagged layout.

Each operation on such a tensor runs in Python, even `dim()`, and takes about as long as a small
attention call. So this reads their attributes instead.
"""

import contextlib

import torch
from torch._guards import detect_fake_mode
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nested._internal import ops
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nested._internal.sdpa import _autocast, _can_use_flash_sdpa_jagged
from torch.nested._internal.sdpa import jagged_scaled_dot_product_attention as _stock

from .. import _setting
from .._attention import varlen_attention
from .._index_checks import check_indices, require_unread
from . import jagged_getters
from .jagged_views import Jagged, jagged_view, rows_of
from .routes import replace, takes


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
    queries, keys, values = rows_of(query, key, value)
    out = varlen_attention(
        queries,
        keys,
        values,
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
    return jagged_view(out.transpose(0, 1), query._offsets, query._metadata_cache)


def _is_ragged_attention(query: Jagged, key: Jagged, value: Jagged, mask: object) -> bool:
    """PyTorch refuses the other calls, or if heads follow the ragged dim, makes dense ones."""
    return (
        mask is None
        and isinstance(query, NestedTensor)
        and isinstance(key, NestedTensor)
        and isinstance(value, NestedTensor)
        and (query._ragged_idx > 1 or len(query._size) == 3)
    )


def _obstacle(*tensors: Jagged) -> str | None:
    for each in tensors:
        if len(each._size) != 4 or each._ragged_idx != 2:
            return "the tensors are not (batch, heads, ragged length, dim)"
        if each._lengths is not None:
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
    jagged_getters.install(undo)
