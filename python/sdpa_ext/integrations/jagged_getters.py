"""Quick answers to what autograd asks of a jagged tensor, some thirty times in a step.

PyTorch gives the same answers, after it has looked the op up and parsed a schema.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.nested._internal.nested_tensor import NestedTensor

from .routes import replace

Function = TypeVar("Function", bound=Callable[..., Any])

# By the op's id, as its hash is computed in Python.
_GETTERS: dict[int, Callable[[NestedTensor], object]] = {
    id(torch.ops.aten.sym_size.default): lambda tensor: tensor._size,
    id(torch.ops.prim.layout.default): lambda tensor: torch.jagged,
    id(torch.ops.aten.values.default): lambda tensor: tensor._values.detach(),
}


def untraced(function: Function) -> Function:
    """Dynamo starts no graph in it or in what it calls. Unlike `disable`, this costs no time."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def install(undo: contextlib.ExitStack) -> None:
    stock = vars(NestedTensor)["__torch_dispatch__"].__func__

    @untraced
    def dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        getter = _GETTERS.get(id(func))
        if getter is None or not args:
            return stock(cls, func, types, args, kwargs)
        return getter(args[0])

    replace(undo, NestedTensor, "__torch_dispatch__", classmethod(dispatch))
