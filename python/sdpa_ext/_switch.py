"""The process-wide switch that sends F.scaled_dot_product_attention to sdpa_ext."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from . import _C, _compile_cache
from ._attention import Backend, check_backend


class _Setting(NamedTuple):
    on: bool
    backend: Backend = "auto"
    strict: bool = False

    def __str__(self) -> str:
        return f"{self.backend}{' strict' if self.strict else ''}" if self.on else "off"


_OFF = _Setting(on=False)
_current = _OFF
_fastpath_when_off = True
_followers: list[Callable[[bool], None]] = []

# Even when off: PyTorch's own sdpa_kernel can select us.
_compile_cache.set_tag(str(_current))


def enable(backend: Backend = "auto", strict: bool = False) -> None:
    """Sends F.scaled_dot_product_attention to sdpa_ext, in every thread.

    Args:
        backend: "flash" for speed, or "efficient" for least memory and bitwise repeatability.
            "auto" is "flash", but leaves to PyTorch the calls that it does as well.
        strict: run every call here, or raise the reason why one cannot be.
    """
    _switch_for_good(_checked(backend, strict))


def disable() -> None:
    """Gives F.scaled_dot_product_attention back to PyTorch."""
    _switch_for_good(_OFF)


@contextlib.contextmanager
def sdpa_kernel(backend: Backend = "auto", strict: bool = False) -> Iterator[None]:
    """`enable` for the length of a block. It nests, and restores the setting that it found."""
    previous, setting = _current, _checked(backend, strict)
    with contextlib.ExitStack() as stack:
        if setting != previous:
            stack.enter_context(_compile_cache.separate_graphs(str(setting)))
        stack.callback(_leave_block, setting, previous)
        _apply(setting)
        yield


def follow(follower: Callable[[bool], None]) -> None:
    """Tells `follower` whether the switch is on, now and after each change."""
    _followers.append(follower)
    follower(_current.on)


def _leave_block(setting: _Setting, previous: _Setting) -> None:
    if _current != setting:  # The block called enable or disable.
        _compile_cache.forget_compiled_graphs()
    _apply(previous)


def _checked(backend: Backend, strict: bool) -> _Setting:
    check_backend(backend)
    if failure := _C.chooser_failure():
        raise RuntimeError(
            f"sdpa_ext cannot serve F.scaled_dot_product_attention: {failure}. "
            "sdpa_ext.attention and the ops still work."
        )
    return _Setting(True, backend, bool(strict))


def _switch_for_good(setting: _Setting) -> None:
    if setting != _current:
        _compile_cache.forget_compiled_graphs()
        _apply(setting)


def _apply(setting: _Setting) -> None:
    global _current, _fastpath_when_off
    # The inference fast path of PyTorch's transformer layers goes around SDPA.
    if setting.on and not _current.on:
        _fastpath_when_off = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
    elif _current.on and not setting.on:
        torch.backends.mha.set_fastpath_enabled(_fastpath_when_off)
    _C.set_switch(*setting)
    _compile_cache.set_tag(str(setting))
    _current = setting
    for follower in _followers:
        follower(setting.on)
