"""`attn_implementation="sdpa_ext"` for Hugging Face transformers, an optional dependency."""

import functools
import math
from typing import Any

import torch

import sdpa_ext

__all__ = ["register"]

_NAME = "sdpa_ext"

# Models whose sliding layers give their window to the attention function. Some others rely on the
# mask alone, so any model not named here keeps its window in the mask.
_MODELS_PASSING_WINDOWS = frozenset(
    {"gemma2", "gemma3_text", "gpt_oss", "mistral", "mixtral", "qwen2", "qwen3"}
)

# Arguments of a few models that change the result, and that the kernels have no option for.
_UNSUPPORTED_ARGUMENTS = ("block_indices", "sinks")


def register() -> None:
    """Lets a transformers model be loaded with `attn_implementation="sdpa_ext"`.

    Its grouped heads, sliding window, softcap and sinks then go straight to the kernels.
    Calling this again does nothing.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    except ImportError as error:
        raise ImportError(
            "sdpa_ext.transformers.register() needs Hugging Face transformers 5 or newer: "
            "pip install --upgrade transformers"
        ) from error

    if _NAME in AttentionInterface():
        return
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    _admit_models_without_sdpa(PreTrainedModel)


def _admit_models_without_sdpa(base: Any) -> None:
    """transformers takes any name that contains "sdpa" for PyTorch's function, and refuses it to
    models with a softcap or sinks. Those that call a registered attention function are let in.
    """
    choose = base.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_or_admit(model: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == _NAME and model._supports_attention_backend:
            return _NAME
        return choose(model, requested_attention, *args, **kwargs)

    base.get_correct_attn_implementation = choose_or_admit


def _passes_window(config: Any) -> bool:
    return getattr(config, "model_type", None) in _MODELS_PASSING_WINDOWS


def _mask(*args: Any, **kwargs: Any) -> torch.Tensor | None:
    """A bool mask that holds the whole pattern, or None where causality and a window say it all."""
    from transformers.masking_utils import sdpa_mask

    if kwargs.get("allow_is_causal_skip", True) and _passes_window(kwargs.get("config")):
        kwargs["local_size"] = None  # Its only use is to insist on a mask.
    mask: torch.Tensor | None = sdpa_mask(*args, **kwargs)
    return mask


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Returns the output as (batch, queries, heads, dim), and no attention weights."""
    for name in _UNSUPPORTED_ARGUMENTS:
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f"{type(module).__name__} passes `{name}` to its attention function, which "
                f'attn_implementation="{_NAME}" does not support; use "eager"'
            )

    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    is_causal = bool(is_causal) and attention_mask is None
    windowed = is_causal and _passes_window(getattr(module, "config", None))
    out = sdpa_ext.attention(
        query,
        key,
        value,
        _add_bias(attention_mask, position_bias),
        dropout,
        is_causal,
        scale=scaling,
        enable_gqa=True,
        # With no mask, one query follows its keys, and several start an empty cache, which may be
        # preallocated and so longer than they are.
        alignment="lower_right" if query.size(2) == 1 else "upper_left",
        window_size=(sliding_window - 1 if windowed and sliding_window else -1, -1),
        softcap=softcap,
        sinks=s_aux,
    )
    return out.transpose(1, 2).contiguous(), None


def _add_bias(mask: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
