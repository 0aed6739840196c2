"""SDPA on nested tensors of the jagged layout."""

import contextlib
from functools import partial

import pytest
import torch
from entry_points import (
    KEY_LENGTHS,
    LENGTHS,
    each_way,
    jagged,
    run_as,
    sdpa,
    through_jagged,
)
from target import (
    DEVICE,
    SMALL,
    assert_attends,
    detached,
    runs,
    served,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nested._internal import nested_tensor
from torch.nested._internal import ops as jagged_ops
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    nested_view_from_values_offsets_lengths,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa_ext
from cases import BF16, FP32
from comparison import assert_accurate
from sdpa_ext.integrations import jagged_views

TENSORS = ("query", "key", "value")

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.mark.parametrize(
    "case, key_lengths, way, knows_longest",
    [
        (SMALL.but(causal=True), LENGTHS, "eager", False),
        (SMALL.but(causal=True), LENGTHS, "inductor", True),
        (SMALL.but(kv_heads=2, value_dim=16, scale=0.3), KEY_LENGTHS, "eager", True),
        (SMALL.but(dtype=FP32), KEY_LENGTHS, "aot_eager", False),
    ],
    ids=str,
)
def test_jagged(case, key_lengths, way, knows_longest):
    arguments = case.ragged_arguments(DEVICE, LENGTHS, key_lengths)
    with served("forward", "backward"):
        assert_attends(through_jagged(run_as(way, sdpa), knows_longest), arguments)


def test_a_graph_breaks_to_read_the_longest_jagged_sequence():
    def attend(query, key, value, cu_seq_q, **_):
        tensors = [jagged(x, cu_seq_q) for x in (query, key, value)]
        return sdpa(*tensors).transpose(1, 2).values(), None

    arguments = SMALL.ragged_arguments(DEVICE, LENGTHS, LENGTHS)
    with served("forward", "backward"):
        assert_attends(torch.compile(attend, backend="aot_eager"), arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_jagged_causality_has_the_diagonal_of_the_kernel_that_pytorch_would_run(dtype):
    case = SMALL.but(dtype=dtype, causal=True)
    arguments = detached(case.ragged_arguments("cuda", LENGTHS, KEY_LENGTHS))
    with runs():
        expected, _ = through_jagged(sdpa)(**arguments)
    with served("forward"):
        found, _ = through_jagged(sdpa)(**arguments)
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-2 if dtype == BF16 else 1e-5)


def test_jagged_under_autocast_and_in_inference_mode():
    arguments = detached(SMALL.but(dtype=BF16).ragged_arguments(DEVICE, LENGTHS, LENGTHS))
    with served("forward"), torch.inference_mode(), torch.autocast(DEVICE, BF16):
        wide = arguments | {name: arguments[name].float() for name in TENSORS}
        out, _ = through_jagged(sdpa)(**wide)
    assert_accurate({"out": out}, arguments)


@pytest.mark.parametrize("create_graph, way", [(False, "aot_eager"), (True, "eager")])
def test_a_jagged_gradient_goes_on_to_the_layer_before(create_graph, way):
    rows = torch.randn(12, 2, 16, device=DEVICE, requires_grad=True)
    offsets = torch.tensor([0, 5, 12], device=DEVICE)
    x = run_as(way, lambda x: x.sin())(jagged(rows, offsets, 7))
    with served("forward", "backward"):
        out = sdpa(x, x, x).transpose(1, 2).values()
        (found,) = torch.autograd.grad(out.square().sum(), rows, create_graph=create_graph)
    out = sdpa_ext.varlen_attention(*[rows.sin()] * 3, offsets, offsets, 7, 7)
    torch.testing.assert_close(found, torch.autograd.grad(out.square().sum(), rows)[0])
    assert found.requires_grad == create_graph


@pytest.mark.parametrize("changed", ["input", "constant"])
def test_a_jagged_input_changed_before_the_backward_is_noticed(changed):
    rows = torch.randn(12, 2, 16, device=DEVICE, requires_grad=True)
    x = jagged(rows, torch.tensor([0, 5, 12], device=DEVICE), 7).sin()
    constant = x.detach().cos()
    with sdpa_ext.sdpa_kernel(strict=True), pytest.raises(RuntimeError, match="inplace"):
        out = sdpa(constant, x, x)
        with torch.no_grad():
            {"input": x, "constant": constant}[changed].mul_(2)
        out.values().sum().backward()


def test_a_jagged_output_may_change_before_the_backward():
    rows = torch.randn(12, 2, 16, device=DEVICE, requires_grad=True)

    def gradient(change):
        x = jagged(rows, torch.tensor([0, 5, 12], device=DEVICE), 7).sin()
        with sdpa_ext.sdpa_kernel(strict=True):
            out = sdpa(x, x, x)
        with torch.no_grad():
            change(out)
        return torch.autograd.grad(out.values().sum(), rows)

    torch.testing.assert_close(gradient(lambda out: out.mul_(2)), gradient(lambda out: None))


def test_a_jagged_output_may_change_in_place_with_a_gradient():
    rows = torch.randn(12, 2, 16, device=DEVICE, requires_grad=True)
    x = jagged(rows, torch.tensor([0, 5, 12], device=DEVICE), 7)
    with sdpa_ext.sdpa_kernel(strict=True):
        outs = sdpa(x, x, x).mul_(2), sdpa(x, x, x) * 2
    gradients = [torch.autograd.grad(out.values().sum(), rows, retain_graph=True) for out in outs]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("longest", [None, 7])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_jagged_output_is_the_view_that_pytorch_would_make(mode, longest):
    def traits(x):
        names = ["shape", "dtype", "requires_grad", "_maybe_min_seqlen", "_maybe_max_seqlen"]
        kinds = type(x), type(x.grad_fn), x._is_view(), x.is_inference()
        return [getattr(x, name) for name in names], kinds, x.stride(), vars(x._values)

    offsets = torch.tensor([0, 5, 12], device=DEVICE)
    with mode(), served("forward"):
        x = jagged(torch.randn(12, 2, 16, device=DEVICE, requires_grad=True), offsets, longest)
        out = sdpa(x, x, x)
        rows = out._values.transpose(0, 1).clone().transpose(0, 1)
        bounds = x._maybe_min_seqlen, longest
        expected = nested_view_from_values_offsets_lengths(rows, offsets, None, 2, *bounds)
        assert traits(out) == traits(expected)


def test_an_earlier_trace_leaves_no_mark_on_an_eager_output(monkeypatch):
    """PyTorch makes the dummy of its views once, and so a trace may leave a fake one."""
    monkeypatch.setattr(nested_tensor, "_dummy_instance", None)
    with FakeTensorMode(shape_env=ShapeEnv()):
        nested_tensor._nt_view_dummy()
    jagged_views._dummy.cache_clear()
    x = NestedTensor(torch.randn(12, 2, 16, device=DEVICE), torch.tensor([0, 5, 12], device=DEVICE))
    with served("forward"):
        out = sdpa(*[x.transpose(1, 2)] * 3)
    assert vars(out._values).keys() == vars(x._values).keys()


def test_an_eager_jagged_call_skips_pytorchs_slow_constructor(monkeypatch):
    x = jagged(torch.randn(12, 2, 16, device=DEVICE), torch.tensor([0, 5, 12], device=DEVICE), 7)
    with sdpa_ext.sdpa_kernel(strict=True):
        expected = sdpa(x, x, x).values()
        monkeypatch.setattr(type(x), "__init__", None)
        assert torch.equal(sdpa(x, x, x).values(), expected)


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize("lengths", [None, (3, 4)])
def test_a_jagged_tensor_answers_as_it_does_with_the_switch_off(lengths, fake):
    def answers():
        values = torch.ops.aten.values(x)
        traits = values.shape, values.stride(), values.requires_grad, values._is_view()
        storage = values.untyped_storage()._cdata
        return x.shape, x.stride(), x.layout, x.dim(), type(values), traits, storage

    rows, offsets = torch.randn(12, 2, 16, requires_grad=True), torch.tensor([0, 5, 12])
    x = torch.nested.nested_tensor_from_jagged(rows, offsets, lengths and torch.tensor(lengths))
    x = x.transpose(1, 2).detach().requires_grad_()
    if fake:
        x = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(x)
    stock, expected = vars(NestedTensor)["__torch_dispatch__"], answers()
    with sdpa_ext.sdpa_kernel(strict=True):
        assert vars(NestedTensor)["__torch_dispatch__"] is not stock
        assert answers() == expected
    assert vars(NestedTensor)["__torch_dispatch__"] is stock


def test_a_jagged_step_looks_no_op_up_and_gives_what_pytorch_would_construct(monkeypatch):
    def traits(x):
        shape = x.shape, x.stride(), x.storage_offset(), x.untyped_storage().size()
        kind = x.dtype, x.device, x.layout, x.requires_grad, torch._C._dispatch_keys(x)
        return shape, kind, x._ragged_idx, x._lengths, x._maybe_max_seqlen

    offsets = torch.tensor([0, 5, 12], device=DEVICE)
    x, grad_out = (jagged(torch.randn(12, 2, 16, device=DEVICE), offsets, 7) for _ in range(2))
    x, constant = x.detach().requires_grad_(), x
    with sdpa_ext.sdpa_kernel(strict=True):
        sdpa(x, x, x)  # The first call makes the view's dummy.
        with monkeypatch.context() as patch:
            patch.setattr(jagged_ops, "lookup_jagged", None)
            (found,) = torch.autograd.grad(sdpa(x, constant, constant), x, grad_out)
    bounds = x._metadata_cache
    expected = NestedTensor(found._values, offsets, _ragged_idx=2, _metadata_cache=bounds)
    assert traits(found) == traits(expected)


def test_jagged_outputs_of_any_lengths_share_a_compiled_graph():
    compiled = run_as("aot_eager", lambda out, x: out.sin() + x)
    for index, (middle, total) in enumerate([(5, 12), (9, 20)]):
        rows = torch.randn(total, 2, 16, device=DEVICE, requires_grad=True)
        x = jagged(rows, torch.tensor([0, middle, total], device=DEVICE), total - middle)
        with sdpa_ext.sdpa_kernel(strict=True):
            out = sdpa(x, x, x)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found, expected = (
                torch.autograd.grad(each.values().sum(), rows, retain_graph=True)
                for each in (compiled(out, x), out.sin() + x)
            )
        torch.testing.assert_close(found, expected)


def test_jagged_under_checkpointing():
    with sdpa_ext.sdpa_kernel(strict=True):
        attend = through_jagged(partial(checkpoint, sdpa, use_reentrant=False))
        assert_attends(attend, SMALL.ragged_arguments(DEVICE, LENGTHS, KEY_LENGTHS))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, partial(FlopCounterMode, display=False)])
