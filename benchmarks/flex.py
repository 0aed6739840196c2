"""The mods of the flex groups, and the time that a new mod's first step takes."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import sdpa_ext
from benchmarks.cases import Case
from benchmarks.inputs import Inputs, Rule, alibi_slopes, make_inputs, mask_rule
from benchmarks.results import FA4, OURS, TWIN, Measurement
from sdpa_ext._measure import synchronize

BLOCK = 128
PREFIXES = (100, 700, 1500, 3000)  # Of 4,096.


def make_flex_inputs(case: Case, device: torch.device) -> Inputs:
    inputs = make_inputs(case, device)
    batch, heads, length, _ = case.shape
    if case.mod == "alibi":
        slopes = alibi_slopes(heads, device)
        inputs.score_rule = lambda table, s, b, h, q, k: s + slopes[h] * (k - q)
    elif case.mod == "softcap":
        inputs.score_rule = lambda table, s, b, h, q, k: 30 * torch.tanh(s / 30)
    elif case.mod == "learned-table":
        table = torch.randn(heads, 2 * length, dtype=case.dtype, device=device)
        inputs.table = table.requires_grad_()
        inputs.score_rule = lambda table, s, b, h, q, k: s + table[h, q - k + length]

    if case.mod == "block-sparse":
        inputs.rule, inputs.block_mask = _random_blocks(length, device)
    elif (rule := _mask_mod(case, device)) is not None:
        entries = batch if case.mod == "prefix" else None
        inputs.rule = rule
        inputs.block_mask = create_block_mask(rule, entries, None, length, case.key_length, device)
    return inputs


def _mask_mod(case: Case, device: torch.device) -> Rule | None:
    batch, _, length, _ = case.shape
    match case.mod:
        case "learned-table":
            return None
        case "window" | "documents":
            return mask_rule(case.mod, batch, length, length, device)
        case "prefix":
            prefixes = torch.tensor(PREFIXES, device=device) * length // 4096
            return lambda b, h, q, k: (k <= q) | (k < prefixes[b])
        case "neighbours":
            side = round(length**0.5)

            def near(query: Tensor, key: Tensor) -> Tensor:
                return (query - key).abs() <= 6

            return lambda b, h, q, k: near(q // side, k // side) & near(q % side, k % side)
    return lambda b, h, q, k: k <= q


def _random_blocks(length: int, device: torch.device) -> tuple[Rule, BlockMask]:
    """Sixteen full blocks in each row."""
    blocks = -(-length // BLOCK)
    order = torch.rand(1, 1, blocks, blocks, device=device).argsort().int()
    counts = torch.full((1, 1, blocks), min(blocks, 16), dtype=torch.int32, device=device)
    listed = order[0, 0].argsort() < 16
    mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts), order.clone(), counts, order, seq_lengths=(length, length)
    )
    return lambda b, h, q, k: listed[q // BLOCK, k // BLOCK], mask


def forward(name: str, case: Case, inputs: Inputs) -> Callable[[], Tensor]:
    """Ours is the direct call, and its twin the same attention without a mod.

    FA4 stands for FlexAttention compiled to FlashAttention-4's kernels.
    """
    tensors = inputs.query, inputs.key, inputs.value
    if name == TWIN:
        return partial(sdpa_ext.attention, *tensors, is_causal=True)
    function: Callable[..., Any] = sdpa_ext.flex_attention
    if name != OURS:
        torch.compiler.reset()  # Or the recompilation limit would send later cases to eager mode.
        function = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    if name == FA4:
        function = partial(function, kernel_options={"BACKEND": "FLASH"})
    rule, table = inputs.score_rule, inputs.table
    score_mod = None if rule is None else lambda s, b, h, q, k: rule(table, s, b, h, q, k)
    grouped = case.kv_heads is not None
    return lambda: function(*tensors, score_mod, inputs.block_mask, enable_gqa=grouped)


@dataclass(frozen=True)
class FirstStep:
    """A process's first forward and step with a mod that is new, or that others have seen."""

    name: str
    earlier_processes: int
    length: int = 4096

    def describe(self) -> str:
        return f"(4, 16, {self.length}, 128), after {self.earlier_processes} earlier processes"

    def tiny(self) -> "FirstStep":
        return replace(self, length=16)


FIRST_STEPS = [FirstStep("flex-new-mod", 0), FirstStep("flex-later-process", 1)]


def measure_first_step(case: FirstStep, settings: object) -> dict[str, Measurement]:
    command = [sys.executable, "-m", "benchmarks.flex", str(case.length), os.urandom(8).hex()]
    for _ in range(case.earlier_processes + 1):
        output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    times = map(float, output.split()[-2:])
    return {OURS: Measurement(dict(zip(("forward", "step"), times, strict=True)))}


def _time_first_step(length: int, seed: str) -> None:
    """Causal, with a softcap and ALiBi, and operations on the head that no cache has seen."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    case = Case("first-step", (4, 16, length, 128), mod="alibi")
    inputs = make_flex_inputs(case, device)
    inputs.run(forward(TWIN, case, inputs))  # What any first step pays is not the mod's.
    slopes = alibi_slopes(16, device)
    choices: list[Callable[..., Tensor]] = [torch.add, torch.mul, torch.bitwise_xor]
    operations = random.Random(seed).choices(choices, k=16)

    def score_rule(table: None, s: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        for operation in operations:
            h = operation(h, 1)
        return 30 * torch.tanh(s / 30) + slopes[h % 16] * (k - q)

    inputs.score_rule = score_rule
    call = forward(OURS, case, inputs)
    synchronize(device)
    start = time.perf_counter()
    for phase in (call, partial(inputs.run, call)):
        phase()
        synchronize(device)
        print(1000 * (time.perf_counter() - start))


if __name__ == "__main__":
    _time_first_step(int(sys.argv[1]), sys.argv[2])
