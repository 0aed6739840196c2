"""Functions that torch.compile calls while it traces, and does not trace into."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def at_trace_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@at_trace_time
def is_exporting() -> bool:
    return torch.compiler.is_exporting()  # Traced by PyTorch 2.11's Dynamo, it is always True.