def test_jagged_has_a_second_derivative(mode):
    """The input is a leaf, as PyTorch has no second derivative of nested_tensor_from_jagged."""
    rows, grad_out = torch.randn(2, 12, 2, 16, device=DEVICE)
    offsets = torch.tensor([0, 5, 12], device=DEVICE)
    x = jagged(rows, offsets, 7).detach().requires_grad_()
    with sdpa_ext.sdpa_kernel(strict=True):
        with mode():
            out = sdpa(x, x, x)
        (first,) = torch.autograd.grad(out, x, jagged(grad_out, offsets, 7), create_graph=True)
        (found,) = torch.autograd.grad(first.values().square().sum(), x)
    rows = rows.clone().requires_grad_()
    out = sdpa_ext.varlen_attention(rows, rows, rows, offsets, offsets, 7, 7)
    (first,) = torch.autograd.grad(out, rows, grad_out, create_graph=True)
    (expected,) = torch.autograd.grad(first.square().sum(), rows)
    torch.testing.assert_close(found.transpose(1, 2).values(), expected, rtol=1e-4, atol=1e-3)


def test_jagged_with_gaps_is_refused_by_name():
    offsets, lengths = torch.tensor([[0, 5, 12], [0, 3, 4]], device=DEVICE)
    rows = torch.randn(12, 2, 16, device=DEVICE)
    x = torch.nested.nested_tensor_from_jagged(rows, offsets, lengths[1:]).transpose(1, 2)
    with served(), pytest.raises(RuntimeError, match="gaps between the sequences"):
        sdpa(x, x, x)


@each_way
def test_a_jagged_value_must_have_the_keys_lengths(way):
    rows = torch.randn(7, 2, 16)
    key, same, other = (jagged(rows.clone(), torch.tensor([0, n, 7]), 4) for n in (3, 3, 4))
    attend = run_as(way, sdpa)
    with sdpa_ext.sdpa_kernel(strict=True):
        assert torch.equal(attend(key, key, same).values(), sdpa(key, key, key).values())
        with pytest.raises(RuntimeError, match="value must have the key's lengths"):
            attend(key, key, other)
