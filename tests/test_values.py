"""Values that break attention kernels: hidden rows, huge masks, extreme scores and NaN."""

import math

import pytest
import torch

from cases import BF16, FP16, FP32, Case, Mask, normal, seeded, without_gradients
from checking import check, run
from comparison import assert_identical
from families import CUDA_KERNELS, on

BASE = Case(queries=150, keys=200)
ROWS = [0, 77, 149]  # The first, one inside, and the last.

head_dims = pytest.mark.parametrize("head_dim", [64, 128], ids="d{:03}".format)


def with_mask(case, device, rows, fill, dtype=None):
    """Arguments with a mask that is 0 or True, but `fill` throughout `rows`."""
    dtype = dtype or (torch.bool if fill is False else case.dtype)
    mask = torch.full((case.queries, case.keys), dtype == torch.bool, dtype=dtype, device=device)
    mask[rows] = fill
    return case.arguments(device) | {"attn_mask": mask.requires_grad_(dtype != torch.bool)}


@pytest.mark.parametrize("rows", [ROWS, slice(None)], ids=["some", "all"])
@pytest.mark.parametrize("fill", [False, -math.inf])
def test_row_that_sees_nothing(kernel, route, dtype, fill, rows):
    arguments = with_mask(BASE.but(dtype=dtype), kernel.device, rows, fill)
    results = check(kernel, arguments, route, lse_gradient=True)
    assert not results["out"][:, :, rows].any()
    assert not results["dq"][:, :, rows].any()
    assert route == "sdpa" or results["lse"][:, :, rows].isneginf().all()


@pytest.mark.parametrize("form", ["bool", "inf", "min"])
def test_band_whose_first_tiles_are_empty(kernel, route, dtype, form):
    arguments = Case(dtype, batch=1, queries=640, keys=640).arguments(kernel.device)
    band = torch.ones(640, 640, dtype=torch.bool, device=kernel.device).tril().triu(-9)
    if form != "bool":
        hidden = -math.inf if form == "inf" else torch.finfo(dtype).min
        band = torch.zeros_like(band, dtype=dtype).masked_fill(~band, hidden)
    check(kernel, arguments | {"attn_mask": band}, route)


@head_dims
@pytest.mark.parametrize("rows", [ROWS, slice(None)], ids=["some", "all"])
@pytest.mark.parametrize(
    "dtype, mask_dtype", [(FP32, FP32), (BF16, BF16), (BF16, FP32), (FP16, FP32)], ids=str
)
def test_row_of_finfo_min_is_not_masked(kernel, route, dtype, mask_dtype, rows, head_dim):
    case = BASE.but(dtype=dtype, head_dim=head_dim)
    arguments = with_mask(case, kernel.device, rows, torch.finfo(mask_dtype).min, mask_dtype)
    out = check(kernel, arguments, route)["out"][:, :, rows]
    mean = arguments["value"].detach().double().mean(2, keepdim=True)
    torch.testing.assert_close(out, mean.to(dtype).expand_as(out))


@pytest.mark.parametrize("causal", [False, True])
def test_rows_of_finfo_min_among_tiles_that_can_be_skipped(kernel, causal):
    """Left padding: a padding row averages all that it may see, so none of its tiles is hidden."""
    mask = Mask("min", "left_padded", "B1LS")
    heads = 1 if kernel.device == "cpu" else 8
    case = Case(queries=768, keys=768, heads=heads, mask=mask, causal=causal)
    check(kernel, case.arguments(kernel.device))


@pytest.mark.parametrize(
    "dtype, fill",
    [(dtype, fill) for dtype in (BF16, FP32) for fill in (-1e9, -1e4, 1e9, -1e30)]
    + [(FP16, -1e4), (FP16, -65504.0), (FP32, -65504.0)],
    ids=str,
)
def test_huge_mask_is_added_in_float32(kernel, route, dtype, fill):
    arguments = with_mask(BASE.but(dtype=dtype), kernel.device, slice(0, None, 3), fill)
    with torch.no_grad():  # Scores that are exact in float32, so that the sums round one way.
        for name in ("query", "key"):
            arguments[name].mul_(32).round_().div_(32)
    check(kernel, arguments, route)


@on(*CUDA_KERNELS)
@pytest.mark.parametrize("scores", ["ordinary", "huge"])
@pytest.mark.parametrize("pattern", ["documents", "left_padded"])
@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_finite_fills_in_a_call_large_enough_to_skip_them(kernel, dtype, fill, pattern, scores):
    """Left padding leaves rows that are all fill. A huge score outweighs a fill of -1e4."""
    if dtype == FP16 and fill == -1e9:
        pytest.skip("float16 cannot hold it")
    case = Case(dtype, 256, 2048, 2048, heads=4, mask=Mask("bool", pattern, "B1LS"))
    arguments = without_gradients(case.arguments("cuda"), but=["value"])
    visible = arguments["attn_mask"]
    arguments["attn_mask"] = torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, fill)
    for name in ("query", "key"):  # Scores that are exact in float32, so that sums round one way.
        arguments[name].mul_(8).round_().div_(8)
    if scores == "huge":
        arguments["query"][:, :, 1600, 0], arguments["key"][:, :, 2000, 0] = 512, 512
    out = check(kernel, arguments)["out"]
    if scores == "huge" and fill == -1e4:
        torch.testing.assert_close(out[:, :, 1600], arguments["value"].detach()[:, :, 2000])


