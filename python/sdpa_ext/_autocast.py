"""Autocast, for the inputs of calls that the dispatcher does not cast."""

import torch
from torch import Tensor

from ._trace_time import at_trace_time


def autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if tensor.dtype == torch.float64 or not tensor.is_floating_point():
        return tensor
    enabled = _has_autocast(device) and torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if enabled else tensor


@at_trace_time
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)
