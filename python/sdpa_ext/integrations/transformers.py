"""The attention function for Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

import sdpa_ext

from .._index_checks import check_indices, count_sequences, require_unread
from . import transformers_batching
from .transformers_admission import (
    NAME,
    check_spare_arguments,
    refuse_argument,
    take_over_admission,
)
from .transformers_mask import contents_of, make_mask
from .transformers_pattern import Pattern


def register() -> None:
    if NAME in AttentionInterface():
        return
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, make_mask)
    take_over_admission()
    transformers_batching.keep_our_name()


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    deterministic: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | Tensor | None = None,
    max_length_k: int | Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Returns the output as (batch, queries, heads, dim), and no attention weights."""
    step = transformers_batching.take_step(kwargs)
    check_spare_arguments(module, kwargs)
    if indices is not None and not hasattr(module, "indexer"):
        refuse_argument(module, "indices", " without an indexer")
    options: dict[str, Any] = {
        "dropout_p": dropout,
        "scale": scaling,
        "enable_gqa": True,
        "softcap": softcap,
        "sinks": s_aux,
        "deterministic": bool(deterministic),
    }
    if step is not None:
        # The step says all that a mask from `make_mask` does, but not what a layer adds to it.
        own_mask = attention_mask if _is_layers_own(attention_mask) else None
        unserved = {"attention_mask": own_mask, "indices": indices, "position_bias": position_bias}
        for name, given in unserved.items():
            if given is not None:
                refuse_argument(module, name, " in continuous batching")
        step.update(cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k)
        step.update(max_length_q=max_length_q, max_length_k=max_length_k)
        return transformers_batching.attend(module, query, key, value, step, options), None

    queries, keys = query.size(2), key.size(2)
    if attention_mask is None:
        pattern, mask = _pattern_of_layer(module, queries, is_causal, sliding_window), None
    else:
        pattern, mask = _read_mask(attention_mask)
    if indices is not None:
        mask = _restrict(mask, _selected_keys(indices, keys))
    if position_bias is not None:
        mask = _add_bias(mask, position_bias)
    options.update(
        is_causal=pattern.is_causal, alignment=pattern.alignment, window_size=pattern.window_size
    )

    offsets_q = offsets_k = pattern.offsets
    longest_q = longest_k = pattern.longest
    # The offsets describe text, but also reach the vision and audio towers of some models.
    if (cu_seq_lens_q is not None or cu_seq_lens_k is not None) and _reads_text(module):
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise ValueError("sdpa_ext: give both cu_seq_lens_q and cu_seq_lens_k, or neither")
        if queries != keys:
            refuse_argument(module, "cu_seq_lens_q", f" with {queries} queries and {keys} keys")
        sequences = count_sequences("cu_seq_lens_q", cu_seq_lens_q)
        offsets_q = _checked_offsets("cu_seq_lens_q", cu_seq_lens_q, sequences, query)
        offsets_k = _checked_offsets("cu_seq_lens_k", cu_seq_lens_k, sequences, query)
        # A mask's diagonal is its row's, and the ragged kernel's is each sequence's own.
        has_diagonal = pattern.is_causal or getattr(module, "is_causal", False) or sliding_window
        if has_diagonal and cu_seq_lens_q.is_cpu and cu_seq_lens_k.is_cpu:
            rule = "in a causal or windowed layer, cu_seq_lens_k must equal cu_seq_lens_q"
            require_unread(cu_seq_lens_q == cu_seq_lens_k, rule)
        # Reading a tensor would synchronise in every layer, and the row's length is a bound too.
        longest_q = max_length_q if isinstance(max_length_q, int) else queries
        longest_k = max_length_k if isinstance(max_length_k, int) else keys

    if offsets_q is not None and offsets_k is not None:
        if mask is None:
            q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
            out = sdpa_ext.varlen_attention(
                q, k, v, offsets_q, offsets_k, longest_q, longest_k, **options
            )
            return out.unflatten(0, (query.size(0), queries)).contiguous(), None
        mask = _restrict(mask, _same_document(offsets_q, offsets_k, query.size(0), queries))
    elif pattern.documents is not None:
        mask = _restrict(
            mask, Pattern(documents=pattern.documents).as_mask(queries, keys, query.device)
        )
    out = sdpa_ext.attention(query, key, value, mask, **options)
    return out.transpose(1, 2).contiguous(), None


def _pattern_of_layer(
    module: torch.nn.Module, queries: int, is_causal: bool | None, sliding_window: int | None
) -> Pattern:
    """With no mask, a layer is causal only if it says so: it may be a decoder's, called alone."""
    if not (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        return Pattern()
    return Pattern(
        is_causal=True,
        window_size=(sliding_window - 1 if sliding_window else -1, -1),
        # One query follows its keys. Several start an empty cache, which may be longer.
        alignment="lower_right" if queries == 1 else "upper_left",
    )


def _read_mask(mask: Tensor) -> tuple[Pattern, Tensor | None]:
    """The mask as options, and a tensor for what they cannot say."""
    contents = contents_of(mask)
    if contents is None:
        return Pattern(), mask
    if contents.is_needed_whole():
        return Pattern(), contents.built
    if not torch.compiler.is_compiling():
        contents.attended = True
    return contents.pattern, contents.allowed


def _is_layers_own(mask: Tensor | None) -> bool:
    return mask is not None and mask.is_floating_point() and contents_of(mask) is None


def _checked_offsets(name: str, offsets: Tensor, sequences: int, query: Tensor) -> Tensor:
    """On the query's device. The kernel would give 0 for a row that they leave out."""
    check_indices(name, offsets, offsets, (sequences + 1,))  # They may be on any device.
    if offsets.is_cpu:
        starts = torch.arange(query.size(0), device=offsets.device) * query.size(2)
        rule = (
            f"{name} must rise through the flattened batch, stay inside it, and start a sequence "
            "at each row"
        )
        begun = (starts.unsqueeze(1) == offsets[:-1]).any(1)
        inside = (offsets >= 0) & (offsets <= query.size(0) * query.size(2))
        require_unread(begun.all() & inside.all() & (offsets.diff() >= 0).all(), rule)
    # A copy to the host that does not block could be read before it is done.
    return offsets.to(query.device, non_blocking=not query.is_cpu)


def _reads_text(module: torch.nn.Module) -> bool:
    return not hasattr(module, "config") or hasattr(module.config, "vocab_size")


def _selected_keys(indices: Tensor, keys: int) -> Tensor:
    """Sparse attention lists each query's keys, as (B, L, k) or (B, H, L, k); -1 is none."""
    indices = indices.long() if indices.dim() == 4 else indices.long().unsqueeze(1)
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys)
    selected = indices.new_zeros((*indices.shape[:3], keys + 1), dtype=torch.bool)
    return selected.scatter_(-1, columns, True)[..., :keys]


def _same_document(offsets_q: Tensor, offsets_k: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=offsets_q.device).view(batch, 1, length)
    of_query, of_key = (torch.bucketize(tokens, x, right=True) for x in (offsets_q, offsets_k))
    return of_query[..., None] == of_key[..., None, :]


def _restrict(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    if mask.dtype == torch.bool:
        return mask & visible
    return torch.where(visible, mask, torch.finfo(mask.dtype).min)


def _add_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
