"""FlashAttention-3 and 4 as contenders. Neither is a dependency."""

import importlib
import site
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import FP32, Case
from benchmarks.inputs import Inputs, document_offsets, window_width
from benchmarks.results import FA3


def load(path: Path) -> None:
    """Takes a library that holds FlashAttention-3's ops, or a folder of packages."""
    if path.is_dir():
        site.addsitedir(str(path))
    else:
        torch.ops.load_library(str(path))


def fa3_ops() -> Any:
    if not hasattr(torch.ops.flash_attn_3, "fwd"):
        importlib.import_module("flash_attn_interface")
    return torch.ops.flash_attn_3


def serves(case: Case) -> bool:
    """Their causality is at the lower right, and they take no mask as a tensor."""
    unaligned = case.causal and case.key_length != case.shape[2]
    has_mask = case.mask is not None and not case.mask_as_option
    return not (unaligned or has_mask or case.dtype == FP32 or case.dropout or case.alibi)


class _Fa3(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: dict[str, Any],
        repeats: bool,
    ) -> Tensor:
        # As its own functions do: only decoding lets it split the keys.
        splits = int(any(context.needs_input_grad))
        out, lse, *_ = fa3_ops().fwd(query, key, value, num_splits=splits, **options)
        context.save_for_backward(query, key, value, out, lse)
        context.options = options | {"deterministic": repeats}
        return out

    @staticmethod
    def backward(context: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors
        gradients = [torch.empty_like(x) for x in saved[:3]]
        fa3_ops().bwd(grad_out, *saved, *gradients, **context.options)
        return *gradients, None, None


def forward(name: str, case: Case, inputs: Inputs) -> Callable[[], Tensor]:
    causal = case.causal or case.mask in ("window", "documents")
    left = window_width(case.key_length, case.window) - 1 if case.mask == "window" else None
    options: dict[str, Any] = {
        "softmax_scale": case.shape[3] ** -0.5,
        "softcap": case.softcap or 0.0,
    }
    ragged = case.mask in ("documents", "two_way_documents")
    if ragged:
        offsets, longest = document_offsets(case, inputs.query.device)
        options.update(cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        options.update(max_seqlen_q=longest, max_seqlen_k=longest)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        latent = {}
        if case.value_in_key:  # The query's part that meets the value goes apart.
            dims = value.size(-1)
            latent = {"q_v" if name == FA3 else "qv": query[..., :dims]}
            query, key = query[..., dims:], key[..., dims:]
        if name == FA3:
            own = {"is_causal": causal, "window_size_left": -1 if left is None else left}
            return _Fa3.apply(query, key, value, options | own | latent, case.deterministic)
        cute = importlib.import_module("flash_attn.cute")
        return (cute.flash_attn_varlen_func if ragged else cute.flash_attn_func)(
            query,
            key,
            value,
            causal=causal,
            window_size=(None, None) if left is None else (left, 0),
            deterministic=case.deterministic,
            **options | latent,
        )[0]

    def call() -> Tensor:
        rows = [x.transpose(1, 2) for x in (inputs.query, inputs.key, inputs.value)]
        if ragged:
            return attend(*(x.squeeze(0) for x in rows)).unsqueeze(0).transpose(1, 2)
        return attend(*rows).transpose(1, 2)

    return call
