"""Continuous batching, behind transformers' `generate_batch`.

Its cache hands a layer the keys of all the requests, packed, so a step is one ragged call.
"""

import functools
import sys
from typing import Any

from torch import Tensor

import sdpa_ext

from .deferred import when_imported
from .transformers_admission import NAME, refuse_argument

_API = "transformers.generation.continuous_batching.continuous_api"


def keep_our_name() -> None:
    """The manager would change the model to another attention function, or refuse ours."""

    def wrap() -> None:
        manager = sys.modules[_API].ContinuousBatchingManager
        switch = getattr(manager, "switch_to_cb_friendly_attn", None)
        if switch is None:
            return

        @functools.wraps(switch)
        def switch_others(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            if model.config._attn_implementation != NAME:
                switch(self, model, *args, **kwargs)

        manager.switch_to_cb_friendly_attn = switch_others

    when_imported(_API, wrap)


def take_step(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Removes and returns the arguments that describe a step of continuous batching, if any do."""
    if all(arguments.get(name) is None for name in ("read_index", "block_table")):
        return None
    names = (
        "block_table cache logits_indices logits_processor_args max_seqlen_k max_seqlen_q "
        "read_index write_index"
    )
    return {name: arguments.pop(name) for name in names.split() if name in arguments}


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    """The layer's kind gives its window, as it does for the cache: the model's mask has no past."""
    if step.get("block_table") is not None:
        refuse_argument(module, "block_table")
    kind, left = _kind_of_layer(module)
    if (cache := step.get("cache")) is not None:  # Older versions leave the update to us.
        indices = step["read_index"], step["write_index"]
        key, value = cache.update(key, value, module.layer_idx, *indices)
    else:
        key, value = (x.squeeze(0).transpose(0, 1) for x in (key, value))

    def own(*names: str) -> Any:
        given = next((step[name] for name in names if step.get(name) is not None), None)
        if given is None:
            refuse_argument(module, "read_index", " outside continuous batching")
        return given[kind] if isinstance(given, dict) else given

    out = sdpa_ext.varlen_attention(
        query.squeeze(0).transpose(0, 1),
        key,
        value,
        own("cu_seq_lens_q"),
        own("cu_seq_lens_k"),
        own("max_length_q", "max_seqlen_q"),
        own("max_length_k", "max_seqlen_k"),
        is_causal=True,
        alignment="lower_right",
        window_size=(left, 0),
        **options,
    )
    return out.unsqueeze(0).contiguous()


def _kind_of_layer(module: Any) -> tuple[str, int]:
    """Its name in transformers, and how many earlier keys a query sees."""
    window = getattr(module.config, "sliding_window", None)
    kinds = getattr(module.config, "layer_types", None)
    kind = kinds[module.layer_idx] if kinds else "sliding_attention" if window else "full_attention"
    if kind == "sliding_attention" and window:
        return kind, window - 1
    if kind != "full_attention":
        refuse_argument(module, "read_index", f" in a layer of {kind}")
    return kind, -1
