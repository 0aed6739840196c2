"""Forward mode and second derivatives, in tiles, against float64."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import func
from torch.utils.flop_counter import FlopCounterMode

import reference
import sdpa_ext
from cases import BF16, FP16, FP32, FP64, Case, Mask, grid, tensors
from comparison import assert_derivatives_accurate
from differentiation import (
    WAYS,
    as_function,
    check,
    directions,
    every_way,
    grad_of_grad,
    leaves_of,
    noise,
    project,
)
from families import CPU, FLASH, PORTABLE, assert_launches, on

# On the CPU this is two tiles of keys, and three of queries.
LONG = Case(FP64, head_dim=16, queries=300, keys=600, heads=4, kv_heads=2, value_dim=8)
SHORT = LONG.but(queries=24, keys=40)
EVERY_OPTION = {"causal": True, "lower_right": True, "softcap": 2.0, "alibi": True, "sinks": True}
CASES = [
    LONG,
    LONG.but(**EVERY_OPTION, window=(400, 0), mask=Mask(shape="HLS", gradient=True)),
    LONG.but(dropout=0.3, mask=Mask("bias", "empty_rows", "B1LS", gradient=True)),
    SHORT.but(mask=Mask("bool", "empty_rows"), scale=-0.3, layout="transposed"),
    SHORT.but(mask=Mask(shape="B11S", gradient=True), key_lengths=(33, 0), sinks=True),
    SHORT.but(queries=50, causal=True, lower_right=True),
    *(LONG.but(dtype=dtype, head_dim=64, causal=True) for dtype in (FP32, FP16, BF16)),
    SHORT.but(dtype=BF16, mask=Mask(shape="HLS", gradient=True, float32=True), softcap=3.0),
]


@every_way
@grid(((CPU, PORTABLE), CASES), ((FLASH,), [case for case in CASES if case.dtype == FP32]))
def test_dense(kernel, case, way):
    check(kernel, way, case.arguments(kernel.device))


@every_way
@on(CPU, FLASH)
def test_ragged(kernel, way):
    case = LONG.but(**EVERY_OPTION)
    check(kernel, way, case.ragged_arguments(kernel.device, (5, 0, 140, 3), (9, 4, 530, 0)))


@every_way
@on(CPU)
@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 8), (7, 8), (7, 3), (7,)),
        ((2, 3, 2, 5, 8), (3, 1, 7, 8), (2, 1, 2, 7, 3), (2, 1, 1, 5, 7)),
        ((2, 2, 5, 8), (2, 2, 0, 8), None, None),
        ((2, 2, 0, 8), (2, 2, 7, 8), None, None),
    ],
    ids=["two_dims", "broadcast_in_slices", "no_keys", "no_queries"],
)
def test_shapes(kernel, way, shapes):
    check(kernel, way, tensors("cpu", FP64, *shapes))


@every_way
@on(CPU)
@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask", "sinks"])
def test_one_input_alone(kernel, way, name):
    arguments = SHORT.but(**EVERY_OPTION, mask=Mask(gradient=True)).arguments("cpu")
    for other in leaves_of(arguments).keys() - {name}:
        arguments[other] = arguments[other].detach()
    if name == "value" and way is grad_of_grad:  # The reference needs a graph to differentiate.
        arguments["key"].requires_grad_()
    assert_derivatives_accurate(way, lambda **given: kernel.attend(given), arguments)


@every_way
@on(CPU)
def test_a_row_of_the_lowest_number_is_not_masked(kernel, way):
    arguments = SHORT.but(dtype=FP32, mask=Mask("min", "empty_rows")).arguments("cpu")
    check(kernel, way, arguments)


@every_way
def test_nothing_but_our_ops_multiplies(way):
    """So no scores are held, under torch.func either, which asks every gradient for a graph."""
    arguments = SHORT.but(**EVERY_OPTION, mask=Mask(gradient=True)).arguments("cpu")
    with FlopCounterMode(display=False) as counter:
        way(torch.ops.sdpa_ext.flash_attention, arguments)
    assert {op.__name__ for op in counter.get_flop_counts()["Global"]} == {
        f"_{x}" for x in WAYS[way]
    }


def test_a_loss_on_the_primal_runs_only_the_backward(device):
    arguments = SHORT.but(dtype=FP32).arguments(device)
    query = arguments.pop("query")
    with assert_launches("jvp", "backward"):
        attend = lambda query: sdpa_ext.attention(query, **arguments)  # noqa: E731
        out, tangent = func.jvp(attend, (query,), (noise(query, 0),))
        (gradient,) = torch.autograd.grad((out - tangent.detach()).square().sum(), query)
    (expected,) = torch.autograd.grad((attend(query) - tangent.detach()).square().sum(), query)
    torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.3, "softcap": 1.0, "sinks": True, "kv_heads": 1},
        {"key_lengths": (5, 2), "mask": Mask(shape="B11S", gradient=True), "value_dim": 2},
    ],
    ids=["dropout", "key_lengths"],
)
def test_finite_differences(options):
    arguments = Case(FP64, head_dim=3, queries=4, keys=5, **options).arguments("cpu")
    leaves = leaves_of(arguments)

    def function(*inputs):
        attend = as_function(torch.ops.sdpa_ext.flash_attention, arguments)
        return attend(dict(zip(leaves, inputs, strict=True)))

    def tangents(*inputs):
        return func.jvp(function, inputs[: len(leaves)], inputs[len(leaves) :])[1]

    def gradients(*inputs):
        return torch.autograd.grad(project(*function(*inputs)), inputs, create_graph=True)

    inputs = [x.detach().nan_to_num().requires_grad_() for x in leaves.values()]
    both = [*inputs, *(x.requires_grad_() for x in directions(arguments).values())]
    batched = "dropout" not in options  # PyTorch's older vmap refuses random operations.
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=batched, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(
        function, inputs, check_fwd_over_rev=True, check_batched_grad=batched, fast_mode=True
    )
    assert torch.autograd.gradcheck(tangents, both, fast_mode=True)
    # Third derivatives.
    assert torch.autograd.gradgradcheck(tangents, both, fast_mode=True)
    assert torch.autograd.gradgradcheck(gradients, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_a_dual_output_may_be_changed_in_place_before_the_backward():
    def gradients(attend):
        arguments = tensors("cpu", FP64, (2, 3, 4), (2, 5, 4))
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(x, x.cos()) for name, x in arguments.items()}
            out, tangent = forward_ad.unpack_dual(attend(**duals)[0].add_(1))
        return torch.autograd.grad((out * tangent).sum(), [*arguments.values()])

    expected = gradients(reference.attention)
    torch.testing.assert_close(
        gradients(torch.ops.sdpa_ext.flash_attention), expected, rtol=1e-10, atol=1e-10
    )


def test_a_jvp_under_grad_may_change_its_output_in_place():
    query, key, value = (x.detach() for x in tensors("cpu", FP64, (2, 3, 4), (2, 5, 4)).values())

    def gradient(attend):
        def loss(query):
            out, tangent = func.jvp(lambda x: attend(x, key, value)[0].add_(1), (query,), (query,))
            return (out * tangent).sum()

        return func.grad(loss)(query)

    found, expected = map(gradient, (torch.ops.sdpa_ext.flash_attention, reference.attention))
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


def test_a_third_derivative_under_hooks_on_saved_tensors():
    def third(attend):
        arguments = tensors("cpu", FP64, (2, 3, 4), (2, 5, 4))
        result = attend(**arguments)[0]
        for _ in range(3):
            (result,) = torch.autograd.grad(result.sin().sum(), arguments["key"], create_graph=True)
        return result

    with torch.autograd.graph.save_on_cpu():
        found = third(torch.ops.sdpa_ext.flash_attention)
    torch.testing.assert_close(found, third(reference.attention), rtol=1e-9, atol=1e-9)


def test_a_tangent_of_the_slopes():
    arguments = SHORT.but(alibi=True).arguments("cpu")
    slopes = arguments.pop("alibi_slopes")
    found, expected = (
        func.jvp(lambda x, f=attend: f(**arguments, alibi_slopes=x), (slopes,), (slopes.cos(),))
        for attend in (torch.ops.sdpa_ext.flash_attention, reference.attention)
    )
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


def test_a_tangent_may_have_another_dtype():
    query, key, value = (x.detach() for x in tensors("cpu", FP64, (2, 5, 8), (2, 7, 8)).values())
    with forward_ad.dual_level():
        found, expected = (
            forward_ad.unpack_dual(sdpa_ext.attention(forward_ad.make_dual(query, x), key, value))
            for x in (noise(query, 0).float(), noise(query, 0))
        )
    assert torch.equal(found.tangent, expected.tangent)


def test_a_tangent_of_the_wrong_shape_is_refused():
    rows = torch.zeros(1, 1, 4, 8)
    call = (rows, rows, rows, *[None] * 6, 0, 0, 0.0, None, 0.0, -1, -1, False, "flash")
    state = torch.zeros(0, dtype=torch.long)
    with assert_launches(), pytest.raises(RuntimeError, match="tangent_key must be .* of shape"):
        torch.ops.sdpa_ext._jvp(*call, state, None, rows[:, :, :3], None, None, None)
    with assert_launches(), pytest.raises(RuntimeError, match="tangent_sinks and its primal"):
        torch.ops.sdpa_ext._jvp(*call, state, None, None, None, None, rows[0, 0, 0, :1])


@pytest.mark.gpu
def test_a_cuda_graph_of_a_ragged_jvp():
    arguments = SHORT.but(dtype=FP32).ragged_arguments("cuda", (5, 19), (9, 27))
    query, tangent = arguments.pop("query").detach(), torch.ones(24, 4, 16, device="cuda")

    @torch.no_grad()
    def run():
        return func.jvp(lambda x: sdpa_ext.varlen_attention(x, **arguments), (query,), (tangent,))

    expected, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run()
    graph.replay()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
