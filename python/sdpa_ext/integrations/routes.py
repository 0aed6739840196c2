"""The routes from PyTorch's other entry points to our kernels, which stand while the switch is on.

A route is a module beside this one, named in `_ROUTES`. Its `install(undo)` puts it in place, and
gives `undo` what removes it. For each call it asks `takes`, and leaves the others to PyTorch.
"""

import contextlib
import functools
import importlib
from typing import Any

from torch import Tensor

from .. import _C, _record, _setting
from .deferred import when_imported

# A route, and the module of PyTorch's that a program must have imported to need it.
_ROUTES = {
    "causal_bias": "torch.nn.attention.bias",
    "dtensor": "torch.distributed.tensor",
    "flex": "torch.nn.attention.flex_attention",
    "jagged": "torch.nested._internal.ops",
    "multi_head": "torch",
    "sdpa": "torch",
    "varlen": "torch.nn.attention.varlen",
}

_needed: list[str] = []
_installed: dict[str, contextlib.ExitStack] = {}


def follow_switch() -> None:
    """Installs or removes the routes, as the present setting asks."""
    if _setting.current.on:
        _watch_imports()
        for route in _needed:
            _install(route)
    else:
        while _installed:
            _installed.popitem()[1].close()


def takes(
    entry: str,
    query: Tensor,
    value: Tensor,
    *,
    stock_is_fused: bool = True,
    obstacle: str | None = None,
    row_dim: int = -2,
    recorded: bool = True,
) -> bool:
    """Whether a call to `entry` is ours. If not, the report says why.

    Args:
        stock_is_fused: whether PyTorch would run a fused kernel, which "auto" may prefer.
        obstacle: why the route cannot serve this call. It is an error under `strict=True`.
        row_dim: the dim of `value` that counts the keys.
        recorded: False if the same call will be asked about again.
    """
    reason = _C.why_kept(query, value, stock_is_fused)
    if reason is None and obstacle is not None and _setting.current.strict:
        raise RuntimeError(f"sdpa_ext cannot serve this call to {entry}, because {obstacle}")
    reason = reason or obstacle
    if reason is not None and recorded:
        _record.add(query, value.size(row_dim), entry, reason=reason)
    return reason is None


def replace(undo: contextlib.ExitStack, owner: object, name: str, replacement: Any) -> None:
    """Replaces an attribute of a module or class until `undo` closes."""
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, replacement)


def forget_dispatch(undo: contextlib.ExitStack, op: Any) -> None:
    """Call before changing an op's kernels, as the compiler remembers which one it found."""
    op._dispatch_cache.clear()
    undo.callback(op._dispatch_cache.clear)


@functools.cache
def _watch_imports() -> None:
    for route, name in _ROUTES.items():
        when_imported(name, functools.partial(_on_import, route))


def _on_import(route: str) -> None:
    _needed.append(route)
    if _setting.current.on:
        _install(route)


def _install(route: str) -> None:
    if route in _installed:
        return
    # A route leans on private interfaces. If those have moved, it alone stays off.
    try:
        with contextlib.ExitStack() as undo:
            importlib.import_module(f".{route}", __package__).install(undo)
            _installed[route] = undo.pop_all()
    except (AttributeError, ImportError, LookupError, RuntimeError) as error:
        _record.broken_routes[route] = f"{type(error).__name__}: {error}".partition("\n")[0]
    else:
        _record.broken_routes.pop(route, None)
