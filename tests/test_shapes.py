"""Every shape that PyTorch's MATH backend accepts."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from cases import BF16, Case, Mask, tensors
from checking import check, noise_like, run
from comparison import results_of


def shapes(*rows):
    """Parametrizes `shapes`: those of the query, key, and optionally value and mask."""
    ids = ["-".join("x".join(map(str, shape or "_")) for shape in row) for row in rows]
    return pytest.mark.parametrize("shapes", rows, ids=ids)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(1, 1), (1, 200), (200, 1), (2, 2)])
def test_one_query_or_key(kernel, route, dtype, queries, keys, causal):
    case = Case(dtype, queries=queries, keys=keys, causal=causal)
    check(kernel, case.arguments(kernel.device), route, cancellation=keys < 3 or causal)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("empty", ["B", "H", "L", "S", "D", "V", "DV", "LS"])
def test_empty_dims(kernel, route, dtype, empty, biased):
    sizes = zip("BHLSDV", (2, 3, 20, 30, 16, 8), strict=True)
    batch, heads, queries, keys, dim, value_dim = (0 if x in empty else n for x, n in sizes)
    arguments = tensors(
        kernel.device,
        dtype,
        (batch, heads, queries, dim),
        (batch, heads, keys, dim),
        (batch, heads, keys, value_dim),
        (queries, keys) if biased else None,
    )
    if empty == "D":
        check(kernel, arguments, route, among={"flash", "efficient", "portable"})
        return
    if route == "op":
        results = run(kernel, arguments)
        lse = results.pop("lse")
        assert lse.shape == (batch, heads, queries)
        assert keys or lse.eq(-math.inf).all()
    else:  # PyTorch may answer these itself.
        results = run(kernel, arguments, route)
    with sdpa_kernel(SDPBackend.MATH):
        out = F.scaled_dot_product_attention(**arguments)
    torch.testing.assert_close(results, results_of(out, None, arguments, noise_like(out)))


@shapes(
    [(70, 32), (90, 32)],
    [(70, 32), (90, 32), (90, 16), (70, 90)],
    [(3, 70, 32), (3, 90, 32), None, (3, 1, 90)],
    [(2, 3, 2, 70, 32), (2, 3, 2, 90, 32)],
    [(2, 3, 2, 70, 32), (2, 3, 2, 90, 32), None, (2, 1, 2, 70, 90)],
    [(2, 3, 2, 70, 32), (2, 3, 2, 90, 32), None, (3, 1, 1, 90)],
    [(2, 1, 3, 2, 70, 32), (1, 2, 3, 2, 90, 32)],
    [(1, 2, 70, 32), (3, 2, 90, 32)],
    [(3, 2, 70, 32), (1, 2, 90, 32)],
    [(3, 2, 70, 32), (3, 1, 90, 32)],
    [(3, 1, 70, 32), (3, 4, 90, 32), None, (4, 70, 90)],
    [(3, 2, 70, 32), (90, 32)],
    [(70, 32), (3, 2, 90, 32)],
    [(3, 2, 70, 32), (1, 2, 90, 32), (3, 1, 90, 32)],
    [(1, 1, 70, 32), (1, 1, 90, 32), (3, 2, 90, 32)],
    [(2, 1, 2, 70, 32), (3, 1, 90, 32), (2, 90, 32), (90,)],
    [(3, 2, 70, 32), (3, 2, 90, 32), None, (90,)],
)
def test_ranks_and_broadcasting(kernel, route, dtype, shapes):
    check(kernel, tensors(kernel.device, dtype, *shapes), route)


@pytest.mark.parametrize("shape", ["", "1", "S", "L1", "LS", "H1S", "B1L1"])
@pytest.mark.parametrize("form", ["bool", "bias"])
def test_masks_of_any_rank(kernel, route, dtype, form, shape):
    case = Case(dtype, queries=70, keys=90, mask=Mask(form, "random", shape))
    check(kernel, case.arguments(kernel.device), route)


@pytest.mark.parametrize(
    "head_dim, value_dim",
    [(1, 1), (3, 7), (40, 40), (100, 100), (255, 257), (512, 512), (64, 1), (24, 200), (520, 520)],
)
def test_any_head_dim(kernel, route, dtype, head_dim, value_dim):
    case = Case(dtype, head_dim, queries=70, keys=140, value_dim=value_dim)
    check(kernel, case.arguments(kernel.device), route)


@pytest.mark.parametrize(
    "mask", [None, Mask("bool", "random", "B1LS"), Mask(gradient=True)], ids=str
)
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
def test_grouped_heads(kernel, route, dtype, kv_heads, mask):
    case = Case(dtype, queries=70, keys=140, heads=6, kv_heads=kv_heads, mask=mask)
    check(kernel, case.arguments(kernel.device), route)


@shapes(
    [(2, 6, 70, 32), (2, 2, 90, 32), (2, 3, 90, 32)],
    [(2, 8, 70, 32), (2, 4, 90, 32), (2, 1, 90, 32), (8, 70, 90)],
    [(2, 4, 70, 32), (2, 2, 90, 32), (2, 4, 90, 16)],
    [(6, 70, 32), (2, 90, 32)],
    [(2, 3, 4, 70, 32), (3, 2, 90, 32)],
)
def test_keys_and_values_with_their_own_head_counts(kernel, route, dtype, shapes):
    check(kernel, tensors(kernel.device, dtype, *shapes) | {"enable_gqa": True}, route)


@pytest.mark.parametrize(
    "queries, mask", [(2, None), (17, None), (17, Mask(gradient=True))], ids=str
)
@pytest.mark.parametrize("batch, heads", [(65537, 1), (1, 65537)])
def test_more_batches_or_heads_than_a_grid_dim_holds(kernel, route, batch, heads, queries, mask):
    if kernel.device == "cpu":
        queries = 1 + (queries > 2)  # Only the CUDA kernels change with the number of queries.
    case = Case(BF16, 8, queries, 5, batch, heads, mask=mask)
    check(kernel, case.arguments(kernel.device), route)
