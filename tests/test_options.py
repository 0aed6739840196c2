"""Alignment, windows, softcap, ALiBi, sinks and key lengths, alone and together."""

import itertools
import math

import pytest
import torch

import sdpa_ext
from cases import BF16, FP16, FP32, FP64, Case, Mask, grid, without_gradients
from checking import check
from comparison import assert_accurate
from families import CPU, CUDA_KERNELS, EFFICIENT, PORTABLE, assert_launches, on

BASE = Case(heads=4, kv_heads=2)
OPTIONS = [
    {"causal": True},
    {"lower_right": True},
    {"window": (90, 40)},
    {"softcap": 2.0},
    {"alibi": True},
    {"sinks": True},
    {"key_lengths": (131, 300)},
    {"mask": Mask("bias", "random", "1HLS", gradient=True)},
    {"dropout": 0.2},
]


def combined(options):
    return BASE.but(**{name: value for option in options for name, value in option.items()})


ALONE = [combined([option]) for option in OPTIONS]
PAIRS = [combined(pair) for pair in itertools.combinations(OPTIONS, 2)]
ALL_BUT_ONE = [combined(rest) for rest in itertools.combinations(OPTIONS, len(OPTIONS) - 1)]
EVERYTHING = combined(OPTIONS)


def at(cases, dtype, *dims):
    return [case.but(dtype=dtype, head_dim=dim) for dim in dims for case in cases]


@grid(
    (CUDA_KERNELS, at([*ALONE, EVERYTHING], BF16, 32, 64, 96, 128, 192, 256)),
    (CUDA_KERNELS, at([*ALONE, EVERYTHING], FP16, 64, 128)),
    (CUDA_KERNELS, at(PAIRS, BF16, 64) + at(ALL_BUT_ONE, BF16, 128)),
    (CUDA_KERNELS, at([*ALONE, EVERYTHING], FP32, 64, 128) + at(PAIRS, FP32, 32)),
    ([EFFICIENT], at([*ALONE, EVERYTHING], FP32, 512)),
    ([CPU, PORTABLE], at([*ALONE, EVERYTHING], BF16, 16) + at([*ALONE, EVERYTHING], FP64, 16)),
    ([CPU], at(PAIRS + ALL_BUT_ONE, FP32, 16)),
)
def test_against_float64(kernel, case):
    check(kernel, case.arguments(kernel.device), lse_gradient=True)


@pytest.mark.parametrize("lower_right", [False, True])
@pytest.mark.parametrize("queries, keys", [(400, 400), (130, 520), (520, 130)])
@pytest.mark.parametrize(
    "window", [(0, 0), (1, 0), (127, 0), (128, 128), (-1, 70), (70, -1), (2**31, 2**40)], ids=str
)
def test_windows(kernel, window, queries, keys, lower_right):
    case = Case(queries=queries, keys=keys, batch=1, window=window, lower_right=lower_right)
    check(kernel, case.arguments(kernel.device), cancellation=0 <= window[0] <= 1)


def test_keys_far_outside_a_window_are_never_read(kernel):
    arguments = Case(queries=130, keys=4096, batch=1, window=(60, 0), lower_right=True)
    arguments = without_gradients(arguments.arguments(kernel.device))
    poisoned = {name: arguments[name].clone() for name in ("key", "value")}
    for tensor in poisoned.values():
        tensor[:, :, :2048] = math.nan
    out, lse = kernel.attend(arguments | poisoned)
    assert_accurate({"out": out, "lse": lse}, arguments)


@pytest.mark.parametrize("scale", [None, 2.0, -0.125])
@pytest.mark.parametrize("softcap", [0.5, 50.0, 1e4])
def test_softcaps(kernel, dtype, softcap, scale):
    case = Case(dtype, queries=70, keys=140, softcap=softcap, scale=scale, causal=True)
    check(kernel, case.arguments(kernel.device))


