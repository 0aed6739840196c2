"""The mods that people write, and drawn ones, against float64 on every kernel."""

import math
import random

import pytest
import torch

from cases import BF16, FP16, FP32
from families import CPU, EFFICIENT, on
from mods import Flex, check


def bucket(distance):
    """T5's. Distances of 16, 32 and 64 fall exactly on a boundary, so these are shifted off it."""
    far = 8 + (torch.log((distance.abs() + 0.25) / 8) / math.log(128 / 8) * 8).long()
    return torch.where(distance.abs() < 8, distance.abs(), far.clamp(max=15)) + (distance > 0) * 16


def neighbours(c, b, h, q, k):
    return ((q // 20 - k // 20).abs() <= 3) & ((q % 20 - k % 20).abs() <= 3)


NAMED = {
    "causal": Flex(mask=lambda c, b, h, q, k: q >= k),
    "prefix": Flex(mask=lambda c, b, h, q, k: (q >= k) | (k < c.prefix[b])),
    "documents": Flex(mask=lambda c, b, h, q, k: (c.document[q] == c.document[k]) & c.kept[b, k]),
    "neighbours": Flex(mask=neighbours, dtype=FP16),
    "by-head": Flex(mask=lambda c, b, h, q, k: (q >= k) & (q - k < 50 * (h + 1))),
    "alibi": Flex(lambda c, s, b, h, q, k: s + c.slopes[h] * (k - q), lambda c, b, h, q, k: q >= k),
    "softcap": Flex(lambda c, s, b, h, q, k: 1.5 * torch.tanh(s / 1.5), dtype=FP16),
    "table": Flex(lambda c, s, b, h, q, k: s + c.table[h, q - k]),
    "t5": Flex(lambda c, s, b, h, q, k: s + c.table[h, bucket(k - q)]),
    "read-twice": Flex(lambda c, s, b, h, q, k: s * c.gain[h] + c.table[h, q] * c.table[0, k]),
    "hides-by-score": Flex(lambda c, s, b, h, q, k: torch.where(q - 40 > k, s, -math.inf)),
}


@pytest.mark.parametrize("name", NAMED)
def test_named(kernel, name):
    check(kernel, NAMED[name].on(kernel))


@on(EFFICIENT, CPU)
@pytest.mark.parametrize("name", ["alibi", "softcap", "t5", "read-twice"])
def test_float32(kernel, name):
    check(kernel, NAMED[name].but(dtype=FP32))


@on(CPU)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_16_bits(kernel, dtype):
    check(kernel, NAMED["read-twice"].but(mask=neighbours, dtype=dtype))


NAMES = {"torch": torch, "F": torch.nn.functional}

# Drawn mods are Python expressions. None has a corner in the score, where rounding would pick the
# side, and all stay within a few units.
GRAMMAR = {
    "index": [
        *("q", "k", "(q - k)", "(q + 3 * h)", "(k - b)", "c.document[k]", "c.order[b, q]"),
        *("c.prefix[b]", "c.byte[k].long()", "c.document[c.order[b, k]]"),
        *("({index} + {index})", "({index} - {number})", "({index} * {number})"),
        *("({index} // {number})", "({index} % {number})", "({index} // -{number})"),
        *("({index} ^ {index})", "({index} >> 2)", "abs({index})", "{index}.clamp(-20, 90)"),
        "torch.where({truth}, {index}, {index})",
        "torch.maximum({index}, {index})",
    ],
    "truth": [
        *("(q >= k)", "c.kept[b, k]", "(q - k < 70)", "(c.document[q] == c.document[k])"),
        *("({index} < {index})", "({index} % {number} != 1)", "({index} & 4 == 0)"),
        *("({truth} & {truth})", "({truth} | {truth})", "({truth} ^ {truth})", "(~{truth})"),
    ],
    "bias": [
        *("c.gain[h]", "c.scalar", "c.per_key[b, k]", "c.noise[q]", "c.table[h, q - k]"),
        *("c.table[h, {index} % 600 - 300]", "({index} % 7 / 4)", "({truth} * 0.75)"),
        *("torch.log1p(abs({index}) / 50)", "torch.cos({index} % 40 * 0.25)"),
        *("({bias} * {bias}).tanh()", "F.relu({bias})", "torch.exp2(-h - 0.5)"),
        *("({bias} ** 2 + 1).sqrt()", "(0.9 ** (abs({index}) % 30))"),
    ],
    "score": [
        *("s", "({score} + {bias})", "({score} - {bias})", "({score} * torch.sigmoid({bias}))"),
        *("(4 * torch.tanh({score} / 4))", "F.silu({score})", "F.gelu({score})"),
        *("F.softplus({score})", "torch.sin({score})", "({score} / (1 + {bias}.square()))"),
        *("torch.where({truth}, {score}, {score})", "torch.exp(-{score}.square() / 8)"),
        "torch.log(2 + {score}.square())",
    ],
    "number": ["3", "7", "16", "50"],
}


def expression(rng, kind, depth):
    forms = [form for form in GRAMMAR[kind] if depth > 0 or "{" not in form]
    if kind == "score" and depth > 0:
        forms.remove("s")
    head, *rest = rng.choice(forms).split("{")
    holes = (part.split("}") for part in rest)
    return head + "".join(expression(rng, hole, depth - 1) + tail for hole, tail in holes)


def drawn(seed):
    rng = random.Random(seed)
    score = f"lambda c, s, b, h, q, k: {expression(rng, 'score', 3)} + {expression(rng, 'bias', 2)}"
    mask = f"lambda c, b, h, q, k: {expression(rng, 'truth', 3)}"
    print(score, mask, sep="\n")
    head_dim, value_dim = rng.choice([(64, 64), (64, 64), (128, 128), (40, 24), (256, 256)])
    return Flex(
        eval(score, NAMES) if rng.random() < 0.85 else None,
        eval(mask, NAMES) if rng.random() < 0.7 else None,
        rng.choice([BF16, FP16]),
        kv_heads=rng.choice([1, 2, 4]),
        queries=rng.choice([37, 128, 200, 300]),
        keys=rng.choice([300, 384, 515]),
        head_dim=head_dim,
        value_dim=value_dim,
        block=rng.choice([(128, 128), (128, 128), (64, 64), (256, 32), (24, 100)]),
        max_scores=rng.random() < 0.3,
    )


@pytest.mark.parametrize("seed", range(20))
def test_drawn(kernel, seed):
    check(kernel, drawn(seed).on(kernel))


@on(CPU)
@pytest.mark.parametrize("seed", range(20, 40))
def test_more_drawn(kernel, seed):
    check(kernel, drawn(seed).on(kernel))
