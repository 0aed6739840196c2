"""From flash-attn's layouts and options to sdpa_ext's calls."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._attention import attention, varlen_attention
from .._index_checks import check_bound, check_indices, count_sequences, read_bound, require
from .._paged import check_cache

DENSE = ("batch", "length", "heads", "dim")
RAGGED = ("total length", "heads", "dim")


def options_of(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    deterministic: bool,
    return_attn_probs: bool,
) -> dict[str, Any]:
    if return_attn_probs:
        raise NotImplementedError(
            "sdpa_ext.flash_attn does not support return_attn_probs; "
            "sdpa_ext.attention returns the log-sum-exp with return_lse=True"
        )
    return {
        "dropout_p": dropout_p,
        "is_causal": causal,
        "scale": softmax_scale,
        "enable_gqa": True,
        "alignment": "lower_right",
        "window_size": window_size,
        "softcap": softcap or None,
        "deterministic": deterministic,
    }


def refuse_shape(name: str, tensor: Tensor, expected: str) -> NoReturn:
    raise ValueError(
        f"sdpa_ext.flash_attn: {name} must be {expected}, but is {tuple(tensor.shape)}"
    )


def unpack(name: str, packed: Tensor, layout: tuple[str, ...]) -> tuple[Tensor, ...]:
    """The name has a letter for each tensor that is packed."""
    if packed.dim() != len(layout) + 1 or packed.size(-3) != len(name):
        refuse_shape(name, packed, f"({', '.join(layout[:-2])}, {len(name)}, heads, dim)")
    return packed.unbind(-3)


def check_ranks(q: Tensor, k: Tensor, v: Tensor, layout: tuple[str, ...]) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != len(layout):
            refuse_shape(name, tensor, f"({', '.join(layout)})")


def check_offsets(offsets_q: Tensor, offsets_k: Tensor, k: Tensor) -> None:
    shape = (count_sequences("cu_seqlens_q", offsets_q) + 1,)
    check_indices("cu_seqlens_q", offsets_q, k, shape)
    check_indices("cu_seqlens_k", offsets_k, k, shape)


def lengths_in_pages(offsets_q: Tensor, offsets_k: Tensor, k: Tensor) -> Tensor:
    check_offsets(offsets_q, offsets_k, k)
    lengths = offsets_k.diff()
    require(lengths >= 0, offsets_k, "no entry of cu_seqlens_k may exceed the next")
    return lengths


def simplest_slopes(slopes: Tensor | None, batch: int, heads: int) -> Tensor | None:
    """(heads,), which the kernels take, unless the batch's entries may differ."""
    if slopes is None or slopes.shape == (heads,):
        return slopes
    if slopes.shape != (batch, heads):
        refuse_shape("alibi_slopes", slopes, f"({heads},) or ({batch}, {heads})")
    if batch == 0:
        return None
    return slopes[0] if batch == 1 or slopes.stride(0) == 0 else slopes


def dense(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, options: dict[str, Any]
) -> Tensor:
    check_ranks(q, k, v, DENSE)
    batch, _, heads, _ = q.shape
    for name, tensor in (("k", k), ("v", v)):
        if tensor.size(0) != batch:
            refuse_shape(name, tensor, f"a batch of {batch}, as q is")
    slopes = simplest_slopes(slopes, batch, heads)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if slopes is None or slopes.dim() == 1:
        out = attention(q, k, v, alibi_slopes=slopes, **options)
    else:
        for name, tensor in (("k", k), ("v", v)):
            if tensor.size(1) and heads % tensor.size(1):
                refuse_shape(
                    name, tensor.transpose(1, 2), f"(batch, length, a divisor of {heads}, dim)"
                )
        # One entry with all the batch's heads, in which each group still meets its own keys.
        q, k, v = (x.flatten(0, 1).unsqueeze(0) for x in (q, k, v))
        out = attention(q, k, v, alibi_slopes=slopes.flatten(), **options)
        out = out.squeeze(0).unflatten(0, (batch, heads))
    return out.transpose(1, 2).contiguous()


def ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: tuple[Tensor, Tensor, int, int],
    slopes: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    check_ranks(q, k, v, RAGGED)
    offsets_q, offsets_k, longest_q, longest_k = sequences
    check_offsets(offsets_q, offsets_k, k)
    slopes = simplest_slopes(slopes, offsets_q.numel() - 1, q.size(1))
    if slopes is None or slopes.dim() == 1:
        return varlen_attention(q, k, v, *sequences, alibi_slopes=slopes, **options).contiguous()

    # One call for each sequence. Splitting, unlike slicing, builds each gradient once.
    if len(v) != len(k):
        refuse_shape("v", v, f"{len(k)} long, as k is")
    before, *queries, after = q.split(_pieces(len(q), "q", offsets_q, longest_q))
    of_keys = _pieces(len(k), "k", offsets_k, longest_k)
    keys, values = (x.split(of_keys)[1:-1] for x in (k, v))
    outs = [
        dense(query[None], key[None], value[None], own_slopes, options).squeeze(0)
        for query, key, value, own_slopes in zip(queries, keys, values, slopes, strict=True)
    ]
    first, last = (outs[0].new_zeros(len(x), *outs[0].shape[1:]) for x in (before, after))
    return torch.cat([first, *outs, last])


def _pieces(rows: int, side: str, offsets: Tensor, longest: int | Tensor) -> list[int]:
    """How many rows lie before the first sequence, in each sequence, and after the last."""
    edges = [0, *offsets.tolist(), rows]
    lengths = [end - start for start, end in zip(edges, edges[1:], strict=False)]
    if min(lengths) < 0:
        raise ValueError(
            f"sdpa_ext.flash_attn: cu_seqlens_{side} must rise, from 0 or more to at most {rows}"
        )
    bound = read_bound(longest)
    check_bound(f"max_seqlen_{side}", bound)
    if (length := max(lengths[1:-1])) > bound:
        raise ValueError(
            f"sdpa_ext.flash_attn: max_seqlen_{side} is {bound}, but a sequence is {length} long"
        )
    return lengths


def paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    offsets: Tensor,
    longest: tuple[int, int],
    lengths: Tensor,
    block_table: Tensor,
    slopes: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of packed queries."""

    def attend(first: int, end: int | None, own_slopes: Tensor | None) -> tuple[Tensor, Tensor]:
        return varlen_attention(
            q,
            k_cache,
            v_cache,
            offsets[first : end and end + 1],
            None,
            *longest,
            key_lengths=lengths[first:end],
            block_table=block_table[first:end],
            alibi_slopes=own_slopes,
            return_lse=True,
            **options,
        )

    if q.dim() != len(RAGGED):
        refuse_shape("q", q, f"({', '.join(RAGGED)})")
    slopes = simplest_slopes(slopes, offsets.numel() - 1, q.size(1))
    if slopes is None or slopes.dim() == 1:
        return attend(0, None, slopes)

    # One call for each sequence, in which the others' rows are 0 and their LSE -inf.
    check_cache(k_cache, v_cache, block_table, len(slopes))
    out, lse = attend(0, 1, slopes[0])
    for index in range(1, len(slopes)):
        own_out, own_lse = attend(index, index + 1, slopes[index])
        out, lse = out + own_out, lse.maximum(own_lse)
    return out, lse
