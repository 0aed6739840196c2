"""The process-wide switch that sends PyTorch's attention calls to sdpa_ext."""

import contextlib
from collections.abc import Iterator

from . import _C, _compile_cache, _setting
from ._attention import Backend, check_backend
from ._setting import OFF, Setting
from .integrations import routes

# Even when off: PyTorch's own sdpa_kernel can select us.
_compile_cache.set_tag(str(OFF))


def enable(
    backend: Backend = "auto",
    strict: bool = False,
    *,
    override: bool = False,
    batch_invariant: bool = False,
) -> None:
    """Sends F.scaled_dot_product_attention and PyTorch's other attention calls to sdpa_ext.

    The switch holds in every thread.

    Args:
        backend: "flash" for speed, or "efficient" for least memory and bitwise repeatability.
            "auto" is "flash", but leaves to PyTorch the calls that it does as well.
        strict: run every call here, or raise the reason why one cannot be.
        override: also take the calls inside PyTorch's own `sdpa_kernel` blocks, if they allow any
            fused backend.
        batch_invariant: make each row's output and LSE depend on its own query, keys and options
            alone, bit for bit, in direct calls too. It implies `strict`. It is fast only on
            Hopper in 16 bits.
    """
    _switch_for_good(_checked(backend, strict, override, batch_invariant))


def disable() -> None:
    """Gives every attention call back to PyTorch, and undoes all that `enable` did."""
    _switch_for_good(OFF)


def is_enabled() -> bool:
    """Whether the switch is on, by `enable` or inside `sdpa_kernel`."""
    return _setting.current.on


@contextlib.contextmanager
def sdpa_kernel(
    backend: Backend = "auto",
    strict: bool = False,
    *,
    override: bool = False,
    batch_invariant: bool = False,
) -> Iterator[None]:
    """`enable` for the length of a block. It nests, and restores the setting that it found."""
    previous, setting = _setting.current, _checked(backend, strict, override, batch_invariant)
    try:
        _compile_cache.separate_graphs()
        _apply(setting)
        yield
    finally:
        _compile_cache.separate_graphs()
        _apply(previous)


def _checked(backend: Backend, strict: bool, override: bool, batch_invariant: bool) -> Setting:
    check_backend(backend)
    if failure := _C.chooser_failure():
        raise RuntimeError(
            f"sdpa_ext cannot serve F.scaled_dot_product_attention: {failure}. "
            "sdpa_ext.attention and the ops still work."
        )
    return Setting(
        True, backend, bool(strict or batch_invariant), bool(override), bool(batch_invariant)
    )


def _switch_for_good(setting: Setting) -> None:
    if setting != _setting.current:
        _compile_cache.forget_compiled_graphs()
        _apply(setting)


def _apply(setting: Setting) -> None:
    _C.set_switch(*setting)
    _compile_cache.set_tag(str(setting))
    _setting.current = setting
    routes.follow_switch()
