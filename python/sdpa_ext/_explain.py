"""Which kernel a call runs, and why."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._attention import Backend, check_backend


@dataclass(frozen=True)
class Explanation:
    kernel: str
    """The forward's kernel: "flash", "efficient", "decode" or "portable"."""

    reason: str

    copies: tuple[str, ...]
    """Each tensor that the call copies or enlarges, as "name: cause"."""

    def __str__(self) -> str:
        copies = [f"  {copy}" for copy in self.copies]
        heading = "copies:" if copies else "copies: none"
        return "\n".join([f"kernel: {self.kernel}", f"reason: {self.reason}", heading, *copies])


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: bool = False,
    backend: Backend = "auto",
    **options: Any,
) -> Explanation:
    """What `attention` would do with the same arguments. Runs no attention kernel."""
    check_backend(backend)
    kernel, reason, copies = torch.ops.sdpa_ext._explain.default(
        query, key, value, attn_mask, dropout_p, is_causal, backend=backend, **options
    )
    if attn_mask is not None and attn_mask.requires_grad and _is_expanded(attn_mask):
        copies.append(
            "attn_mask: it is read in place, but its gradient must have the expanded shape; "
            "pass it unexpanded"
        )
    return Explanation(kernel, reason, tuple(copies))


def _is_expanded(tensor: Tensor) -> bool:
    return any(tensor.size(dim) > 1 and tensor.stride(dim) == 0 for dim in range(tensor.dim()))
