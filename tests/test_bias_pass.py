"""The flash backward's own pass for the gradient of a broadcast bias.

In deterministic mode even a small bias takes it.
"""

import pytest

from cases import Case, Mask, grid
from checking import check, run
from comparison import assert_identical
from families import FLASH, deterministic_algorithms, limited_hardware, on


def learned(form="bias", pattern="whole", shape="1HLS"):
    return Mask(form, pattern, shape, gradient=True)


SHARED = Case(batch=9, heads=2, queries=333, keys=712, mask=learned())
CASES = [
    SHARED,
    SHARED.but(queries=520, keys=264),  # At head dim 64, dQ has its own pass too.
    SHARED.but(causal=True),
    SHARED.but(window=(150, 20), lower_right=True, heads=4, kv_heads=2),
    SHARED.but(mask=learned(shape="11LS"), heads=3, kv_heads=1),
    SHARED.but(mask=learned(pattern="blocks", shape="B1LS"), batch=2, heads=8, kv_heads=4),
    SHARED.but(mask=learned(pattern="documents")),
    SHARED.but(mask=learned(pattern="empty_rows")),
    SHARED.but(mask=learned("min", "empty_rows")),
    SHARED.but(value_dim=16, sinks=True),
]


# With few multiprocessors a block takes several tiles. With many, a tile's sharers are split.
@pytest.mark.parametrize("multiprocessors", [3, 40], ids="sm{}".format)
@grid(([FLASH], [case.but(head_dim=dim) for dim in (24, 32, 64) for case in CASES]))
def test_the_gradient_is_accurate(kernel, case, multiprocessors):
    with limited_hardware(multiprocessors=multiprocessors), deterministic_algorithms():
        check(kernel, case.arguments("cuda"), lse_gradient=True)


@on(FLASH)
@pytest.mark.parametrize("head_dim", [32, 64])
def test_the_sum_has_one_order(kernel, head_dim):
    arguments = SHARED.but(head_dim=head_dim, batch=40).arguments("cuda")
    with deterministic_algorithms():
        first = check(kernel, arguments)
        for _ in range(5):
            assert_identical(run(kernel, arguments), first)


@grid(
    (
        [FLASH],
        [SHARED.but(head_dim=dim, batch=2, heads=8, queries=1100, keys=1096) for dim in (32, 64)],
    )
)
def test_a_large_bias_takes_it_in_any_mode(kernel, case):
    check(kernel, case.arguments("cuda"))
