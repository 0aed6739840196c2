"""Attention over a union of key shards, from the attention over each."""

from collections.abc import Sequence

import torch
from torch import Tensor


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combine the results of the same queries attending to disjoint shards of the keys.

    Args:
        outs: Each shard's output, ``(..., L, Dv)``.
        lses: Each shard's LSE, ``(..., L)``. Transpose those of ``varlen_attention``.

    Returns:
        The output and the LSE over all the keys, both differentiable. A shard adds nothing to a
        row whose LSE it gives as -inf, and a row that no shard sees has output 0 and LSE -inf.

    A row masked throughout with ``finfo.min`` loses its weights in an fp32 LSE, so its shards
    count equally whatever their lengths. Mask with ``False`` or -inf instead.
    """
    _check_shards(outs, lses)
    dtype = torch.promote_types(torch.promote_types(outs[0].dtype, lses[0].dtype), torch.float32)
    shard_lses = torch.stack(tuple(lses)).to(dtype)

    shift = shard_lses.detach().amax(0)
    unseen = shift == -torch.inf
    weights = (shard_lses - shift.masked_fill(unseen, 0)).exp()
    total = weights.sum(0).masked_fill(unseen, 1)
    lse = (shift + total.log()).masked_fill(unseen, -torch.inf)

    shares = (weights / total).unsqueeze(-1)
    hidden = (shard_lses == -torch.inf).unsqueeze(-1)
    out = shares[0] * outs[0].masked_fill(hidden[0], 0)
    for shard in range(1, len(outs)):
        out = out.addcmul(shares[shard], outs[shard].masked_fill(hidden[shard], 0))
    return out.to(outs[0].dtype), lse.to(lses[0].dtype)


def _check_shards(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            "merge: outs and lses must hold one tensor for each of at least one shard, "
            f"but hold {len(outs)} and {len(lses)}"
        )
    for name, tensors in (("outs", outs), ("lses", lses)):
        for shard, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
                given = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise TypeError(
                    f"merge: {name}[{shard}] must be a floating-point tensor, but is {given}"
                )
            shape = outs[0].shape if name == "outs" else outs[0].shape[:-1]
            for quality, expected, found in (
                ("shape", tuple(shape), tuple(tensor.shape)),
                ("dtype", tensors[0].dtype, tensor.dtype),
                ("device", outs[0].device, tensor.device),
            ):
                if found != expected:
                    raise ValueError(
                        f"merge: {name}[{shard}] must have {quality} {expected}, but has {found}"
                    )
