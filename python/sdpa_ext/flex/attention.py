"""flex_attention, with PyTorch's signature."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from .. import _C, _setting
from .._autocast import autocast
from .._trace_time import at_trace_time, is_exporting
from . import block_mask as block_masks
from .block_mask import NO_BLOCKS, Blocks
from .tracing import Mod, Trace

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

FLEX_FORWARD = torch.ops.sdpa_ext._flex_forward.default
_USUAL_SCALES = (float, type(None))

# Among the kernel options of PyTorch's higher-order op, marks a call as ours whatever the switch.
# Its value says whether a mod that we cannot compile raises. In an exported program it must not,
# since export rewrites the mod in operations that its author did not choose.
DIRECT = "SDPA_EXT"


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """PyTorch's `flex_attention` on sdpa_ext's kernels, whether or not they are enabled.

    It needs no `torch.compile`, and works under it.

    Args:
        score_mod: `(score, batch, head, query, key) -> score`. Tensors that it captures get
            gradients.
        block_mask: from PyTorch's `create_block_mask` or `BlockMask.from_kv_blocks`.
        scale: a number, or a tensor of one element, which gets a gradient.
        kernel_options: PyTorch's are accepted. They tune its own kernels, and have no effect here.
        return_aux: asks for each row's log-sum-exp, which is differentiable, and its largest score.

    Returns:
        The output; `(output, lse)` with `return_lse`; `(output, AuxOutput)` with `return_aux`.

    Raises:
        NotImplementedError: a mod cannot be compiled. It names the mod and the operation.
    """
    _check(query, key, value, score_mod, block_mask, scale, enable_gqa)
    if return_aux is not None:
        if not hasattr(return_aux, "max_scores"):
            raise _wrong_type("return_aux", "an AuxRequest", return_aux)
        if return_lse:
            raise ValueError("sdpa_ext: give return_lse or return_aux, but not both")
    if kernel_options is not None:
        if not isinstance(kernel_options, Mapping):
            raise _wrong_type("kernel_options", "a dict", kernel_options)
        _check_options(kernel_options.get("BACKEND", "AUTO"), *kernel_options)
    return_max = return_aux is not None and bool(return_aux.max_scores)

    if torch.compiler.is_dynamo_compiling():
        out, lse, max_scores = _by_dynamo(
            query, key, value, score_mod, block_mask, scale, return_max
        )
    else:
        if torch._C._is_any_autocast_enabled():
            query, key, value = map(autocast, (query, key, value))
        blocks = NO_BLOCKS if block_mask is None else block_masks.read(block_mask)
        trace = Trace(score_mod, blocks.mask_mod, query, scale=scale)
        out, lse, max_scores = attend(query, key, value, trace, blocks, return_max)

    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse if return_aux.lse else None, max_scores if return_max else None)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    trace: Trace,
    blocks: Blocks,
    return_max: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the LSE and the largest scores."""
    arguments = (
        query,
        key,
        value,
        trace.program,
        trace.captured,
        trace.integers,
        trace.reals,
        blocks.lists,
        blocks.query_block,
        blocks.key_block,
        trace.scale,
        "efficient" if _setting.current.backend == "efficient" else "flash",
        return_max,
    )
    tensors = (query, key, value, *trace.captured, *blocks.lists)
    if not has_torch_function(tensors) and type(trace.scale) in _USUAL_SCALES:
        return _C.flex_forward(*arguments)
    out, lse, _, max_scores = FLEX_FORWARD(*arguments)
    return out, lse, max_scores


def _wrong_type(name: str, wanted: str, given: Any) -> TypeError:
    return TypeError(f"sdpa_ext: {name} must be {wanted}, but is a {type(given).__name__}")


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: Any,
    enable_gqa: bool,
) -> None:
    """What the op does not check itself."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise _wrong_type(name, "a tensor", tensor)
    if score_mod is not None and not callable(score_mod):
        raise _wrong_type("score_mod", "a function", score_mod)
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise ValueError(f"sdpa_ext: scale must be one number, but has shape {tuple(scale.shape)}")
    queries, keys, values = query.shape, key.shape, value.shape
    if not len(queries) == len(keys) == len(values) == 4:
        raise ValueError(
            f"sdpa_ext: query, key and value must have 4 dims, but have shapes {tuple(queries)}, "
            f"{tuple(keys)} and {tuple(values)}"
        )
    for name, heads in (("key", keys[1]), ("value", values[1])):
        if heads != queries[1] and not (enable_gqa and heads and queries[1] % heads == 0):
            raise ValueError(
                f"sdpa_ext: {name} has {heads} heads, which must be the query's {queries[1]}, or "
                "divide them when enable_gqa is True"
            )
    if block_mask is not None:
        if not hasattr(block_mask, "kv_indices"):
            raise _wrong_type("block_mask", "a BlockMask", block_mask)
        block_masks.check_lengths(block_mask, queries[2], keys[2])


@at_trace_time
def _check_options(backend: str, *names: str) -> bool:
    options, backends = _known_options()
    if backend not in backends:
        raise ValueError(f"sdpa_ext: BACKEND must be one of {backends}, but is {backend!r}")
    for name in names:
        if str(name).removeprefix("fwd_").removeprefix("bwd_") not in options:
            raise ValueError(f"sdpa_ext: {name!r} is not one of FlexAttention's kernel_options")
    return True


@functools.cache
def _known_options() -> tuple[set[str], tuple[str, ...]]:
    """The options' names, and the values of BACKEND."""
    from torch.nn.attention.flex_attention import FlexKernelOptions, _Backend

    return {*FlexKernelOptions.__annotations__, "SPLIT_KV"}, get_args(_Backend)


def _by_dynamo(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None,
    block_mask: Any,
    scale: Any,
    return_max: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Dynamo knows how to capture the mods of PyTorch's op, and our route takes it from there."""
    from torch.nn.attention import flex_attention as stock

    _serve_higher_order_op()
    if block_mask is None:
        block_mask = stock._create_empty_block_mask(query, key)
    if scale is None:
        torch._dynamo.mark_static(query, -1)
        scale = 1 / math.sqrt(max(query.size(-1), 1))
    options = {DIRECT: not is_exporting(), "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": return_max}
    out, lse, max_scores = stock.flex_attention_hop(
        query,
        key,
        value,
        stock._identity if score_mod is None else score_mod,
        block_mask.as_tuple(),
        scale,
        options,
    )
    return out, lse * math.log(2), max_scores * math.log(2)


@at_trace_time
def _serve_higher_order_op() -> bool:
    from ..integrations import flex

    flex.install_for_good()
    return True
