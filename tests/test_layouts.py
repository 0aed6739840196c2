"""Strides, offsets and what lies around a tensor change no result."""

import dataclasses

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import sdpa_ext
from cases import Case, Mask, normal, seeded, without_gradients
from checking import check, noise_like, run
from families import CUDA_KERNELS, on
from layouts import IN_PLACE, LAYOUTS, NEEDING_A_COPY, arrange

BASE = Case(queries=70, keys=140, heads=3)
INPUTS = {"query": "dq", "key": "dk", "value": "dv"}


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_inputs_cut_from_a_buffer_of_nan(kernel, route, dtype, layout):
    case = BASE.but(dtype=dtype, layout=layout, mask=Mask(gradient=True, layout=layout))
    check(kernel, case.arguments(kernel.device), route)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("head_dim", [8, 40, 72, 100, 136, 200])
def test_nan_past_the_head_dim_and_the_last_row(kernel, dtype, head_dim, queries):
    case = BASE.but(dtype=dtype, head_dim=head_dim, queries=queries, layout="sliced")
    check(kernel, case.arguments(kernel.device), cancellation=queries == 1)


@pytest.mark.parametrize("layout", ["transposed", "offset1", "columns"])
@pytest.mark.parametrize("name", INPUTS)
def test_each_input_has_its_own_layout(kernel, route, name, layout):
    arguments = BASE.arguments(kernel.device)
    check(kernel, arguments | {name: arrange(arguments[name], layout)}, route)


def packed(device, dtype):
    qkv = normal((2, 140, 3, 4, 64), dtype, seeded(device))
    views = qkv.permute(2, 0, 3, 1, 4).unbind()
    return {name: view.requires_grad_() for name, view in zip(INPUTS, views, strict=True)}


def test_packed_projection(kernel, route, dtype):
    check(kernel, packed(kernel.device, dtype) | {"is_causal": True}, route)


def expanded(arguments, names, dim):
    views = {name: arguments[name].narrow(dim, 0, 1).expand_as(arguments[name]) for name in names}
    return arguments | {name: view.detach().requires_grad_() for name, view in views.items()}


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("names", [("query",), ("key", "value")], ids="_".join)
def test_expanded_inputs(kernel, route, dtype, names, dim):
    arguments = expanded(BASE.but(dtype=dtype).arguments(kernel.device), names, dim)
    check(kernel, arguments, route, cancellation=dim >= 2)  # Equal keys or equal values cancel.


def test_dims_of_size_one_may_have_any_stride(kernel, route, dtype):
    arguments = Case(dtype, queries=70, keys=140, batch=1, heads=1).arguments(kernel.device)
    for name, tensor in arguments.items():
        arguments[name] = tensor.detach().as_strided(tensor.shape, (3, 7, 64, 1)).requires_grad_()
    check(kernel, arguments, route)


@pytest.mark.parametrize("layout", ["contiguous", "offset1", "offset3"])
@pytest.mark.parametrize("form", ["bool", "bias"])
def test_mask_rows_43_long(kernel, route, dtype, form, layout):
    mask = Mask(form, "random", gradient=form == "bias", layout=layout)
    check(kernel, BASE.but(dtype=dtype, keys=43, mask=mask).arguments(kernel.device), route)


@on(*CUDA_KERNELS)
@pytest.mark.parametrize("head_dim", [8, 128, 256])
@pytest.mark.parametrize("layout", ["contiguous", "offset3", "odd_rows", "columns"])
@pytest.mark.parametrize(
    "mask",
    [Mask("bool", "random"), Mask(gradient=True), Mask(gradient=True, float32=True)],
    ids=str,
)
def test_unaligned_mask_too_large_to_copy(kernel, dtype, mask, layout, head_dim):
    length = 203 if head_dim == 8 else 3 * head_dim + 75
    case = Case(dtype, head_dim, length, length + 2, mask=dataclasses.replace(mask, layout=layout))
    check(kernel, case.arguments(kernel.device))