@on(*CUDA_KERNELS)
@pytest.mark.parametrize(
    "padded",
    [slice(0, 768), slice(1280, None), slice(0, 750), slice(1290, None), slice(40, None)],
    ids=lambda keys: f"{keys.start}-{keys.stop}",
)
@pytest.mark.parametrize("cause", ["large_padding", "small_others", "large_queries"])
def test_padding_with_a_finite_fill_can_win(kernel, padded, cause):
    """Under a mask that all queries share, the bound on the scores reads only some of the keys."""
    arguments = without_gradients(Case(BF16, 256, 2048, 2048, heads=5).arguments("cuda"))
    mask = torch.zeros(2, 1, 1, 2048, dtype=BF16, device="cuda")
    mask[1, ..., padded] = -1e4
    query, key = arguments["query"], arguments["key"]
    for x in (query, key):  # Scores that are exact in float32, so that sums round one way.
        x.mul_(4).round_().div_(4)
    query[..., 0], key[..., 0] = 16, 0
    is_padding = mask[1, 0, 0] != 0
    if cause == "large_padding":
        key[1, 4, is_padding.nonzero()[300], 0] = 2**14
    elif cause == "small_others":
        key[1, 4, ~is_padding, 0] = -(2**14)
    else:
        query[1, 4, :, 0], key[1, 4, is_padding.nonzero()[300], 0] = 2**14, 16
    out = check(kernel, arguments | {"attn_mask": mask})["out"]
    unpadded = kernel.attend(arguments | {"attn_mask": mask == 0})[0]
    assert (out[1, 4] - unpadded[1, 4]).abs().amax(-1).min() > 0.01


@on(*CUDA_KERNELS)
@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_finite_fills_are_skipped(kernel, fill):
    """A value that is never read cannot spread its NaN."""
    arguments = without_gradients(Case(BF16, 256, 2048, 2048, heads=4).arguments("cuda"))
    mask = torch.zeros(1, 2048, dtype=BF16, device="cuda")
    mask[:, 1280:] = fill
    expected = kernel.attend(arguments | {"attn_mask": mask == 0})[0]
    arguments["value"][:, :, 1280:] = math.nan
    torch.testing.assert_close(kernel.attend(arguments | {"attn_mask": mask})[0], expected)


def test_row_of_float16_min_is_nearly_unmasked(kernel, route):
    arguments = with_mask(BASE.but(dtype=FP16), kernel.device, ROWS, torch.finfo(FP16).min)
    masked = kernel.attend(arguments, route)[0]
    unmasked = kernel.attend(arguments | {"attn_mask": None}, route)[0]
    torch.testing.assert_close(masked, unmasked, rtol=0, atol=2**-8)  # float32's step at 65504.


@pytest.mark.parametrize("length", [1, 64, 200])
@pytest.mark.parametrize("dtype, size", [(BF16, 133120), (FP32, 133120), (FP16, 60000)], ids=str)
def test_huge_equal_inputs(kernel, route, dtype, size, length):
    full = torch.full((1, 1, length, 64), size, dtype=dtype, device=kernel.device)
    arguments = {"query": full, "key": full, "value": full.clone().requires_grad_()}
    out = check(kernel, arguments, route)["out"]
    assert dtype == FP32 or torch.equal(out, full)


@pytest.mark.parametrize("mask", [None, Mask("bool")], ids=str)
@pytest.mark.parametrize("length", [64, 100, 192])
def test_every_score_far_below_zero(kernel, route, dtype, length, mask):
    """A key past the end that scored 0 would take all the weight."""
    arguments = Case(dtype, queries=length, keys=length, mask=mask).arguments(kernel.device)
    with torch.no_grad():
        arguments["query"][..., 0], arguments["key"][..., 0] = 40, -32
    check(kernel, arguments, route)


@pytest.mark.parametrize("mask", [None, Mask("bias", "random")], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-30, 1.0])
def test_any_scale(kernel, route, dtype, scale, causal, mask):
    skip_if_pytorch_refuses(route, causal and mask)
    case = BASE.but(dtype=dtype, scale=scale, causal=causal, mask=mask)
    check(kernel, case.arguments(kernel.device), route)


@head_dims
def test_outliers(kernel, route, dtype, head_dim):
    arguments = Case(dtype, head_dim, keys=700).arguments(kernel.device)
    generator = seeded(kernel.device, 1)
    for tensor in arguments.values():
        rare = normal(tensor.shape, FP32, generator) > 3
        tensor.detach().add_(10 * rare * normal(tensor.shape, dtype, generator))
    check(kernel, arguments, route)


