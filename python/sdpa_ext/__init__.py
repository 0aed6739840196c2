"""Attention kernels for PyTorch, as ops and behind F.scaled_dot_product_attention."""

import importlib
from types import ModuleType

from . import _torch_version  # noqa: F401

# isort: split

from . import _C, _overrideable, _vmap, privateuse1  # noqa: F401
from ._attention import attention, varlen_attention
from ._decomposition import decomposition_table
from ._explain import explain
from ._merge import merge
from ._record import record
from ._switch import disable, enable, is_enabled, sdpa_kernel
from .flex import flex_attention
from .integrations.deferred import watch_imports as _watch_imports

_watch_imports()

__version__ = "0.1.0"

__all__ = [
    "attention",
    "decomposition_table",
    "disable",
    "enable",
    "explain",
    "flex_attention",
    "is_enabled",
    "merge",
    "privateuse1",
    "record",
    "sdpa_kernel",
    "varlen_attention",
]


def __getattr__(name: str) -> ModuleType:
    """Imports the modules for other libraries on first use."""
    if name in ("flash_attn", "transformers"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
