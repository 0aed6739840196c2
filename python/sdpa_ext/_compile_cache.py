"""Keeps torch.compile from reusing a graph that was traced under another setting of the switch.

PyTorch picks the attention backend while it traces, and neither Dynamo's guards nor the keys of
the disk cache know of that choice.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.compiler.config
from torch.overrides import TorchFunctionMode

_OUR_TAG = re.compile(r"<sdpa_ext [^>]*>")
_dynamo_was_used = False


def set_tag(setting: str) -> None:
    """Makes `setting` a part of the disk cache's keys, beside any tag of the user's."""

    def retagged(tag: str) -> str:
        return f"{_OUR_TAG.sub('', tag)}<sdpa_ext {setting}>"

    config: Any = torch.compiler.config
    config.cache_key_tag = retagged(config.cache_key_tag)
    # Newer releases keep an assigned value per thread, and other threads see these.
    entry = config._config["cache_key_tag"]
    for fallback in ("default", "env_value_default"):
        if isinstance(getattr(entry, fallback), str):
            setattr(entry, fallback, retagged(getattr(entry, fallback)))


def forget_compiled_graphs() -> None:
    if _has_compiled():
        torch.compiler.reset()


@contextlib.contextmanager
def separate_graphs(setting: str) -> Iterator[None]:
    """Gives the block compiled graphs of its own, which the next block like it reuses.

    Dynamo guards on the types of the active function modes. A mode slows every eager call, so a
    process goes without one until it has compiled something.
    """
    if _has_compiled():
        with _mode_for(setting)():
            yield
    else:
        try:
            yield
        finally:
            forget_compiled_graphs()


def _has_compiled() -> bool:
    global _dynamo_was_used
    frames = sys.modules.get("torch._dynamo.convert_frame")
    _dynamo_was_used |= frames is not None and bool(frames.input_codes.seen)
    return _dynamo_was_used


@functools.cache
def _mode_for(setting: str) -> type[TorchFunctionMode]:
    class SwitchMode(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return func(*args, **(kwargs or {}))

    return SwitchMode
