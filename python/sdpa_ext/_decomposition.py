"""Attention in core ATen operations, for exported programs that run without this package.

    score(i, j) = cap(scale * query[i] . key[j]) - slope * |i + diagonal - j| + mask(i, j)
    out[i]      = sum_j dropout(softmax(score(i, .), sink))[j] * value[j]

Every score is held in memory. Nothing here reads a tensor's values or fixes a dynamic size.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ._call import BACKWARD, FORWARD, OVERRIDEABLE, by_name


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """PyTorch's default decompositions and this package's, for ``run_decompositions``.

    ``program.run_decompositions(sdpa_ext.decomposition_table())`` holds only core ATen operations,
    so it loads and runs without this package. Its memory is quadratic in the length.
    """
    return torch.export.default_decompositions().materialize() | PUBLIC_OPS | PRIVATE_OPS


@dataclasses.dataclass
class _Options:
    attn_mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    key_lengths: Tensor | None = None
    cu_seq_q: Tensor | None = None
    cu_seq_k: Tensor | None = None
    max_q: int = 0
    max_k: int = 0
    dropout_p: float = 0.0
    scale: float | None = None
    softcap: float | None = None
    window_left: int = -1
    window_right: int = -1
    lower_right: bool = False

    def needs_distance(self) -> bool:
        return self.window_left >= 0 or self.window_right >= 0 or self.alibi_slopes is not None


@dataclasses.dataclass
class _Geometry:
    """Where queries and keys stand. Each field broadcasts to the scores, or is not needed."""

    distance: Tensor | None = None  # j - (i + diagonal)
    valid_keys: Tensor | None = None
    same_sequence: Tensor | None = None


def _attention(
    query: Tensor, key: Tensor, value: Tensor, options: _Options
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the LSE and the row statistics."""
    if options.cu_seq_q is None:
        geometry = _dense_geometry(query, key, options)
        out, shift, log_sum = _attend(query, key, value, geometry, options)
    else:
        geometry = _ragged_geometry(query, key, options)
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        out, shift, log_sum = _attend(query.transpose(0, 1), key, value, geometry, options)
        out = out.transpose(0, 1)
    statistics = torch.cat([shift, log_sum], dim=-1)
    return in_order_of(query, out), (shift + log_sum).squeeze(-1), statistics


