"""sdpa_ext.merge: attention over a union of key shards."""

import math

import pytest
import torch
from target import DEVICE, ENTRIES, SMALL, assert_attends, runs

import sdpa_ext
from cases import FP32, FP64, Mask

SHARDS = (slice(0, 7), slice(7, 8), slice(8, 40))


def in_shards(query, key, value, attn_mask=None, sinks=None):
    results = [
        ENTRIES["flash"](
            query=query,
            key=key[..., shard, :],
            value=value[..., shard, :],
            attn_mask=None if attn_mask is None else attn_mask[..., shard],
            sinks=sinks if shard.start == 0 else None,
        )
        for shard in SHARDS
    ]
    return sdpa_ext.merge(*zip(*results, strict=True))


@pytest.mark.parametrize(
    "case",
    [
        SMALL,
        SMALL.but(mask=Mask("bool", "padding", "B11S")),
        SMALL.but(mask=Mask("bias", "band", "11LS", gradient=True)),
        SMALL.but(mask=Mask("bias", "empty_rows", gradient=True)),
        SMALL.but(sinks=True),
    ],
    ids=str,
)
def test_merged_shards_equal_the_whole(case):
    with runs("forward", "backward"):
        assert_attends(in_shards, case.but(dtype=FP32).arguments(DEVICE))


def test_first_and_second_derivatives():
    outs = torch.randn(3, 2, 4, 5, dtype=FP64, requires_grad=True)
    lses = torch.randn(3, 2, 4, dtype=FP64, requires_grad=True)
    assert torch.autograd.gradcheck(sdpa_ext.merge, (outs, lses), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(sdpa_ext.merge, (outs, lses))


def test_a_masked_shard_has_no_effect_whatever_its_output():
    out, lse = torch.randn(4, 8, requires_grad=True), torch.randn(4, requires_grad=True)
    masked = torch.full((4, 8), math.nan).requires_grad_(), torch.full((4,), -math.inf)
    merged = sdpa_ext.merge([masked[0], out], [masked[1], lse])
    torch.testing.assert_close(merged, (out, lse), rtol=0, atol=0)
    gradients = torch.autograd.grad(merged[0].sum() + merged[1].sum(), (out, lse, masked[0]))
    torch.testing.assert_close(gradients, (torch.ones(4, 8), torch.ones(4), torch.zeros(4, 8)))


def test_large_lses_do_not_overflow_and_dtypes_are_kept():
    outs = [torch.full((1, 2), fill, dtype=torch.bfloat16) for fill in (1.0, 3.0)]
    out, lse = sdpa_ext.merge(outs, [torch.tensor([1000.0])] * 2)
    torch.testing.assert_close(out, torch.full((1, 2), 2.0, dtype=torch.bfloat16))
    torch.testing.assert_close(lse, torch.tensor([1000 + math.log(2)]))


OUT, LSE = torch.zeros(2, 3, 4), torch.zeros(2, 3)


@pytest.mark.parametrize(
    "outs, lses, error, message",
    [
        ([], [], ValueError, "at least one shard"),
        ([OUT, OUT], [LSE], ValueError, "hold 2 and 1"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outs\[1\] must have shape \(2, 3, 4\)"),
        ([OUT], [LSE.T], ValueError, r"lses\[0\] must have shape \(2, 3\), but has \(3, 2\)"),
        ([OUT, OUT.half()], [LSE, LSE], ValueError, r"outs\[1\] must have dtype torch.float32"),
        ([OUT], [LSE.to("meta")], ValueError, r"lses\[0\] must have device cpu"),
        ([OUT], [None], TypeError, r"lses\[0\] must be a floating-point tensor"),
    ],
)
def test_bad_shards_are_named(outs, lses, error, message):
    with pytest.raises(error, match=message):
        sdpa_ext.merge(outs, lses)
