"""Paged KV caches. The CUDA kernels read the pages in place; elsewhere they are gathered first."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._index_checks import (
    can_be_read,
    check_bound,
    check_indices,
    check_type,
    count_sequences,
    is_transformed,
    require,
)
from ._trace_time import is_exporting


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    block_table: Tensor,
    max_q: int,
    max_k: int,
    *,
    key_lengths: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. `options` are those of the op `varlen_attention`."""
    _check_inference(query, key, value, options.get("sinks"))
    if key_lengths is None:
        raise ValueError("sdpa_ext: block_table needs key_lengths, the keys that each sequence has")
    sequences = count_sequences("cu_seq_q", cu_seq_q)
    check_cache(key, value, block_table, sequences)
    check_indices("key_lengths", key_lengths, key, (sequences,))
    check_bound("max_k", max_k)

    ops = torch.ops.sdpa_ext
    if _reads_in_place(key, value):
        op, places = ops._paged_attention.default, block_table
        if torch.is_autocast_enabled("cuda") and query.dtype != torch.float64:
            query = query.to(key.dtype)
    else:
        op = ops.varlen_attention.default
        key, value, places, max_k = _gather_pages(key, value, max_k, key_lengths, block_table)
    return op(query, key, value, cu_seq_q, places, max_q, max_k, key_lengths=key_lengths, **options)


def _reads_in_place(key: Tensor, value: Tensor) -> bool:
    """The op for that has no rule for transforms or tangents, and no place in a saved program."""
    if not key.is_cuda or is_exporting() or is_transformed():
        return False
    if forward_ad._current_level >= 0:
        return False
    # Autocast must not cast a whole cache.
    uncast = key.dtype == value.dtype == torch.get_autocast_dtype("cuda")
    return uncast or not torch.is_autocast_enabled("cuda")


def _gather_pages(
    key: Tensor, value: Tensor, max_k: int, key_lengths: Tensor, block_table: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The keys and values packed, their offsets, and the room that each sequence has there."""
    sequences, page_size = block_table.size(0), key.size(1)
    table = used_pages(block_table, key_lengths, key)
    within = (key_lengths >= 0) & (key_lengths.long() <= max_k)
    require(within, key_lengths, "key_lengths must be at least 0 and at most max_k")

    if can_be_read(key_lengths) and sequences > 0:
        max_k = int(key_lengths.max())
    table = table[:, : (max_k - 1) // page_size + 1]
    room = table.size(1) * page_size
    key, value = (cache.index_select(0, table.flatten()).flatten(0, 1) for cache in (key, value))
    return key, value, torch.arange(sequences + 1, device=key.device) * room, room


def used_pages(block_table: Tensor, lengths: Tensor, cache: Tensor) -> Tensor:
    """The table, with every entry inside the cache. Only those below a length are checked."""
    pages, page_size = cache.shape[:2]
    starts = torch.arange(block_table.size(1), device=block_table.device) * page_size
    require(
        lengths <= block_table.size(1) * page_size,
        lengths,
        "each sequence's keys must fit the pages of its row of block_table",
    )
    inside = block_table.clamp(0, pages - 1)
    require(
        (inside == block_table) | (starts >= lengths.unsqueeze(1)),
        block_table,
        "each entry of block_table that is in use must be a page of the cache",
    )
    return inside


def check_cache(key: Tensor, value: Tensor, block_table: Tensor, sequences: int) -> None:
    for name, cache in (("key", key), ("value", value)):
        if cache.dim() != 4 or cache.size(0) == 0 or cache.size(1) == 0:
            raise ValueError(
                f"sdpa_ext: with block_table, {name} must have shape (pages, page size, heads, "
                f"head dim) and room for a token, but has {tuple(cache.shape)}"
            )
    if value.shape[:2] != key.shape[:2]:
        raise ValueError(
            f"sdpa_ext: value must have the key's pages and page size, {tuple(key.shape[:2])}, "
            f"but has {tuple(value.shape[:2])}"
        )
    check_type("block_table", block_table)
    if block_table.dim() != 2:
        raise ValueError(
            "sdpa_ext: block_table must have shape (sequences, most pages), "
            f"but has {tuple(block_table.shape)}"
        )
    check_indices("block_table", block_table, key, (sequences, block_table.size(1)))


def _check_inference(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise RuntimeError(
            "sdpa_ext: a paged cache (block_table) is for inference only, but an input requires a "
            "gradient; call it under torch.no_grad() or torch.inference_mode()"
        )
