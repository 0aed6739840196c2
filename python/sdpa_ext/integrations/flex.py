"""Serves PyTorch's flex_attention, eager and compiled, through the higher-order op behind it.

Above autograd, the op is exchanged for ours, so the compiler never meets it. The device keys catch
the calls that skip autograd, as in inference mode.
"""

import contextlib
import functools
import math
import threading
import warnings
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch._higher_order_ops.flat_apply import flat_apply
from torch._higher_order_ops.flex_attention import flex_attention as higher_order_op
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import flex_attention as stock

from .. import _C, _record, _setting
from ..flex import block_mask
from ..flex.attention import DIRECT, attend
from ..flex.lowering import needs_float64
from ..flex.program import Unsupported
from ..flex.tracing import Mod, Trace
from .routes import replace

# Each key that we take, and the alias under which PyTorch's own kernel for it stands.
_KEYS = {
    **dict.fromkeys((DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA), DispatchKey.Autograd),
    **dict.fromkeys((DispatchKey.CPU, DispatchKey.CUDA), DispatchKey.CompositeExplicitAutograd),
}
_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_SERVED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_stock_validate_device = stock._validate_device
_holders = 0
_warned: set[str] = set()
_in_stock = threading.local()


def install(undo: contextlib.ExitStack) -> None:
    replace(undo, stock, "_validate_device", _validate_device)
    _hold()
    undo.callback(_release)


@functools.cache
def install_for_good() -> None:
    """For compiled calls of `sdpa_ext.flex_attention`. Others still follow the switch."""
    _hold()


def _hold() -> None:
    global _holders
    if _holders == 0:
        if taken := _KEYS.keys() & higher_order_op.py_kernels.keys():
            raise RuntimeError(f"another library serves flex_attention at {taken}")
        for key, alias in _KEYS.items():
            higher_order_op.py_impl(key)(functools.partial(_kernel, alias))
    _holders += 1


def _release() -> None:
    global _holders
    _holders -= 1
    if _holders == 0:
        for key in _KEYS:
            del higher_order_op.py_kernels[key]
        higher_order_op._dispatch_cache.clear()


def _validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
    """PyTorch refuses a backward on the CPU, where we have one."""
    if not (query.device.type == "cpu" and _setting.current.strict):
        _stock_validate_device(query, key, value)


@torch._disable_dynamo  # After a graph break, Dynamo would compile it.
def _kernel(alias: DispatchKey, *arguments: Any, **keywords: Any) -> Any:
    was_in_stock = getattr(_in_stock, "now", False)
    if not was_in_stock and (results := _serve(*arguments, **keywords)) is not None:
        return results
    _in_stock.now = True  # PyTorch's autograd kernel calls the op again.
    try:
        return higher_order_op.py_kernels[alias](*arguments, **keywords)
    finally:
        _in_stock.now = was_in_stock


def _serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    mask: tuple[Any, ...],
    scale: float | Tensor,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: tuple[Any, ...] = (),
    mask_mod_other_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor] | None:
    """None if the call stays with PyTorch."""
    direct = DIRECT in kernel_options
    extras = score_mod_other_buffers, mask_mod_other_buffers
    if not direct and (reason := _why_kept(query, key, value, kernel_options, *extras)):
        _record.add(query, key.size(-2), "flex_attention", reason=reason)
        return None
    blocks = block_mask.read(mask)
    scale = scale if isinstance(scale, Tensor) else float(scale)
    try:
        trace = Trace(_traceable(score_mod), _traceable(blocks.mask_mod), query, *extras, scale)
    except Exception as error:
        # A stand-in can fail in more ways than by Unsupported. If the mod is at fault, PyTorch
        # will say so.
        if kernel_options.get(DIRECT):
            raise
        message = str(error) if isinstance(error, Unsupported) else f"sdpa_ext: {error!r} in a mod"
        if message not in _warned:
            _warned.add(message)
            warnings.warn(f"{message}. PyTorch keeps such calls.", stacklevel=1)
        _record.add(query, key.size(-2), "flex_attention", reason=message)
        return None
    if not direct and query.dtype != torch.float64 and needs_float64(tuple(trace.steps)):
        reason = "a mod computes in float64, which the kernels would round to float32"
        _record.add(query, key.size(-2), "flex_attention", reason=reason)
        return None

    return_max = kernel_options.get("OUTPUT_MAX", False)
    out, lse, max_scores = attend(query, key, value, trace, blocks, return_max)
    to_base_2 = 1 / math.log(2)
    return out, lse * to_base_2, max_scores * to_base_2 if return_max else max_scores


class _Exported(torch.fx.Interpreter):
    """Runs an exported mod, whose lookups are calls of ModIndex that only real tensors can pass."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is flat_apply and isinstance(args[2], str) and args[2].endswith(".ModIndex"):
            return args[3][args[4:]]
        return super().call_function(target, args, kwargs)


def _traceable(mod: Any) -> Mod | None:
    if isinstance(mod, torch.fx.GraphModule) and mod.graph.find_nodes(
        op="call_function", target=flat_apply
    ):
        interpreter = _Exported(mod)
        interpreter.extra_traceback = False
        return interpreter.run
    return mod


def _why_kept(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_options: dict[str, Any],
    score_extras: tuple[Any, ...],
    mask_extras: tuple[Any, ...],
) -> str | None:
    setting = _setting.current
    if not setting.on:
        return "the switch is off"
    tensors = [x for x in (query, key, value, *score_extras, *mask_extras) if isinstance(x, Tensor)]
    if any(type(tensor) not in _PLAIN for tensor in tensors):
        return "it has a tensor subclass"
    if query.dtype not in _SERVED or not query.dtype == key.dtype == value.dtype:
        return "query, key and value do not share one of the dtypes that sdpa_ext serves"
    if stock._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG:
        return "FlexAttention's debug flag asks for mods to run on real tensors"
    # With "FLASH", newer releases expect the LSE in another base.
    backend = kernel_options.get("BACKEND", "AUTO")
    if backend == "FLASH" or not (backend == "AUTO" or setting.strict or setting.override):
        return f"kernel_options asks for the backend {backend}"
    if setting.strict:
        return None

    on_hopper = query.is_cuda and torch.cuda.get_device_capability(query.device) == (9, 0)
    fits = query.dtype.itemsize == 2 and query.size(-1) <= 256 and value.size(-1) <= 256
    if not (on_hopper and fits and _C.build_info()["flash"]):
        return "the flash kernels need sm_90, 16 bits and head dims up to 256"
    traced = isinstance(query, FakeTensor | FunctionalTensor)
    if traced and statically_known_true(query.size(-2) < 128):
        return "compiled, it has a decoding kernel for so few queries"
    learns = any(isinstance(each, Tensor) and each.requires_grad for each in score_extras)
    if learns and torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are on, and a captured tensor needs a gradient"
    return None
