"""Never less accurate than stock, on scores like a trained model's and on extreme ones.

The yardstick for each result is the least accurate of PyTorch's fused kernels on the same input,
by relative L2 error against float64.
"""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_ext
from benchmarks.accuracy import PEER_ERROR_LIMIT
from benchmarks.scores import KINDS, add_to_scores
from cases import BF16, FP16, FP32, Case, grid
from checking import check, noise_like, run
from comparison import expected_results, results_of
from families import (
    CPU,
    CUDA_KERNELS,
    EFFICIENT,
    FASTEST,
    FLASH,
    GPU_KERNELS,
    KERNELS,
    PORTABLE,
    assert_launches,
)
from sdpa_ext._measure import relative_error

RESULTS = ("out", "dq", "dk", "dv")
FUSED = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)

# Enough rows that the ratio of two kernels' errors is steady.
PLAIN = Case(batch=4, heads=8, queries=1024, keys=1024)
CAUSAL = PLAIN.but(head_dim=128, causal=True)
DECODING = PLAIN.but(batch=8, queries=8, keys=2048)
ON_CPU = Case(batch=1, heads=2, queries=256, keys=640)
# Under a dominant key, nearly all of a head's error in dK is in one element, so heads are many.
LONG_ON_CPU = Case(FP32, 16, batch=1, heads=16, queries=8, keys=2**17)


def on_every_kernel(*shapes, dtypes=(BF16, FP16, FP32)):
    def cases(shapes, dtypes):
        return [shape.but(dtype=dtype) for shape in shapes for dtype in dtypes]

    return grid((GPU_KERNELS, cases(shapes, dtypes)), ((CPU,), cases([ON_CPU], dtypes)))


def arguments_with(scores, case, device):
    """A case's arguments, with `scores` applied to the query and key before they are rounded."""
    arguments = case.arguments(device)
    query, key = (arguments[name].detach() for name in ("query", "key"))
    for tensor, new in zip((query, key), scores(query.float(), key.float()), strict=True):
        tensor.copy_(new)
    return arguments


def errors_of(results, exact):
    return {name: relative_error(results[name].to(exact[name]), exact[name]) for name in RESULTS}


def exact_results(arguments):
    return expected_results(arguments, noise_like(arguments["query"]))


def stock_errors(arguments, exact, backends):
    """For each result, the largest finite error among the backends that accept the call."""
    errors = []
    for backend in backends:
        with sdpa_kernel(backend), warnings.catch_warnings(), assert_launches():
            warnings.simplefilter("ignore")  # A backend that refuses warns at length.
            try:
                out = F.scaled_dot_product_attention(**arguments)
            except RuntimeError:
                continue
            errors.append(errors_of(results_of(out, None, arguments, noise_like(out)), exact))
    assert errors, "none of PyTorch's fused kernels accepts the call"
    return {name: max(x[name] for x in errors if math.isfinite(x[name])) for name in RESULTS}


def assert_as_accurate_as_stock(kernel, arguments, **options):
    """PyTorch's kernels lack `options`, so their errors are those of the call without them."""
    __tracebackhide__ = True
    exact = exact_results(arguments)
    # On a GPU the portable kernel replaces MATH, whose float32 products it shares.
    replaces_math = kernel is PORTABLE and arguments["query"].dtype == FP32
    stock = stock_errors(arguments, exact, (*FUSED, SDPBackend.MATH) if replaces_math else FUSED)
    with assert_launches("forward", "backward", among=kernel.serving(arguments)):
        results = run(kernel, arguments | options)
    ours = errors_of(results, exact_results(arguments | options) if options else exact)
    limit = PEER_ERROR_LIMIT[arguments["query"].dtype]
    if any(ours[name] > limit * stock[name] for name in RESULTS):
        ratios = (f"{name} {ours[name] / stock[name]:.2f} ({ours[name]:.1e})" for name in RESULTS)
        raise AssertionError(f"over {limit} times stock's error: {', '.join(ratios)}")


@on_every_kernel(PLAIN, CAUSAL, DECODING)
@pytest.mark.parametrize("kind", KINDS)
def test_scores_like_a_models(kernel, case, kind):
    assert_as_accurate_as_stock(kernel, arguments_with(KINDS[kind], case, kernel.device))


WIDE = Case(batch=8, heads=8, queries=256, keys=256)


