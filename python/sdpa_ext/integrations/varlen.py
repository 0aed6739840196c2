"""Serves torch.nn.attention.varlen.varlen_attn, through the custom op behind it."""

import contextlib
import functools
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch._ops import OpOverload

from .. import _paged, _setting
from .._call import FORWARD, Call
from .routes import forget_dispatch, takes

_UNDERSTOOD = {
    *("query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k"),
    *("is_causal", "scale", "window_size", "enable_gqa", "seqused_k", "block_table"),
}


@torch._disable_dynamo
def _kernel(
    op: OpOverload, stock: Any, keys: DispatchKeySet, *arguments: Any, **keywords: Any
) -> Any:
    """`stock` is the op's autograd kernel, or None below autograd, where every kept call goes."""
    names = (each.name for each in op._schema.arguments)
    named = dict(zip(names, arguments, strict=False)) | keywords
    call = {name: given for name, given in named.items() if given is not None}
    unknown = ", ".join(name for name in call if name not in _UNDERSTOOD)
    obstacle = f"sdpa_ext has no option like {unknown}" if unknown else None
    if takes(
        "varlen_attn",
        call["query"],
        call["value"],
        stock_is_fused=call["query"].is_cuda,
        obstacle=obstacle,
        row_dim=0,
        recorded=stock is None,
    ):
        return _attend(call)
    if stock is None:
        return op.redispatch(keys.remove(DispatchKey.BackendSelect), *arguments, **keywords)
    return stock.call_boxed(keys, *arguments, **keywords)


def _attend(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's op ignores autocast, and always allows grouped heads."""
    left, right = call.get("window_size", (-1, -1))
    window = max(left, -1), 0 if call.get("is_causal") else max(right, -1)
    out, lse = (_paged_results if "block_table" in call else _packed_results)(call, window)
    return out, lse, out.new_empty(2, dtype=torch.uint64)  # With no dropout, nothing reads this.


def _paged_results(call: Call, window: tuple[int, int]) -> tuple[Tensor, Tensor]:
    names = "query", "key", "value", "cu_seq_q", "block_table", "max_q", "max_k"
    with torch._C._DisableAutocast():
        return _paged.attend(
            *(call[name] for name in names),
            key_lengths=call.get("seqused_k"),
            scale=call.get("scale"),
            enable_gqa=True,
            alignment="lower_right",
            window_size=window,
            backend=_setting.current.backend,
        )


def _packed_results(call: Call, window: tuple[int, int]) -> tuple[Tensor, Tensor]:
    return FORWARD(
        call["query"],
        call["key"],
        call["value"],
        attn_mask=None,
        alibi_slopes=None,
        sinks=None,
        key_lengths=call.get("seqused_k"),
        cu_seq_q=call["cu_seq_q"],
        cu_seq_k=call.get("cu_seq_k"),
        max_q=call["max_q"],
        max_k=call["max_k"],
        dropout_p=0.0,
        scale=call.get("scale"),
        softcap=0.0,
        window_left=window[0],
        window_right=window[1],
        lower_right=True,
        family=_setting.current.backend,
    )[:2]


def install(undo: contextlib.ExitStack) -> None:
    library = undo.enter_context(torch.library._scoped_library("torch_attn", "IMPL"))
    ops = torch.ops.torch_attn
    op = ops._varlen_attn.default
    forget_dispatch(undo, op)
    kernels: list[tuple[OpOverload, str, Any]] = [
        (op, key, torch.library.get_kernel(op, key)) for key in ("AutogradCPU", "AutogradCUDA")
    ]
    kernels.append((op, "BackendSelect", None))
    if hasattr(ops, "_varlen_attn_out"):  # PyTorch keeps these calls, and the report says so.
        kernels.append((ops._varlen_attn_out.default, "BackendSelect", None))
    for op, key, stock in kernels:
        kernel = functools.partial(_kernel, op, stock)
        library.impl(op, kernel, key, with_keyset=True)
