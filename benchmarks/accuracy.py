"""The float64 check that precedes every timing."""

import math

import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.inputs import Inputs, alibi_slopes
from benchmarks.results import OURS, Result
from benchmarks.scores import CAPTURED_HEADS, REAL
from sdpa_ext._measure import relative_error

SCORES_AT_ONCE = 1 << 26
# The most that our error may be, as a multiple of the least accurate fused kernel's in PyTorch.
PEER_ERROR_LIMIT = {torch.bfloat16: 1.15, torch.float16: 1.15, torch.float32: 1.5}


def judge_by_peers(result: Result, dtype: torch.dtype) -> None:
    """Marks our measurement as wrong if any of its errors is too far above the peers'."""
    worst = result.worst_error_ratio()
    if worst is not None and result.failure is None and worst[1] > PEER_ERROR_LIMIT[dtype]:
        name, ratio = worst
        result.contenders[OURS].failure = f"wrong: {ratio:.2f} times the peers' error in {name}"


def _grouped_product(rows: Tensor, shared: Tensor) -> Tensor:
    """`rows @ shared`, with no copy of `shared` for each head of a group."""
    stacked = rows.reshape(*shared.shape[:2], -1, rows.size(-1))
    return (stacked @ shared).view(*rows.shape[:-1], -1)


class Reference:
    """Float64 results for the first and last KV heads, over all batch entries and rows."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        batch, heads, queries, head_dim = case.shape
        device = inputs.query.device
        self.group = heads // case.key_heads
        first = range(min(CAPTURED_HEADS, case.key_heads) if case.scores == REAL else 1)
        self.kv_heads = torch.tensor(sorted({*first, case.key_heads - 1}), device=device)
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
        table = inputs.table
        if table is not None:
            table = table.detach().double().requires_grad_()
        entry = torch.arange(batch, device=device).view(-1, 1, 1, 1)
        positions = torch.arange(max(queries, case.key_length), device=device)
        rows_at_once = max(SCORES_AT_ONCE // (batch * len(self.heads) * case.key_length), 1)
        outs = []
        for start in range(0, queries, rows_at_once):
            rows = slice(start, min(start + rows_at_once, queries))
            query = leaves["query"][:, :, rows] / math.sqrt(head_dim)
            scores = _grouped_product(query, leaves["key"].mT)
            row, column = positions[rows, None], positions[: case.key_length]
            if case.softcap:
                scores = case.softcap * (scores / case.softcap).tanh()
            if case.alibi:
                slopes = alibi_slopes(heads, device)[self.heads, None, None].double()
                scores = scores - slopes * (row - column).abs()
            if inputs.score_rule is not None:
                at = entry, self.heads.view(-1, 1, 1), row, column
                scores = inputs.score_rule(table, scores, *at)
            if (mask := leaves.get("mask")) is not None:
                mask = mask[:, :, rows] if mask.shape[2] > 1 else mask
                scores = (
                    scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
                )
            elif inputs.rule is not None:
                visible = inputs.rule(entry, self.heads.view(-1, 1, 1), row, column)
                scores = scores.where(visible, -math.inf)
            if case.causal:
                scores = scores.where(column <= row, -math.inf)
            out = _grouped_product(scores.softmax(-1), leaves["value"])
            if inputs.grad_out is not None:
                out.backward(self.sample("out", inputs.grad_out[:, :, rows]).double())
            outs.append(out.detach())
        self.expected = {"out": torch.cat(outs, 2)}
        self.expected |= {name: x.grad for name, x in leaves.items() if x.grad is not None}
        if table is not None and table.grad is not None:
            self.expected["table"] = self.sample("table", table.grad)

    def sample(self, name: str, tensor: Tensor) -> Tensor:
        if name == "table":
            return tensor.index_select(0, self.heads)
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
