"""The decoding kernel in float32, whose warps divide the head dim."""

import pytest
import torch

from cases import FP32, Case, Mask, without_gradients
from checking import check
from families import EFFICIENT, limited_hardware, on

pytestmark = on(EFFICIENT)

STEP = Case(FP32, queries=1, keys=3000, heads=8, kv_heads=2)


@pytest.mark.parametrize("head_dim", [20, 64, 128, 192, 256])
@pytest.mark.parametrize(
    "case",
    [
        STEP,
        STEP.but(keys=45, queries=7, causal=True, lower_right=True, key_lengths=(45, 0)),
        STEP.but(queries=3, mask=Mask("bool", "padding", "B11S"), sinks=True),
        STEP.but(queries=16, softcap=4.0, alibi=True, window=(900, 0), lower_right=True),
    ],
    ids=str,
)
def test_options_and_head_dims(kernel, case, head_dim):
    arguments = without_gradients(case.but(head_dim=head_dim).arguments(kernel.device))
    with limited_hardware(shared_memory=99 << 10):
        check(kernel, arguments, among={"decode"})


def test_a_ragged_batch_and_its_backward(kernel):
    arguments = STEP.ragged_arguments(kernel.device, (1, 0, 5), (2000, 9, 130))
    check(kernel, arguments, among={"decode", "efficient"})


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_full_accuracy_on_a_long_cache_at_any_magnitude(kernel, size):
    case = STEP.but(batch=1, head_dim=128, keys=1 << 17)
    arguments = without_gradients(case.arguments(kernel.device))
    for name, factor in (("query", size), ("key", 1 / size), ("value", size)):
        arguments[name] *= factor
    out = check(kernel, arguments, among={"decode"})["out"]
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(arguments[name].double() for name in ("query", "key", "value")), enable_gqa=True
    )
    assert (out - exact).norm() < 1.5e-6 * exact.norm()