def _attend(
    query: Tensor, key: Tensor, value: Tensor, geometry: _Geometry, options: _Options
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = query.dtype
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    key, value = repeat_heads(key, query), repeat_heads(value, query)
    if geometry.valid_keys is not None:  # What lies past a key length may be NaN.
        key, value = (tensor.where(geometry.valid_keys.mT, 0) for tensor in (key, value))
    scores = _scores(query, key, geometry, options)
    sinks = None if options.sinks is None else _per_head(options.sinks, scores)
    out, shift, log_sum = softmax_product(scores, value, sinks, options.dropout_p)
    return out.to(dtype), shift, log_sum


def softmax_product(
    scores: Tensor, value: Tensor, sinks: Tensor | None = None, dropout_p: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, each row's largest score, and the logarithm of its sum."""
    if scores.size(-1) == 0:
        shift = scores.new_full((*scores.shape[:-1], 1), -math.inf)
    else:
        shift = scores.amax(-1, keepdim=True)
    if sinks is not None:
        shift = torch.maximum(shift, sinks)
    shift = shift.detach()

    unseen = shift == -math.inf
    finite_shift = shift.masked_fill(unseen, 0)
    weights = (scores - finite_shift).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + (sinks - finite_shift).exp()
    total = total.masked_fill(unseen, 1)
    weights = weights / total
    if dropout_p > 0:
        weights = torch.native_dropout(weights, dropout_p, True)[0]

    out = weights @ value
    # Export drops the detach above. The shift's gradient then cancels, but for an unseen row's.
    shift = finite_shift.masked_fill(unseen, -math.inf)
    rows = (*out.shape[:-1], 1)  # The values may have batch dims that the scores lack.
    return out, shift.expand(rows), total.log().expand(rows)


def scaled_products(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    head_dim = query.size(-1)
    scores = query @ key.mT
    if scale is not None:
        return scores * scale
    if isinstance(head_dim, torch.SymInt):
        return scores * query.new_full((), head_dim).rsqrt()
    return scores * head_dim**-0.5 if head_dim > 0 else scores


def _scores(query: Tensor, key: Tensor, geometry: _Geometry, options: _Options) -> Tensor:
    scores = scaled_products(query, key, options.scale)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap

    conditions = [geometry.valid_keys, geometry.same_sequence]
    if (distance := geometry.distance) is not None:
        if options.alibi_slopes is not None:
            slopes = _per_head(options.alibi_slopes.detach(), scores)
            scores = scores - slopes * distance.abs().to(scores.dtype)
        if options.window_left >= 0:
            conditions.append(distance >= -options.window_left)
        if options.window_right >= 0:
            conditions.append(distance <= options.window_right)
    if options.attn_mask is not None and options.attn_mask.dtype == torch.bool:
        conditions.append(options.attn_mask)
    elif options.attn_mask is not None:
        scores = scores + options.attn_mask.to(scores.dtype)

    present = [condition for condition in conditions if condition is not None]
    if not present:
        return scores
    return scores.where(functools.reduce(torch.logical_and, present), -math.inf)


def _dense_geometry(query: Tensor, key: Tensor, options: _Options) -> _Geometry:
    geometry = _Geometry()
    queries, keys = query.size(-2), key.size(-2)
    columns = torch.arange(keys, device=query.device).unsqueeze(0)
    key_length: Tensor | int = keys
    if options.key_lengths is not None:
        key_length = options.key_lengths.clamp(0, keys)
        if max(query.dim(), key.dim()) > 3:
            key_length = key_length[..., None, None, None]
        else:
            key_length = key_length.reshape(())
        geometry.valid_keys = columns < key_length
    if options.needs_distance():
        geometry.distance = columns - torch.arange(queries, device=query.device).unsqueeze(1)
        if options.lower_right:
            geometry.distance = geometry.distance - (key_length - queries)
    return geometry


def _ragged_geometry(query: Tensor, key: Tensor, options: _Options) -> _Geometry:
    """A ragged batch is one problem whose scores are visible in blocks along the diagonal."""
    assert options.cu_seq_q is not None and options.cu_seq_k is not None
    query_begin, query_length = _extents(options.cu_seq_q, query.size(0), options.max_q)
    key_begin, key_length = _extents(options.cu_seq_k, key.size(0), options.max_k)
    if options.key_lengths is not None:
        key_length = torch.minimum(key_length, options.key_lengths.clamp(min=0))
    query_sequence, rows = _locate(query.size(0), query_begin, query_length)
    key_sequence, columns = _locate(key.size(0), key_begin, key_length)

    geometry = _Geometry(
        valid_keys=(key_sequence >= 0).unsqueeze(0),
        same_sequence=query_sequence.unsqueeze(1) == key_sequence,
    )
    if options.needs_distance():
        if options.lower_right:
            rows = rows + (key_length - query_length).index_select(0, query_sequence.clamp(min=0))
        geometry.distance = columns - rows.unsqueeze(1)
    return geometry


def _extents(offsets: Tensor, total: int, longest: int) -> tuple[Tensor, Tensor]:
    """Each sequence's start and length, clamped as the kernels clamp them."""
    offsets = offsets.long().clamp(0, total)
    return offsets[:-1], (offsets[1:] - offsets[:-1]).clamp(0, longest)


def _locate(total: int, begin: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, or -1 if it has none, and its position there."""
    positions = torch.arange(total, device=begin.device).unsqueeze(1) - begin
    member = torch.logical_and(positions >= 0, positions < length).long()
    numbers = torch.arange(begin.size(0), device=begin.device) + 1
    return (member * numbers).sum(1) - 1, (member * positions).sum(1)


def repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    if min(tensor.dim(), query.dim()) < 3:
        return tensor
    heads, own_heads = query.size(-3), tensor.size(-3)
    if own_heads == heads or own_heads == 1 or heads == 1:
        return tensor
    return tensor.repeat_interleave(heads // own_heads, dim=-3)


def _per_head(values: Tensor, scores: Tensor) -> Tensor:
    return values.to(scores.dtype).reshape((-1, 1, 1) if scores.dim() > 2 else (1, 1))


def in_order_of(query: Tensor, out: Tensor) -> Tensor:
    """Lays `out` out as the kernels do, since the program may go on to take a view of it."""
    missing = out.dim() - query.dim()
    strides = {
        missing + dim: query.stride(dim)
        for dim in range(query.dim() - 1)
        if query.size(dim) != 1 and query.stride(dim) != 0
    }
    order = list(range(out.dim()))
    for place, dim in zip(strides, sorted(strides, key=lambda dim: -strides[dim]), strict=True):
        order[place] = dim
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(out.dim())])


def _public(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    alignment: str = "upper_left",
    window_size: Sequence[int] = (-1, -1),
    backend: str = "auto",
    deterministic: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    options = _Options(
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        window_left=window_size[0],
        window_right=0 if is_causal else window_size[1],
        lower_right=alignment == "lower_right",
        **others,
    )
    return _attention(query, key, value, options)[:2]


def _varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *others: Any,
    **keywords: Any,
) -> tuple[Tensor, Tensor]:
    keywords.update(cu_seq_q=cu_seq_q, cu_seq_k=cu_seq_k, max_q=max_q, max_k=max_k)
    return _public(query, key, value, None, *others, **keywords)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = by_name(FORWARD, arguments)
    options = _Options(**{field.name: call[field.name] for field in dataclasses.fields(_Options)})
    random_state = call["query"].new_zeros(2 if options.dropout_p > 0 else 0, dtype=torch.int64)
    return *_attention(call["query"], call["key"], call["value"], options), random_state


def _backward(*arguments: Any) -> Any:
    """It stays in the program, where it could not find a decomposed forward's dropout mask."""
    if by_name(BACKWARD, arguments)["dropout_p"] > 0:
        raise NotImplementedError(
            "the backward of attention with dropout_p > 0 has no decomposition; "
            "decompose the forward program, then differentiate it"
        )
    return NotImplemented


def _overrideable(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    out, lse = _public(query, key, value, attn_bias, dropout_p, is_causal, scale=scale)
    seed, offset = (query.new_zeros((), dtype=torch.int64) for _ in range(2))
    return out, lse, None, None, query.size(-2), key.size(-2), seed, offset, None


PUBLIC_OPS: dict[OpOverload, Callable[..., Any]] = {
    torch.ops.sdpa_ext.flash_attention.default: _public,
    torch.ops.sdpa_ext.efficient_attention.default: _public,
    torch.ops.sdpa_ext.varlen_attention.default: _varlen,
}
PRIVATE_OPS: dict[OpOverload, Callable[..., Any]] = {
    FORWARD: _forward,
    BACKWARD: _backward,
    OVERRIDEABLE: _overrideable,
}