@grid(([FASTEST], [WIDE.but(head_dim=512), WIDE.but(dtype=FP32, head_dim=192)]))
@pytest.mark.parametrize("kind", KINDS)
def test_wide_heads(kernel, case, kind):
    """In 16 bits, the forward and the backward run in different families."""
    assert_as_accurate_as_stock(kernel, arguments_with(KINDS[kind], case, kernel.device))


def faint_tail(query, key):
    """Beside the first key's weight, each other one is below float32's resolution."""
    first = torch.arange(key.size(2), device=key.device) == 0
    return add_to_scores(query / 2, key, 17.0 * first)


def nearly_uniform(query, key):
    return query / 100, key


@grid(
    ((EFFICIENT, PORTABLE), [Case(FP32, batch=1, queries=64, keys=n) for n in (2**12, 2**17)]),
    ((FLASH,), [Case(FP32, batch=1, heads=16, queries=72, keys=n) for n in (2**12, 2**17)]),
    ((CPU,), [LONG_ON_CPU.but(keys=2**12), LONG_ON_CPU]),
)
@pytest.mark.parametrize(
    "scores, value_mean", [(faint_tail, 0), (nearly_uniform, 0), (nearly_uniform, 1)]
)
def test_long_rows_in_float32(kernel, case, scores, value_mean):
    arguments = arguments_with(scores, case, kernel.device)
    arguments["value"].detach().add_(value_mean)
    assert_as_accurate_as_stock(kernel, arguments)


@grid((CUDA_KERNELS, [PLAIN.but(dtype=FP32), CAUSAL.but(dtype=FP32)]))
@pytest.mark.parametrize("channel", [15, 31, 63, -1])
def test_a_large_channel_anywhere_in_float32(kernel, case, channel):
    """The tensor cores truncate the products that follow it to its precision."""

    def scores(query, key):
        return [x.roll(channel, 3) for x in KINDS["offset"](query, key)]

    assert_as_accurate_as_stock(kernel, arguments_with(scores, case, kernel.device))


@grid((CUDA_KERNELS, [PLAIN.but(dtype=FP32, batch=1), CAUSAL.but(dtype=FP32, batch=1)]))
@pytest.mark.parametrize("size", [1e-30, 1e-15, 1e15, 1e30])
@pytest.mark.parametrize("scaled", ["scores", "values"])
def test_any_magnitude_in_float32(kernel, case, scaled, size):
    arguments = case.arguments(kernel.device)
    factors = {"query": size, "key": 1 / size} if scaled == "scores" else {"value": size}
    for name, factor in factors.items():
        arguments[name].detach().mul_(factor)
    assert_as_accurate_as_stock(kernel, arguments)


@pytest.mark.parametrize("kind", [*KINDS, "faint_tail"])
def test_batch_invariant_sums(kind):
    case = ON_CPU.but(dtype=FP32) if kind in KINDS else LONG_ON_CPU
    arguments = arguments_with(KINDS.get(kind, faint_tail), case, "cpu")
    with sdpa_ext.sdpa_kernel(batch_invariant=True):
        assert_as_accurate_as_stock(CPU, arguments)


@on_every_kernel(CAUSAL, DECODING)
@pytest.mark.parametrize("softcap", [30.0, 1e3, 1e6, 1e12, 3e38])
def test_large_softcap(kernel, case, softcap):
    """Such a cap hardly changes normal scores, so it must not change their error."""
    assert_as_accurate_as_stock(kernel, case.arguments(kernel.device), softcap=softcap)


@grid((KERNELS, [Case(dtype, queries=n) for dtype in (BF16, FP16, FP32) for n in (8, 200)]))
@pytest.mark.parametrize("softcap", [1e-3, 0.1, 3.0])
def test_small_softcap(kernel, case, softcap):
    """No fused kernel computes anything like it, so plain operations are the yardstick."""
    check(kernel, case.but(softcap=softcap).arguments(kernel.device))


@on_every_kernel(PLAIN, DECODING, dtypes=(BF16, FP32))
@pytest.mark.parametrize("kind", ["peaked4", "rising"])
def test_huge_values(kernel, case, kind):
    """Weights made with a stale maximum are far above 1, and would overflow these."""
    arguments = arguments_with(KINDS[kind], case, kernel.device)
    arguments["value"].detach().mul_(1e33)
    assert_as_accurate_as_stock(kernel, arguments)
