"""Masks that reach our kernels as they are: causal biases, subclasses and bool tensors."""

import contextlib

import pytest
import torch
from entry_points import (
    run_as,
    sdpa,
)
from target import (
    DEVICE,
    ENTRIES,
    SMALL,
    assert_attends,
    detached,
    runs,
    served,
)
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode

import sdpa_ext
from cases import FP32, Mask
from comparison import assert_accurate

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def through_bias(attend, make_bias):
    def function(query, key, value, is_causal, alignment=None, **options):
        bias = make_bias(query.size(-2), key.size(-2))
        return attend(query, key, value, attn_mask=bias, **options), None

    return function


@pytest.mark.parametrize("way", ["eager", "inductor"])
@pytest.mark.parametrize("queries, keys", [(24, 140), (140, 24)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_causal_lower_right(way, queries, keys):
    case = SMALL.but(causal=True, lower_right=True, kv_heads=2, queries=queries, keys=keys)
    with served("forward", "backward"), sdpa_ext.record() as report:
        assert_attends(through_bias(run_as(way, sdpa), causal_lower_right), case.arguments(DEVICE))
    assert "causal, lower right" in str(report) and "mask" not in str(report)


@pytest.mark.parametrize(
    "attend, way",
    [
        (sdpa_ext.attention, "eager"),
        (sdpa_ext.attention, "aot_eager"),
        (lambda *tensors, **rest: torch.ops.sdpa_ext.flash_attention(*tensors, **rest)[0], "eager"),
    ],
    ids=["attention", "compiled", "op"],
)
@pytest.mark.parametrize("make_bias", [causal_upper_left, causal_lower_right])
def test_our_own_calls_take_a_causal_bias(attend, way, make_bias):
    arguments = SMALL.but(causal=True, lower_right=make_bias is causal_lower_right).arguments(
        DEVICE
    )
    with runs("forward", "backward"):
        assert_attends(through_bias(run_as(way, attend), make_bias), arguments)


@pytest.mark.parametrize(
    "case",
    [SMALL.but(window=(5, 30)), SMALL.but(alibi=True), SMALL.but(key_lengths=(40, 17))],
    ids=str,
)
def test_a_causal_bias_leaves_the_other_options_their_diagonal(case):
    arguments, bias = detached(case.arguments(DEVICE)), causal_lower_right(24, 40)
    out = sdpa_ext.attention(**arguments, attn_mask=bias)
    assert type(out) is torch.Tensor
    assert_accurate({"out": out}, arguments | {"attn_mask": bias._materialize(DEVICE)})


@pytest.mark.parametrize("function", [sdpa_ext.attention, sdpa_ext.explain])
def test_a_mask_that_is_not_what_it_stores_is_refused(function):
    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs)

    arguments = SMALL.arguments(DEVICE)
    with runs(), pytest.raises(TypeError, match="attn_mask is a Lazy"):
        function(**arguments, attn_mask=torch.zeros(24, 40, device=DEVICE).as_subclass(Lazy))
    with runs(), pytest.raises(ValueError, match="CausalBias for 8 queries and 8 keys"):
        function(**arguments, attn_mask=causal_upper_left(8, 8))


@pytest.mark.parametrize(
    "subclass, way",
    [(torch.nn.Parameter, "aot_eager"), (type("Tagged", (torch.Tensor,), {}), "eager")],
)
def test_a_mask_of_an_ordinary_subclass_is_read(subclass, way):
    arguments = detached(SMALL.but(mask=Mask()).arguments(DEVICE))
    mask = torch.Tensor._make_subclass(subclass, arguments["attn_mask"])
    out = run_as(way, sdpa_ext.attention)(**arguments | {"attn_mask": mask})
    assert_accurate({"out": out.as_subclass(torch.Tensor)}, arguments)


@pytest.mark.parametrize("way", ["eager", "inductor"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_bool_mask_reaches_us_unconverted(way, mode):
    arguments = SMALL.but(mask=Mask("bool", "empty_rows", "B1LS", layout="expanded")).arguments(
        DEVICE
    )
    attend = run_as(way, ENTRIES["sdpa"])
    with sdpa_ext.sdpa_kernel(strict=True), sdpa_ext.record() as report:
        if mode is contextlib.nullcontext:
            assert_attends(attend, arguments)
        else:
            with mode():
                out, _ = attend(**detached(arguments))
            assert_accurate({"out": out}, arguments)
    assert "ran 1 of 1" in str(report) and "bool mask" in str(report)


def test_an_expanded_bool_mask_is_never_filled_out():
    class Largest(TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results = func(*args, **(kwargs or {}))
            for x in results if isinstance(results, tuple) else [results]:
                self.bytes = max(self.bytes, x.untyped_storage().nbytes())
            return results

    case = SMALL.but(queries=256, keys=256, head_dim=8)
    arguments = case.but(mask=Mask("bool", "padding", "B11S", layout="expanded")).arguments(DEVICE)
    with served("forward"), Largest() as largest:
        sdpa(**arguments)
    assert largest.bytes <= arguments["query"].nbytes


@pytest.mark.parametrize("way", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_bool_mask_may_change_before_the_backward(mode, way):
    def attend(attn_mask, **arguments):
        with mode():
            scratch = attn_mask.clone()
        out = run_as(way, sdpa)(**arguments, attn_mask=scratch)
        with mode():
            scratch.fill_(True)
        return out, None

    with served("forward", "backward"):
        assert_attends(attend, SMALL.but(mask=Mask("bool", "random")).arguments(DEVICE))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_function_may_change_its_bool_mask(dynamic):
    def attend(attn_mask, **arguments):
        scratch = attn_mask.clone()
        out = sdpa(**arguments, attn_mask=scratch.expand(2, 4, -1, -1))
        scratch[..., 0] = True
        return out, None

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with served("forward", "backward"):
        assert_attends(compiled, SMALL.but(mask=Mask("bool", "random", "11LS")).arguments(DEVICE))


def test_a_large_bool_mask_may_change_too():
    query = torch.randn(1, 1, 2100, 8, device=DEVICE, requires_grad=True)
    mask = torch.ones(2100, 2100, dtype=torch.bool, device=DEVICE).tril()
    with sdpa_ext.sdpa_kernel(strict=True):
        expected = torch.autograd.grad(sdpa(query, query, query, mask).sum(), query)
        out = sdpa(query, query, query, mask)
        mask.fill_(True)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), query), expected)


def test_a_bool_mask_that_auto_declines_runs_as_on_stock():
    arguments = SMALL.but(dtype=FP32, mask=Mask("bool", "random")).arguments("cpu")
    expected = sdpa(**arguments)
    for mode in (contextlib.nullcontext, torch.inference_mode):
        with sdpa_ext.sdpa_kernel(), runs(), mode():
            assert torch.equal(sdpa(**arguments), expected)
