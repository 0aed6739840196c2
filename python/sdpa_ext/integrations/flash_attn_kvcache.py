"""flash-attn 2's `flash_attn_with_kvcache`: rotation, appending to a cache, and attention to it."""

import contextlib
from numbers import Integral
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._attention import attention, varlen_attention
from .._autocast import autocast
from .._index_checks import check_indices, require
from .._paged import check_cache, used_pages
from .flash_attn_calls import DENSE, check_ranks, options_of, paged, refuse_shape, simplest_slopes


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the caches in place, and attends to all that they then hold.

    Args:
        q, k, v: (batch, length, heads, dim).
        k_cache, v_cache: (entries, capacity, heads, dim), or with `block_table`
            (pages, page size, heads, dim).
        rotary_cos, rotary_sin: (positions, half the rotated dims). They rotate `k` and `q`.
        cache_seqlens: where each entry's keys end before the call; the capacity if None.
        cache_batch_idx: (batch,). Which entry of the caches each query uses.
        cache_leftpad: (batch,). Where each entry's keys start.
        block_table: (batch, most pages).
        rotary_interleaved: whether a pair is two neighbouring dims, or one from each half.
        num_splits: must be 0, which lets the kernel choose.

    Returns:
        The output, or with `return_softmax_lse` also the LSE, of shape (batch, heads, length).
    """
    if num_splits != 0:
        _refuse("num_splits must be 0, since the kernel chooses its own splits")
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        _refuse("give both or neither of k and v, and of rotary_cos and rotary_sin")
    if k is None and rotary_cos is not None:
        _refuse("rotary_cos and rotary_sin need k and v to append")
    if k is not None and cache_seqlens is None:
        _refuse("k and v need cache_seqlens, which says where to append them")
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        _refuse("block_table goes with neither cache_batch_idx nor cache_leftpad")
    check_ranks(q, k_cache, v_cache, DENSE)
    if k is not None and v is not None:
        check_ranks(q, k, v, DENSE)
    batch = q.size(0)
    options = options_of(0.0, softmax_scale, causal, window_size, softcap, False, False)
    slopes = simplest_slopes(alibi_slopes, batch, q.size(2))
    learned = [x for x in (q, k_cache, v_cache, k, v) if x is not None and x.requires_grad]

    with torch.no_grad():
        table = _table_of(k_cache, v_cache, batch, block_table, cache_batch_idx)
        capacity = table.size(1) * k_cache.size(1)
        starts = capacity if cache_seqlens is None else cache_seqlens
        room = capacity if k is None else capacity - k.size(1)
        rule = "cache_seqlens must be at least 0, and leave room in the cache for any new keys"
        if isinstance(starts, (int, Integral, torch.SymInt)):
            if not 0 <= starts <= room:
                _refuse(f"{rule}, but is {starts}")
            starts = torch.full((batch,), starts, dtype=torch.int32, device=k_cache.device)
        check_indices("cache_seqlens", starts, k_cache, (batch,))
        require((starts >= 0) & (starts <= room), starts, rule)
        ends = starts if k is None else starts + k.size(1)
        if cache_leftpad is not None:
            check_indices("cache_leftpad", cache_leftpad, k_cache, (batch,))
            within = (cache_leftpad >= 0) & (cache_leftpad <= ends)
            require(within, cache_leftpad, "cache_leftpad must lie within each entry's keys")

        if k is not None and v is not None:
            _check_before_writing(q, k_cache, v_cache, k, v, slopes, options)
            if rotary_cos is not None and rotary_sin is not None:
                rotary = rotary_cos, rotary_sin, rotary_interleaved
                sides = (window_size,) * 2 if isinstance(window_size, int) else tuple(window_size)
                is_banded = causal or sides != (-1, -1)
                k = _rotate(k, _positions(starts, k.size(1)), *rotary)
                q = _rotate(q, _positions(starts, q.size(1) if is_banded else 1), *rotary)
            with _writable(k_cache, v_cache):
                _append(k_cache, v_cache, k, v, starts, table)

        picks_entries = cache_batch_idx is not None and cache_leftpad is None
        if block_table is not None or (picks_entries and k_cache.numel() > 0):
            out, lse = paged(
                q.flatten(0, 1),
                k_cache,
                v_cache,
                _offsets(q),
                (q.size(1), capacity),
                ends,
                table,
                slopes,
                options,
            )
            out, lse = _unflatten(out, lse, q)
        else:
            entries = (
                slice(batch) if cache_batch_idx is None else _clamped(cache_batch_idx, k_cache)
            )
            caches = k_cache[entries], v_cache[entries]
            out, lse = _attend(q, *caches, cache_leftpad, ends, slopes, options)
        out, lse = out.contiguous(), lse.contiguous()

    if learned and torch.is_grad_enabled():
        out, lse = _NoBackward.apply(out, lse, *learned)
    return (out, lse) if return_softmax_lse else out


class _NoBackward(torch.autograd.Function):
    """flash-attn runs outside `no_grad` too, so only a backward is refused."""

    @staticmethod
    def forward(context: Any, out: Tensor, lse: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return out.clone(), lse.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("sdpa_ext: flash_attn_with_kvcache is for inference only")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"sdpa_ext.flash_attn: {reason}")


def _table_of(
    k_cache: Tensor, v_cache: Tensor, batch: int, block_table: Tensor | None, entries: Tensor | None
) -> Tensor:
    """A cache without a table is seen as one page for each of its entries."""
    if block_table is not None:
        check_cache(k_cache, v_cache, block_table, batch)
        return block_table
    if v_cache.shape[:2] != k_cache.shape[:2]:
        refuse_shape("v_cache", v_cache, f"{tuple(k_cache.shape[:2])} in its first two dims")
    if len(k_cache) < (batch if entries is None else min(batch, 1)):
        refuse_shape("k_cache", k_cache, f"large enough for a batch of {batch}")
    if entries is None:
        return torch.arange(batch, device=k_cache.device).unsqueeze(1)
    check_indices("cache_batch_idx", entries, k_cache, (batch,))
    inside = _clamped(entries, k_cache) == entries
    require(inside, entries, "cache_batch_idx must name entries of the cache")
    return entries.unsqueeze(1)


def _clamped(indices: Tensor, tensor: Tensor) -> Tensor:
    return indices.clamp(0, len(tensor) - 1)


def _positions(starts: Tensor, count: int) -> Tensor:
    return starts.unsqueeze(1) + torch.arange(count, device=starts.device)


def _check_before_writing(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    options: dict[str, Any],
) -> None:
    """A call that is refused leaves the caches as they were."""
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = (len(q), k.size(1), *cache.shape[2:])
        if new.shape != shape or new.dtype != cache.dtype:
            refuse_shape(name, new, f"{cache.dtype} of shape {shape}")
    tensors = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "alibi_slopes": slopes}
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != q.device:
            _refuse(f"{name} must be on the device of q, {q.device}, but is on {tensor.device}")
    if slopes is not None:
        slopes = (slopes if slopes.dim() == 1 else slopes[0]).to("meta")
    # An empty batch, so that a FLOP counter sees no work.
    q, k, v = (autocast(x[:0]).to("meta").transpose(1, 2) for x in (q, k, v))
    attention(q, k, v, alibi_slopes=slopes, **options)


def _rotate(rows: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if cos.dim() != 2 or len(cos) == 0 or 2 * cos.size(1) > rows.size(3):
        refuse_shape("rotary_cos", cos, f"(positions, at most {rows.size(3) // 2})")
    if sin.shape != cos.shape:
        refuse_shape("rotary_sin", sin, f"{tuple(cos.shape)}, as rotary_cos is")
    if not (cos.is_floating_point() and sin.is_floating_point()):
        _refuse(f"rotary_cos and rotary_sin must be floats, but are {cos.dtype} and {sin.dtype}")
    if cos.device != rows.device or sin.device != rows.device:
        _refuse(f"rotary_cos and rotary_sin must be on the device of q, {rows.device}")
    require(positions < len(cos), positions, "rotary_cos must have a row for every position")
    pairs, wide = cos.size(1), torch.promote_types(rows.dtype, torch.float32)
    cos, sin = (x[_clamped(positions, x)].unsqueeze(2).to(wide) for x in (cos, sin))
    shape, dim = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = rows[..., : 2 * pairs].unflatten(-1, shape).unbind(dim)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], dim)
    rows = rows.clone()  # The CPU's autocast refuses `cat` in its other 16-bit dtype.
    rows[..., : 2 * pairs] = turned.flatten(-2)
    return rows


def _writable(*caches: Tensor) -> contextlib.AbstractContextManager:
    """Outside inference mode, PyTorch writes to a tensor that was made in it, and then raises."""
    if not torch.compiler.is_compiling() and any(x.is_inference() for x in caches):
        return torch.inference_mode()
    return contextlib.nullcontext()


def _append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, starts: Tensor, table: Tensor
) -> None:
    """Where no check could raise, a token with no place in the cache is dropped."""
    used_pages(table, starts + k.size(1), k_cache)
    page_size = k_cache.size(1)
    if 0 in (k.size(0), k.size(1), table.size(1), page_size):
        return
    positions = _positions(starts, k.size(1))
    inside = positions.clamp(0, table.size(1) * page_size - 1)
    listed = table.gather(1, inside // page_size)
    pages = _clamped(listed, k_cache)
    fits = ((inside == positions) & (pages == listed)).flatten()
    # A dropped token repeats the write of one that fits. If none does, nothing changes.
    tokens = torch.arange(len(fits), device=fits.device).where(fits, fits.int().argmax())
    places = pages.flatten()[tokens], (inside % page_size).flatten()[tokens]
    for cache, new in ((k_cache, k), (v_cache, v)):
        cache[places] = new.flatten(0, 1)[tokens].where(fits.any(), cache[places])


def _offsets(rows: Tensor) -> Tensor:
    return torch.arange(len(rows) + 1, device=rows.device) * rows.size(1)


def _unflatten(out: Tensor, lse: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pads: Tensor | None,
    ends: Tensor,
    slopes: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """On caches that have an entry for each query, in order."""
    if slopes is not None and slopes.dim() == 2:
        parts = []
        for index in range(len(q)):
            one = slice(index, index + 1)
            own_pads = None if pads is None else pads[one]
            parts.append(
                _attend(q[one], k[one], v[one], own_pads, ends[one], slopes[index], options)
            )
        outs, lses = zip(*parts, strict=True)
        return torch.cat(outs), torch.cat(lses)

    options = options | {"alibi_slopes": slopes, "return_lse": True}
    if pads is None:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = attention(q, k, v, key_lengths=ends, **options)
        return out.transpose(1, 2), lse

    # As a ragged batch, in which each sequence runs on to the next one's first key.
    capacity = k.size(1)
    pads = pads.clamp(0, capacity)
    out, lse = varlen_attention(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        _offsets(q),
        _offsets(k) + torch.nn.functional.pad(pads, (0, 1)),
        q.size(1),
        2 * capacity,
        key_lengths=ends.clamp(max=capacity) - pads,
        **options,
    )
    return _unflatten(out, lse, q)
