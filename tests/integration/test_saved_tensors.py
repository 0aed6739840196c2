"""MATH saves neither its output nor its mask, so programs that PyTorch runs on it may take
liberties with both.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
from target import DEVICE, ENTRIES, SMALL, assert_attends, served
from torch.utils.checkpoint import checkpoint

import sdpa_ext
from cases import FP32, FP64, Mask
from checking import seed_dropout
from comparison import differentiable

LEARNED = SMALL.but(dtype=FP32, mask=Mask("bias", "empty_rows", "HLS", gradient=True))
WAYS = {
    "eager": lambda layer: layer,
    "compiled": lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True),
    # Under its hooks autograd does not check versions, so a change would go unnoticed.
    "checkpointed": lambda layer: functools.partial(checkpoint, layer, use_reentrant=False),
}


def layer_with_residual(add, **arguments):
    return add(F.scaled_dot_product_attention(**arguments), arguments["query"]).sin()


def derivatives(layer, arguments, order=1):
    torch.compiler.reset()
    seed_dropout(DEVICE)
    leaves, results = [*differentiable(arguments).values()], [layer(**arguments)]
    for remaining in reversed(range(order)):
        loss = sum(each.square().sum() for each in results)
        results = torch.autograd.grad(loss, leaves, create_graph=remaining > 0)
    return results


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("way, order", [*((way, 1) for way in WAYS), ("eager", 2)])
def test_the_output_may_change_in_place(way, order, dropout):
    arguments = LEARNED.but(dropout=dropout).arguments(DEVICE)
    with sdpa_ext.sdpa_kernel(strict=True):
        found, expected = (
            derivatives(WAYS[way](functools.partial(layer_with_residual, add)), arguments, order)
            for add in (lambda x, y: x.add_(y), lambda x, y: x.add(y))
        )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_second_derivatives_with_sinks_follow_a_changed_output(dropout):
    arguments = LEARNED.but(dtype=FP64, sinks=True, dropout=dropout).arguments(DEVICE)
    found, expected = (
        derivatives(layer, arguments, order=2)
        for layer in (
            lambda **given: sdpa_ext.attention(**given).add_(1),
            lambda **given: sdpa_ext.attention(**given).add(1),
        )
    )
    torch.testing.assert_close(found, expected)


def test_an_output_that_is_left_alone_is_not_computed_again():
    with served("forward", "backward") as launched:
        assert_attends(ENTRIES["sdpa"], LEARNED.arguments(DEVICE))
    assert sum(count for name, count in launched.items() if "backward" not in name) == 1


@pytest.mark.parametrize("layout", ["contiguous", "expanded"])
def test_a_mask_may_come_from_inference_mode(layout):
    with torch.inference_mode():
        made = SMALL.but(mask=Mask("bias", "empty_rows", "HLS", layout=layout)).arguments(DEVICE)
    mask = made["attn_mask"]

    def attend(attn_mask, **arguments):
        return ENTRIES["sdpa"](**arguments, attn_mask=mask)

    assert mask.is_inference()
    with served("forward", "backward"):
        assert_attends(attend, SMALL.arguments(DEVICE) | {"attn_mask": mask.clone()})
