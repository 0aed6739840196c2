"""Serves F.scaled_dot_product_attention on the process's PrivateUse1 device."""

import warnings

from . import _C, _overrideable

__all__ = ["register"]


def register(*, override: bool = False) -> None:
    """Run SDPA on the PrivateUse1 device through this package, for the rest of the process.

    The device comes from a vendor's plug-in; this package never claims or renames it. Calling
    this again does nothing.

    Args:
        override: Replace the plug-in's own choice of SDPA backend. Without it, a plug-in that
            makes one is left alone, with a warning.
    """
    if _C.privateuse1_has_chooser() and not override:
        warnings.warn(
            "the PrivateUse1 device chooses its own SDPA backend, so sdpa_ext was not registered; "
            "pass override=True to replace that choice",
            stacklevel=2,
        )
        return
    _C.register_privateuse1()
    _overrideable.served_keys.add("PrivateUse1")
