"""The mask that a transformers model is given: the one it is written for, but built on demand.

Some models slice their mask, extend it or add to it. Most only hand it to the attention function,
which can then use its description and do without the L×S tensor. So no model is trusted to say
again, by its layers' attributes or arguments, what its mask says.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel, masking_utils

from .. import _C
from .._index_checks import is_transformed
from .transformers_pattern import Pattern, find_pattern


@dataclasses.dataclass
class Contents:
    pattern: Pattern
    allowed: Tensor | None = None  # The whole mask as bools, if no pattern describes it.
    built: Tensor | None = None  # What the model has been shown.
    attended: bool = False
    # Hooks on saved tensors may have read it first, to give a checkpoint's second run a plain copy.
    may_be_copied: bool = False

    def is_needed_whole(self) -> bool:
        """A mere read, unlike an edit, must not change the call, which a checkpoint may repeat."""
        if self.built is None:
            return False
        if self.may_be_copied or torch.compiler.is_compiling():
            return True
        return self.built.is_inference() or self.built._version > 0

    def to(self, device: torch.device) -> "Contents":
        fields, allowed = tree_map_only(
            Tensor, lambda x: x.to(device), (vars(self.pattern), self.allowed)
        )
        return Contents(Pattern(**fields), allowed)


class LazyMask(Tensor):
    """Has a mask's shape, dtype and device, and becomes that mask when an operation reads it."""

    contents: Contents
    filler: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.untyped_storage and args[0].contents.built is None:
            return args[0].filler.untyped_storage()  # Offloading hooks ask for its address.
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (
            func in _MOVES
            and isinstance(mask := args[0], cls)
            and not mask.contents.is_needed_whole()
        ):
            # generate, FSDP and device maps pass every input through these.
            probe = torch.empty(0, dtype=mask.dtype, device=mask.device)
            moved = func(probe, *tree_map_only(cls, _build, args[1:]), **kwargs)
            if moved is probe:
                return mask
            if moved.dtype == mask.dtype:
                return _lazy(moved.new_zeros(()), mask.shape, mask.contents.to(moved.device))
        args, kwargs = tree_map_only(cls, _build, (args, kwargs))
        return func(*args, **kwargs)


# What models, checkpoints and torch.compile ask of a tensor without reading it.
_PROPERTIES = (
    "_base device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_mkldnn is_nested "
    "is_quantized is_sparse layout ndim requires_grad shape"
)
_METHODS = (
    "__len__ _is_view dim element_size get_device is_complex is_conj is_floating_point "
    "is_inference is_neg numel size storage_offset stride untyped_storage"
)
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
)
_MOVES = (Tensor.to, Tensor.contiguous)
_READ_UNBUILT = (
    "sdpa_ext: the attention mask is built when an operation reads it, but torch.tensor, "
    "as_tensor, asarray, new_tensor and C++ extensions read it unseen; give them mask.clone()"
)


def _lazy(filler: Tensor, shape: Sequence[int], contents: Contents) -> LazyMask:
    stored = torch.empty_like(filler)
    mask = stored.expand(shape).as_subclass(LazyMask)
    mask.contents, mask.filler = contents, filler
    if not torch.compiler.is_compiling():
        for each in (stored, filler):
            each.untyped_storage().sdpa_ext_contents = contents  # type: ignore[attr-defined]
        if not torch.autograd._profiler_enabled():  # It takes every input's address.
            _C.forbid_reads(stored, _READ_UNBUILT)
    return mask


def _build(mask: LazyMask) -> Tensor:
    contents = mask.contents
    if contents.built is None:
        built = contents.allowed
        if built is None:
            built = contents.pattern.as_mask(mask.size(2), mask.size(3), mask.device)
            built = built.expand(mask.shape)
        if mask.dtype != torch.bool:
            zero = torch.zeros((), dtype=mask.dtype, device=mask.device)
            built = torch.where(built, zero, torch.finfo(mask.dtype).min)
        contents.built = built
        if not torch.compiler.is_compiling():
            hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
            contents.may_be_copied = hooks is not None and not contents.attended
            with torch._C.DisableTorchFunctionSubclass():
                mask.data = built  # For an alias that loses the class: see `contents_of`.
    return contents.built


def contents_of(mask: Tensor) -> Contents | None:
    """What a lazy mask holds, or None for any other tensor."""
    if isinstance(mask, LazyMask):
        return mask.contents
    if torch.compiler.is_compiling() or any(mask.stride()) or is_transformed():
        return None
    # Hooks on saved tensors return a checkpoint's inputs as plain tensors on the same storage.
    return getattr(mask.untyped_storage(), "sdpa_ext_contents", None)


def make_mask(**arguments: Any) -> Tensor | None:
    """Takes the arguments of transformers' `sdpa_mask` and `eager_mask`."""
    additive = _takes_additive_mask(type(arguments.get("config")))
    dtype = arguments.get("dtype", torch.float32) if additive else torch.bool
    filler = torch.zeros((), dtype=dtype, device=arguments.get("device", "cpu"))
    no_skip = {**arguments, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    # Of the tracers, only torch.compile's follows a subclass. The others use fake tensors.
    if not torch.compiler.is_dynamo_compiling() and (
        torch.jit.is_tracing() or type(filler) is not Tensor or is_transformed()
    ):
        return (masking_utils.eager_mask if additive else masking_utils.sdpa_mask)(**no_skip)

    if (pattern := find_pattern(**arguments)) is not None:
        contents = Contents(pattern)
    elif additive:
        contents = Contents(Pattern(), masking_utils.sdpa_mask(**no_skip))
    else:
        return masking_utils.sdpa_mask(**no_skip)
    shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
    return _lazy(filler, shape, contents)


@torch.compiler.assume_constant_result
def _takes_additive_mask(config_class: type) -> bool:
    """Models that support "sdpa" are written for its bool mask, and the others for eager's."""
    return _has_model_without_sdpa(config_class)


@functools.cache
def _has_model_without_sdpa(config_class: type) -> bool:
    models: list[Any] = [PreTrainedModel]
    for model in models:
        models += model.__subclasses__()
        own = model.config_class
        if own and model._supports_attention_backend and not model._supports_sdpa:
            parts = getattr(own, "sub_configs", {}).values()
            if own in config_class.__mro__ or config_class in parts:
                return True
    return False
