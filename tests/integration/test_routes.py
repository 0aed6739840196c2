"""PyTorch's other entry points reach our kernels while the switch is on, and not afterwards."""

import contextlib
import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from target import (
    DEVICE,
    ENTRIES,
    SMALL,
    assert_attends,
    detached,
    output_of,
    runs,
    served,
    start_python,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nested._internal import ops as jagged_ops
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    nested_view_from_values_offsets_lengths,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, causal_lower_right, causal_upper_left
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa_ext
from cases import BF16, FP32, Mask
from comparison import assert_accurate
from families import launches
from pages import paginate
from sdpa_ext.integrations import routes

TENSORS = ("query", "key", "value")
LENGTHS, KEY_LENGTHS = (70, 3, 130), (90, 4, 170)
VARLEN_OPTIONS = inspect.signature(varlen_attn).parameters

each_way = pytest.mark.parametrize("way", ["eager", "aot_eager"])


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def run_as(way, function):
    return function if way == "eager" else torch.compile(function, backend=way, fullgraph=True)


def jagged(rows, offsets, longest=None):
    bounds = {} if longest is None else {"min_seqlen": 1, "max_seqlen": longest}
    return torch.nested.nested_tensor_from_jagged(rows, offsets, **bounds).transpose(1, 2)


def through_jagged(attend, knows_longest=True):
    """`attend` takes jagged tensors, and the result takes the arguments of varlen_attention."""

    def function(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, alignment=None, **options):
        query_offsets = cu_seq_q.long()
        key_offsets = query_offsets if torch.equal(cu_seq_q, cu_seq_k) else cu_seq_k.long()
        query = jagged(query, query_offsets, max_q if knows_longest else None)
        key, value = (
            jagged(x, key_offsets, max_k if knows_longest else None) for x in (key, value)
        )
        out = attend(query, key, value, **options)
        assert out.shape[:3] == query.shape[:3]
        return out.transpose(1, 2).values(), None

    return function


def sdpa(*arguments, **options):
    return F.scaled_dot_product_attention(*arguments, **options)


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


def through_varlen(is_causal=False, alignment=None, window_size=(-1, -1), **arguments):
    window = (window_size[0], 0) if is_causal else window_size
    if "enable_gqa" not in VARLEN_OPTIONS:
        arguments.pop("enable_gqa", None)
    if "key_lengths" in arguments:
        arguments["seqused_k"] = arguments.pop("key_lengths")
    return varlen_attn(**arguments, window_size=window, return_aux=AuxRequest(lse=True))


@pytest.mark.parametrize(
    "case, way",
    [
        (SMALL, "eager"),
        (SMALL.but(causal=True, kv_heads=2, scale=0.3), "eager"),
        (SMALL.but(window=(9, 4)), "aot_eager"),
        (SMALL.but(causal=True), "inductor"),
    ],
    ids=str,
)
def test_varlen_attn(case, way):
    arguments = case.but(lower_right=True).ragged_arguments(DEVICE, LENGTHS, KEY_LENGTHS)
    with served("forward", "backward"):
        assert_attends(run_as(way, through_varlen), arguments)


@each_way
def test_varlen_attn_in_inference_mode(way):
    case = SMALL.but(causal=True, lower_right=True)
    if "seqused_k" in VARLEN_OPTIONS:
        case = case.but(key_lengths=(80, 3, 150))
    arguments = detached(case.ragged_arguments(DEVICE, LENGTHS, KEY_LENGTHS))
    with served("forward"), torch.inference_mode():
        out, lse = run_as(way, through_varlen)(**arguments)
    assert_accurate({"out": out, "lse": lse}, arguments)


@pytest.mark.gpu
def test_varlen_attn_agrees_with_pytorchs_kernel_which_keeps_what_we_decline():
    case = SMALL.but(causal=True, window=(20, 0))
    arguments = case.ragged_arguments("cuda", LENGTHS, KEY_LENGTHS)

    def step():
        out, lse = through_varlen(**arguments)
        return out, lse, torch.autograd.grad(out.sum(), arguments["value"])

    with served(), sdpa_kernel(SDPBackend.FLASH_ATTENTION), sdpa_ext.record() as report:
        expected = step()
    assert "ran 0 of 1 attention call." in str(report)
    with served("forward", "backward"):
        torch.testing.assert_close(step(), expected, rtol=2e-2, atol=5e-2)


@pytest.mark.skipif("block_table" not in VARLEN_OPTIONS, reason="this torch has no paged caches")
@pytest.mark.parametrize("compiled", [False, True])
def test_varlen_attn_on_a_paged_cache(compiled):
    case = SMALL.but(kv_heads=2, window=(-1, 0), lower_right=True)
    arguments = detached(case.ragged_arguments(DEVICE, (5, 1, 1), (9, 40, 1)))
    given = paginate(arguments, 16)
    given["seqused_k"] = given.pop("key_lengths")
    del given["alignment"]
    torch.compiler.reset()
    attend = (
        torch.compile(varlen_attn, fullgraph=True, backend="aot_eager") if compiled else varlen_attn
    )
    with served("forward"):
        assert_accurate({"out": attend(**given)}, arguments)


@pytest.mark.skipif("num_splits" not in VARLEN_OPTIONS, reason="this torch has no more options")
def test_an_option_of_varlen_attn_that_we_lack_is_refused_by_name():
    arguments = SMALL.ragged_arguments(DEVICE, LENGTHS, LENGTHS)
    with served(), pytest.raises(RuntimeError, match="num_splits"):
        varlen_attn(**arguments, num_splits=1)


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


@each_way
def test_override_takes_calls_in_pytorchs_blocks(way):
    arguments = SMALL.but(keys=24, causal=True).arguments(DEVICE)

    def inside(backend):
        def attend(**arguments):
            with sdpa_kernel(backend):
                return ENTRIES["sdpa"](**arguments)

        return run_as(way, attend)

    with served():
        inside(SDPBackend.FLASH_ATTENTION)(**arguments)
    with sdpa_ext.sdpa_kernel(strict=True, override=True):
        with runs("forward", "backward"):
            assert_attends(inside(SDPBackend.FLASH_ATTENTION), arguments)
        with runs():
            inside(SDPBackend.MATH)(**arguments)


def test_the_other_routes_obey_pytorchs_blocks_too():
    packed = detached(SMALL.ragged_arguments(DEVICE, LENGTHS, LENGTHS))
    dense = detached(SMALL.arguments(DEVICE))
    for backends in ([], [SDPBackend.CUDNN_ATTENTION]):
        with (
            sdpa_ext.sdpa_kernel(strict=True, override=True),
            sdpa_kernel([SDPBackend.MATH, *backends]),
            launches() as launched,
        ):
            through_jagged(sdpa)(**packed)
            sdpa(**dense, attn_mask=causal_lower_right(24, 40))
        assert sum(launched.values()) == 2 * len(backends)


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


@pytest.mark.gpu
@pytest.mark.hopper
def test_auto_takes_every_route_on_hopper():
    packed = SMALL.ragged_arguments(DEVICE, LENGTHS, LENGTHS)
    with sdpa_ext.sdpa_kernel(), sdpa_ext.record() as report:
        through_jagged(sdpa)(**packed)
        through_varlen(**packed)
        sdpa(**SMALL.arguments(DEVICE), attn_mask=causal_lower_right(24, 40))
    assert "ran 3 of 3" in str(report)


def test_disable_restores_everything():
    from torch.nested._internal import ops

    names = [
        "aten::scaled_dot_product_attention",
        "aten::_native_multi_head_attention",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        "torch_attn::_varlen_attn",
    ]

    def state():
        tables = [torch._C._dispatch_dump_table(name) for name in names]
        return [*tables, vars(CausalBias)["_dispatch"], ops.jagged_scaled_dot_product_attention]

    before = state()
    sdpa_ext.enable()
    try:
        with sdpa_ext.record():
            assert sdpa_ext.is_enabled()
            assert all(old != new for old, new in zip(before, state(), strict=True))
    finally:
        sdpa_ext.disable()
    assert state() == before and not sdpa_ext.is_enabled()


def test_a_route_whose_interface_has_moved_stays_off_alone(monkeypatch):
    from torch.nested._internal import ops

    monkeypatch.setattr(sdpa_ext._record, "broken_routes", {})
    monkeypatch.delattr(ops, "jagged_scaled_dot_product_attention")
    with served("forward"), sdpa_ext.record() as report:
        through_varlen(**SMALL.ragged_arguments(DEVICE, LENGTHS, LENGTHS))
        assert "jagged" not in routes._installed
    assert "The jagged route is off: KeyError" in str(report)


LATE_IMPORTS = """
import sys, torch
before = set(sys.modules)
import sdpa_ext
sdpa_ext.enable(strict=True)
loaded = [name for name in set(sys.modules) - before if name.startswith("torch.")]
assert not loaded, loaded

from torch.nn.attention.varlen import varlen_attn
rows, offsets = torch.randn(5, 2, 8), torch.tensor([0, 2, 5])
x = torch.nested.nested_tensor_from_jagged(rows, offsets).transpose(1, 2)
with sdpa_ext.record() as report:
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
    varlen_attn(rows, rows, rows, offsets, offsets, 3, 3)
print(report)
"""


def test_the_switch_imports_nothing_and_serves_what_is_imported_later():
    output = output_of(start_python("-c", LATE_IMPORTS))
    assert "ran 2 of 2" in output and "Warning" not in output
