"""Checks of the offsets, lengths and tables that Python code reads before a call reaches an op."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor


def count_sequences(name: str, offsets: Tensor) -> int:
    check_type(name, offsets)
    if offsets.dim() != 1 or offsets.size(0) == 0:
        raise ValueError(
            f"sdpa_ext: {name} must have shape (sequences + 1,), but has {tuple(offsets.shape)}"
        )
    return offsets.size(0) - 1


def check_indices(name: str, tensor: Tensor, rows: Tensor, shape: tuple[int, ...]) -> None:
    check_type(name, tensor)
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.shape != shape:
        raise ValueError(
            f"sdpa_ext: {name} must be int32 or int64 of shape {shape}, "
            f"but is {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    if tensor.device != rows.device:
        raise ValueError(
            f"sdpa_ext: {name} must be on the keys' device, {rows.device}, "
            f"but is on {tensor.device}"
        )


def read_bound(bound: int | Tensor) -> int:
    return bound.item() if isinstance(bound, Tensor) else bound  # type: ignore[return-value]


def check_bound(name: str, bound: Any) -> None:
    if not isinstance(bound, (int, Integral, torch.SymInt)):
        raise TypeError(f"sdpa_ext: {name} must be an int, but is a {type(bound).__name__}")
    if bound < 0:
        raise ValueError(f"sdpa_ext: {name} must be at least 0, but is {bound}")


def require(holds: Tensor, values: Tensor, rule: str) -> None:
    """Checks values on the CPU. Elsewhere that would synchronise, so callers clamp them too."""
    if not can_be_read(holds):
        require_unread(holds, rule)
    elif not holds.all():
        place = (~holds).nonzero()[0].tolist()
        raise ValueError(f"sdpa_ext: {rule}, but entry {place} is {int(values[tuple(place)])}")


def require_unread(holds: Tensor, rule: str) -> None:
    """`require` as one operation, which every tracer follows. It cannot name the entry."""
    if holds.is_cpu:
        if is_transformed():
            holds = torch.func.debug_unwrap(holds)  # All of vmap's samples at once.
        torch._assert_async(holds.all(), f"sdpa_ext: {rule}")


def is_transformed() -> bool:
    """Under torch.func a tensor has no storage, and its values may differ between samples."""
    return not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active()


def check_type(name: str, given: object) -> None:
    if not isinstance(given, Tensor):
        raise TypeError(f"sdpa_ext: {name} must be a tensor, but is a {type(given).__name__}")


def can_be_read(tensor: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or is_transformed()
    return tensor.is_cpu and type(tensor) is Tensor and not is_traced
