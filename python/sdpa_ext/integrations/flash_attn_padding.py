"""The functions of `flash_attn.bert_padding`, which move between padded and packed batches."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at `indices`, and the input for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows: `values` at `indices`, and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of (batch, length, ...) at which either (batch, length) mask is nonzero.

    Returns:
        The tokens, their indices in the flattened batch, the sequences' offsets, the longest
        sequence's length, and how many tokens of each `attention_mask` alone selects.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input`, without its last result, for rows that each hold several sequences.

    A row of `attention_mask_in_length` lists its sequences' lengths, and is filled up with zeros.
    """
    lengths = attention_mask_in_length
    totals, room = lengths.sum(1, keepdim=True), lengths.size(1)
    if ((lengths < 0) | (totals > room)).any():
        raise ValueError(
            "sdpa_ext.flash_attn: the lengths in a row of attention_mask_in_length must be at "
            f"least 0, and add up to at most the row's {room} tokens"
        )
    kept = torch.arange(room, device=lengths.device) < totals
    return _pack(hidden_states, kept, lengths[lengths != 0])


def _pack(tokens: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if tokens.shape[:2] != kept.shape:
        raise ValueError(
            f"sdpa_ext.flash_attn: the mask must be {tuple(tokens.shape[:2])}, the batch and "
            f"length of hidden_states, but is {tuple(kept.shape)}"
        )
    indices = kept.flatten().nonzero().flatten()
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(F.pad(lengths, (1, 0)).max())
    return index_first_axis(tokens.flatten(0, 1), indices), indices, offsets, longest
