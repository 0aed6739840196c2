"""Takes F.scaled_dot_product_attention before PyTorch makes a bool mask additive, or chooses."""

import contextlib

import torch

from .. import _C
from .routes import forget_dispatch


def install(undo: contextlib.ExitStack) -> None:
    forget_dispatch(undo, torch.ops.aten.scaled_dot_product_attention.default)
    undo.callback(_C.route_sdpa().remove)