@pytest.mark.parametrize("queries", [4, 150])
@pytest.mark.parametrize("mask", [Mask(form, "empty_rows") for form in ("bool", "min")], ids=str)
def test_sinks_of_any_size_beside_hidden_rows(kernel, dtype, mask, queries):
    arguments = Case(dtype, queries=queries, keys=140, heads=4, mask=mask).arguments(kernel.device)
    sinks = torch.tensor([-math.inf, -200.0, 3.0, 200.0], device=kernel.device)
    check(kernel, arguments | {"sinks": sinks.requires_grad_()}, lse_gradient=True)


def test_sinks_and_slopes_in_the_query_dtype(kernel, dtype):
    arguments = BASE.but(dtype=dtype, sinks=True, alibi=True).arguments(kernel.device)
    for name in ("sinks", "alibi_slopes"):
        arguments[name] = arguments[name].to(dtype).repeat_interleave(2)[::2]
    check(kernel, without_gradients(arguments, but=["sinks"]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 5, 150])
def test_nothing_past_the_key_lengths_has_any_effect(kernel, dtype, queries, causal):
    lengths = (0, 1, 64, 127, 128, 257, 400)
    case = BASE.but(dtype=dtype, queries=queries, keys=400, batch=len(lengths), key_lengths=lengths)
    arguments = case.but(causal=causal, lower_right=causal).arguments(kernel.device)
    results = check(kernel, arguments, cancellation=queries < 8)
    for entry, length in enumerate(lengths):
        assert not results["dk"][entry, :, length:].any()
        assert not results["dv"][entry, :, length:].any()


@pytest.mark.parametrize("queries", [1, 150])
def test_nan_in_the_bias_past_the_key_lengths(kernel, queries):
    case = BASE.but(queries=queries, key_lengths=(70, 300), mask=Mask(gradient=True))
    arguments = case.arguments(kernel.device)
    for entry, length in enumerate(case.key_lengths):
        arguments["attn_mask"].detach()[entry, :, :, length:] = math.nan
    check(kernel, arguments)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_key_lengths_are_clamped(kernel, index_dtype):
    largest = torch.iinfo(index_dtype).max
    lengths = torch.tensor([-5, largest - 7], dtype=index_dtype, device=kernel.device)
    check(kernel, BASE.arguments(kernel.device) | {"key_lengths": lengths})


def test_attention_passes_every_option_on(device):
    arguments = EVERYTHING.but(dropout=0, scale=0.2).arguments(device)
    with assert_launches("forward"):
        out, lse = sdpa_ext.attention(**arguments, return_lse=True)
    assert_accurate({"out": out.detach(), "lse": lse.detach()}, arguments)


@on(*CUDA_KERNELS)
@pytest.mark.parametrize("mask", [None, Mask("bool", "padding", "B11S")], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_few_queries_choose_the_decode_kernel(kernel, route, dtype, mask):
    case = Case(dtype, 128, queries=1, keys=4096, heads=32, kv_heads=8, mask=mask)
    check(kernel, without_gradients(case.arguments(kernel.device)), route, among={"decode"})


def test_decoding_step_by_step_equals_one_causal_call(kernel):
    options = {"window": (100, 0), "lower_right": True, "softcap": 5.0, "alibi": True}
    case = BASE.but(queries=135, keys=135, sinks=True, **options)
    arguments = without_gradients(case.arguments(kernel.device))
    cache = {name: torch.full_like(arguments[name], math.nan) for name in ("key", "value")}
    steps = []
    for begin, end in itertools.pairwise([0, 120, 124, *range(125, 136)]):
        for name, tensor in cache.items():
            tensor[:, :, begin:end] = arguments[name][:, :, begin:end]
        step = {
            "query": arguments["query"][:, :, begin:end],
            "key_lengths": torch.full((2,), end, device=kernel.device),
        }
        steps.append(kernel.attend(arguments | cache | step))
    out, lse = (torch.cat(parts, dim=2) for parts in zip(*steps, strict=True))
    assert_accurate({"out": out, "lse": lse}, arguments)