@on(*CUDA_KERNELS)
@pytest.mark.parametrize("shape", ["BHLS", "1HLS", "B11S", "BHL1"])
@pytest.mark.parametrize("form", ["bool", "bias"])
def test_unaligned_mask_with_other_options(kernel, form, shape):
    mask = Mask(form, "random", shape, gradient=form == "bias", layout="offset1")
    case = BASE.but(keys=139, mask=mask, softcap=5.0, dropout=0.1, key_lengths=(101, 139))
    check(kernel, case.arguments(kernel.device))


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "scalar", "one_row"])
def test_grad_out_of_any_layout(kernel, route, dtype, layout):
    arguments = BASE.but(dtype=dtype).arguments(kernel.device)
    grad_out = noise_like(arguments["query"])
    if layout in LAYOUTS:
        grad_out = arrange(grad_out, layout)
    else:
        grad_out = grad_out[(0,) * (4 if layout == "scalar" else 3)].expand_as(grad_out)
    check(kernel, arguments, route, grad_out=grad_out)


def dims_by_stride(tensor):
    return sorted(range(tensor.dim()), key=tensor.stride)


@pytest.mark.parametrize("head_dim, value_dim", [(64, 64), (64, 32), (20, 20)])
@pytest.mark.parametrize("layout", IN_PLACE)
def test_results_follow_their_inputs_order(kernel, route, layout, head_dim, value_dim):
    case = BASE.but(layout=layout, head_dim=head_dim, value_dim=value_dim)
    arguments = case.arguments(kernel.device)
    results = run(kernel, arguments, route)
    for name, result in [("query", "out"), *INPUTS.items()]:
        assert dims_by_stride(results[result]) == dims_by_stride(arguments[name]), result


@pytest.mark.parametrize(
    "case",
    [
        *(BASE.but(layout=x, mask=Mask(shape="1HLS", gradient=True, layout=x)) for x in LAYOUTS),
        BASE.but(layout="transposed", head_dim=20, value_dim=7),
        BASE.but(layout="transposed", queries=1, kv_heads=1),
        BASE.but(layout="transposed", keys=0),
    ],
    ids=str,
)
def test_strides_equal_the_fake_kernels(kernel, case):
    arguments = case.arguments(kernel.device)
    real = run(kernel, arguments)
    with FakeTensorMode() as mode:
        fakes = {k: mode.from_tensor(x) if torch.is_tensor(x) else x for k, x in arguments.items()}
        fake = run(kernel, fakes)

    def described(results):
        return {name: (x.shape, x.stride(), x.dtype) for name, x in results.items()}

    assert described(real) == described(fake)


def copies(kernel, arguments):
    return sdpa_ext.explain(**arguments, backend=kernel.backend).copies


@on(*CUDA_KERNELS)
def test_explain_reports_the_copies(kernel):
    plain = BASE.arguments(kernel.device)
    assert not copies(kernel, packed(kernel.device, BASE.dtype))
    assert not copies(kernel, expanded(plain, ["key", "value"], 0))
    for layout in IN_PLACE:
        assert not copies(kernel, BASE.but(layout=layout).arguments(kernel.device)), layout
    for layout in NEEDING_A_COPY:
        (copy,) = copies(kernel, plain | {"key": arrange(plain["key"], layout)})
        assert "key" in copy


@on(*CUDA_KERNELS)
@pytest.mark.parametrize(
    "case",
    [
        Case(layout="transposed", heads=8, kv_heads=2),
        Case(layout="sliced", head_dim=72),
        Case(mask=Mask(shape="11LS", layout="expanded"), batch=8, heads=8),
    ],
    ids=str,
)
def test_forward_makes_no_copy(kernel, case):
    """The keys are larger than the results of split keys can be."""
    arguments = without_gradients(case.but(keys=32768).arguments(kernel.device))
    torch.cuda.reset_peak_memory_stats()
    results = kernel.attend(arguments)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert results[0].isfinite().all()
    assert scratch < arguments["key"].nbytes
