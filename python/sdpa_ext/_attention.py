"""The ops as functions that return the LSE only on request."""

from typing import Any, Literal

import torch
from torch import Tensor

from . import _paged
from ._index_checks import read_bound
from ._trace_time import at_trace_time

Backend = Literal["auto", "flash", "efficient"]
Alignment = Literal["upper_left", "lower_right"]

UNDERSTOOD_MASKS: list[type] = [Tensor]


def check_backend(backend: str) -> None:
    if backend not in ("auto", "flash", "efficient"):
        raise ValueError(
            f"sdpa_ext: backend must be 'auto', 'flash' or 'efficient', but got {backend!r}"
        )


def check_mask_class(mask: Any) -> None:
    if not _is_understood(type(mask)):
        raise TypeError(
            f"sdpa_ext: attn_mask is a {type(mask).__name__}, which overrides __torch_function__ "
            "and so may not hold the mask's values; pass a plain tensor"
        )


@at_trace_time
def _is_understood(mask_class: type) -> bool:
    """A subclass with its own `__torch_function__` may mean something other than what it stores."""
    for cls in mask_class.__mro__:
        # One with its own `__torch_dispatch__` is given our op, and answers for itself.
        if cls in UNDERSTOOD_MASKS or "__torch_dispatch__" in vars(cls):
            break
        if "__torch_function__" in vars(cls):
            return vars(cls)["__torch_function__"] is torch._C._disabled_torch_function_impl
    return True


def _refuse_learned(scale: Any, softcap: Any) -> None:
    """The ops would take such a tensor's value, and give it no gradient."""
    for name, given in (("scale", scale), ("softcap", softcap)):
        if isinstance(given, Tensor) and given.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"sdpa_ext: {name} has no gradient, but requires one; use flex_attention, "
                "or multiply the query by a learned scale"
            )


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    alignment: Alignment = "upper_left",
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
    deterministic: bool = False,
) -> Any:
    """F.scaled_dot_product_attention on sdpa_ext's kernels, whether or not they are enabled.

    Args:
        alignment: whether the diagonal of `is_causal`, the window and ALiBi starts at the first
            query and key, or ends at the last.
        window_size: how many keys a query sees to the left and right of its diagonal; -1 is all.
        softcap: scaled scores become `softcap * tanh(score / softcap)`, before any bias.
        alibi_slopes: (H,). Each score loses its head's slope times its distance from the diagonal.
        sinks: (H,). One more logit in each softmax, with no value. The LSE includes it.
        key_lengths: (B,) integers. Keys past a batch entry's length have no effect.
        return_lse: also return each row's log-sum-exp, of shape (B, H, L).
        backend: "flash" for speed, "efficient" for least memory and bitwise repeatability.
        deterministic: make this call's backward repeat bit for bit, on either backend.

    Returns:
        The output, or `(output, lse)`. Both are differentiable.
    """
    check_backend(backend)
    _refuse_learned(scale, softcap)
    if attn_mask is not None and type(attn_mask) is not Tensor:
        check_mask_class(attn_mask)
    ops = torch.ops.sdpa_ext
    op = ops.efficient_attention if backend == "efficient" else ops.flash_attention
    out, lse = op.default(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        alignment=alignment,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        key_lengths=key_lengths,
        deterministic=deterministic,
    )
    return (out, lse) if return_lse else out


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int | Tensor,
    max_k: int | Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    alignment: Alignment = "upper_left",
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
    block_table: Tensor | None = None,
    deterministic: bool = False,
) -> Any:
    """Attention within each of several sequences packed as (total length, H, D).

    Sequence `i` has the queries from `cu_seq_q[i]` to `cu_seq_q[i + 1]`, and its keys likewise.
    `max_q` and `max_k` bound the sequences' lengths. The options are those of `attention`, and the
    LSE has shape (H, total queries).

    With `block_table`, of shape (sequences, most pages), `key` and `value` are caches of shape
    (pages, page size, KV heads, D). Sequence `i` has the first `key_lengths[i]` keys of the pages
    in row `i`, and `cu_seq_k` is None. Such a call has no gradient.
    """
    check_backend(backend)
    _refuse_learned(scale, softcap)
    max_q, max_k = read_bound(max_q), read_bound(max_k)
    places = cu_seq_k if block_table is None else block_table
    if places is None or (cu_seq_k is not None and block_table is not None):
        raise ValueError("sdpa_ext: give either cu_seq_k or block_table, and None for the other")
    attend = torch.ops.sdpa_ext.varlen_attention.default if block_table is None else _paged.attend
    out, lse = attend(
        query,
        key,
        value,
        cu_seq_q,
        places,
        max_q,
        max_k,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        alignment=alignment,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        key_lengths=key_lengths,
        backend=backend,
        deterministic=deterministic,
    )
    return (out, lse) if return_lse else out