@pytest.mark.parametrize("slope", [0.02, 0.4, -0.4])
def test_row_maximum_that_keeps_moving(kernel, dtype, slope):
    arguments = Case(dtype, queries=70, keys=900).arguments(kernel.device)
    with torch.no_grad():
        arguments["query"][..., 0] = 8
        arguments["key"][..., 0] = slope * torch.arange(-450, 450)
    check(kernel, arguments)


@pytest.mark.parametrize("mask", [None, Mask("bool", "random"), Mask()], ids=str)
@pytest.mark.parametrize("queries", [4, 150])
def test_nan_stays_in_its_query_row(kernel, route, dtype, queries, mask):
    arguments = BASE.but(dtype=dtype, queries=queries, mask=mask).arguments(kernel.device)
    arguments["query"].detach()[1, 0, 2, 5] = math.nan
    out = check(kernel, without_gradients(arguments, but=["query"]), route)["out"]
    assert out[1, 0, 2].isnan().all()
    assert out.isnan().sum() == out.size(-1)


@pytest.mark.parametrize("form", ["bool", "inf", "causal"])
def test_finite_values_under_a_mask_have_no_effect(kernel, route, dtype, form):
    mask = None if form == "causal" else Mask(form, "padding", "11S")
    case = BASE.but(dtype=dtype, queries=50, mask=mask, causal=form == "causal")
    arguments = case.arguments(kernel.device)
    before = run(kernel, arguments, route)
    with torch.no_grad():  # Either way, the first 50 keys are all that is seen.
        arguments["key"][:, :, 50:] = 3e4 if dtype == FP16 else 1e15
        arguments["value"][:, :, 50:] = -3e4 if dtype == FP16 else -1e15
    after = run(kernel, arguments, route)
    assert_identical(after, before)
    assert not after["dk"][:, :, 50:].any()
    assert not after["dv"][:, :, 50:].any()


@pytest.mark.parametrize("queries, keys", [(70, 300), (300, 70), (3, 200), (129, 128)])
def test_causal_with_unequal_lengths(kernel, route, dtype, queries, keys):
    case = Case(dtype, queries=queries, keys=keys, causal=True)
    check(kernel, case.arguments(kernel.device), route, cancellation=queries < 8)


def skip_if_pytorch_refuses(route, causal_and_mask):
    if route == "sdpa" and causal_and_mask and torch.__version__ >= "2.12":
        pytest.skip("newer versions of PyTorch refuse is_causal with a mask")


@pytest.mark.parametrize("form", ["bool", "min", "bias"])
def test_causal_and_a_mask_both_apply(kernel, route, dtype, form):
    skip_if_pytorch_refuses(route, True)
    case = BASE.but(dtype=dtype, causal=True, mask=Mask(form, "random", gradient=form == "bias"))
    check(kernel, case.arguments(kernel.device), route)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_float32_mask_is_not_rounded_to_the_query_dtype(kernel, route, dtype):
    arguments = BASE.but(dtype=dtype, mask=Mask(float32=True, gradient=True))
    arguments = arguments.arguments(kernel.device)
    arguments["attn_mask"].detach().add_(2048)  # Where 16 bits step by 2 or more.
    check(kernel, arguments, route)


@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask"])
def test_only_one_input_needs_a_gradient(kernel, route, dtype, name):
    arguments = BASE.but(dtype=dtype, mask=Mask(shape="1HLS", gradient=True))
    check(kernel, without_gradients(arguments.arguments(kernel.device), but=[name]), route)


@pytest.mark.parametrize("shape", ["1HLS", "11LS", "B11S", "111S"])
def test_broadcast_bias_gradient_is_summed_in_float32(kernel, route, dtype, shape):
    """A 16-bit sum of this many terms would be far off."""
    case = Case(dtype, 32, 40, 48, batch=96, heads=3, mask=Mask(shape=shape, gradient=True))
    check(kernel, case.arguments(kernel.device), route)


@pytest.mark.parametrize("shape", ["1HLS", "B11S", "11L1"])
def test_expanded_bias_gets_a_gradient_of_its_expanded_shape(kernel, route, dtype, shape):
    case = BASE.but(dtype=dtype, mask=Mask(shape=shape, gradient=True, layout="expanded"))
    check(kernel, case.arguments(kernel.device), route)


def test_mask_changed_in_place_is_read_again(kernel, route):
    heads = 1 if kernel.device == "cpu" else 8
    case = Case(queries=640, keys=640, heads=heads, mask=Mask("inf", "band", "LS"))
    arguments = case.arguments(kernel.device)
    check(kernel, arguments, route)
    arguments["attn_mask"].data.copy_(arguments["attn_mask"].flip(0))
    check(kernel, arguments, route)
