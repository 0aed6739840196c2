"""Each option means what its `score_mod` or `mask_mod` means to FlexAttention, LSE included.

Eager FlexAttention runs in float64 on the inputs' device, and stands in for the reference.
"""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from cases import FP16, FP32, Case, Mask, without_gradients
from checking import noise_like
from comparison import results_of
from families import assert_launches

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

BASE = Case(head_dim=32, queries=70, keys=140, heads=4, kv_heads=2)
CASES = [
    BASE,
    BASE.but(causal=True, lower_right=True, scale=0.3),
    BASE.but(window=(20, 5)),
    BASE.but(softcap=1.5, mask=Mask(shape="BHLS")),
    BASE.but(alibi=True, causal=True),
    BASE.but(sinks=True),
    BASE.but(key_lengths=(33, 140)),
    BASE.but(
        window=(50, 3), lower_right=True, softcap=1.5, alibi=True, sinks=True, key_lengths=(99, 140)
    ),
]


def flex(case, arguments):
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    lengths = torch.tensor(case.key_lengths or [case.keys] * case.batch, device=query.device)
    diagonals = (lengths - case.queries) * case.lower_right
    left, right = case.window or (case.queries + case.keys,) * 2
    right = 0 if case.causal else right
    slopes, bias = arguments.get("alibi_slopes"), arguments.get("attn_mask")

    def mask_mod(batch, head, row, column):
        distance = column - row - diagonals[batch]
        return (column < lengths[batch]) & (distance >= -left) & (distance <= right)

    def score_mod(score, batch, head, row, column):
        if case.softcap:
            score = case.softcap * torch.tanh(score / case.softcap)
        if slopes is not None:
            score = score - slopes[head] * (column - row - diagonals[batch]).abs()
        return score if bias is None else score + bias[batch, head, row, column]

    blocks = create_block_mask(mask_mod, case.batch, None, case.queries, case.keys, query.device)
    key, value = key.nan_to_num(), value.nan_to_num()
    out, aux = flex_attention(
        query, key, value, score_mod, blocks, case.scale, True, return_aux=AuxRequest(lse=True)
    )
    if not case.sinks:
        return out, aux.lse
    lse = torch.logaddexp(aux.lse, arguments["sinks"][:, None])
    return out * torch.exp(aux.lse - lse)[..., None], lse


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_flex_attention(kernel, case):
    case = case.but(dtype=FP16 if kernel.family == "flash" else FP32)
    arguments = case.arguments(kernel.device)
    if kernel.device == "cpu":  # FlexAttention has no backward there.
        arguments = without_gradients(arguments)
    directions = ["forward"] if kernel.device == "cpu" else ["forward", "backward"]
    with assert_launches(*directions, among=kernel.serving(arguments)):
        out, lse = kernel.attend(arguments)
        seeds = noise_like(out), noise_like(lse)
        results = results_of(out, lse, arguments, *seeds)

    doubles = {
        name: x.detach().double().requires_grad_(x.requires_grad)
        for name, x in arguments.items()
        if torch.is_tensor(x)
    }
    torch.compiler.reset()
    expected = results_of(*flex(case, doubles), doubles, *seeds)
    tolerance = 2 * torch.finfo(FP16).eps if case.dtype == FP16 else 3e-6
    for name, result in results.items():
        error = (result - expected[name]).norm() / expected[name].norm()
        assert error < tolerance, name
