"""The float64 check that precedes every timing."""

import math

import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from sdpa_ext._measure import relative_error

SCORES_AT_ONCE = 1 << 26


class Reference:
    """Float64 results for the first and last KV heads, over all batch entries and rows."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        batch, heads, queries, head_dim = case.shape
        device = inputs.query.device
        self.group = heads // case.key_heads
        self.kv_heads = torch.tensor(sorted({0, case.key_heads - 1}), device=device)
        members = torch.arange(self.group, device=device)
        self.heads = (self.kv_heads[:, None] * self.group + members).flatten()

        def leaf(name: str) -> Tensor:
            tensor = getattr(inputs, name)
            sample = self.sample(name, tensor.detach())
            if sample.is_floating_point():
                sample = sample.double().requires_grad_(tensor.requires_grad)
            return sample

        names = ["query", "key", "value"] + ["mask"] * (inputs.mask is not None)
        leaves = {name: leaf(name) for name in names}
        positions = torch.arange(max(queries, case.key_length), device=device)
        rows_at_once = max(SCORES_AT_ONCE // (batch * len(self.heads) * case.key_length), 1)
        outs = []
        for start in range(0, queries, rows_at_once):
            rows = slice(start, min(start + rows_at_once, queries))
            key, value = (leaves[name].repeat_interleave(self.group, 1) for name in names[1:3])
            scores = (leaves["query"][:, :, rows] / math.sqrt(head_dim)) @ key.mT
            if (mask := leaves.get("mask")) is not None:
                mask = mask[:, :, rows] if mask.shape[2] > 1 else mask
                scores = (
                    scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
                )
            if case.causal:
                scores = scores.where(
                    positions[: case.key_length] <= positions[rows, None], -math.inf
                )
            out = scores.softmax(-1) @ value
            if inputs.grad_out is not None:
                out.backward(self.sample("out", inputs.grad_out[:, :, rows]).double())
            outs.append(out.detach())
        self.expected = {"out": torch.cat(outs, 2)}
        self.expected |= {name: x.grad for name, x in leaves.items() if x.grad is not None}

    def sample(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.shape[1] == 1:
            return tensor
        return tensor.index_select(1, self.kv_heads if name in ("key", "value") else self.heads)

    def errors(self, results: dict[str, Tensor]) -> dict[str, float]:
        """Each result's relative L2 error; infinite if it is not finite, in any head."""
        return {
            name: relative_error(self.sample(name, results[name]), expected)
            if results[name].isfinite().all()
            else math.inf
            for name, expected in self.expected.items()
        }
