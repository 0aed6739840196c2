"""The flash kernels that carry tangents, against float64."""

import pytest
import torch
from torch import func

import reference
import sdpa_ext
from cases import BF16, FP16, FP32, Case, Mask, grid, tensors
from comparison import assert_identical
from differentiation import WAYS, check, every_way, grad_of_grad, jvp, leaves_of, noise
from families import EFFICIENT, FLASH, deterministic_algorithms, launches, limited_hardware, on
from sdpa_ext._C import _testing

BASE = Case(queries=300, keys=424, heads=4)
GROUPED = BASE.but(kv_heads=2)
LEARNED = Mask(gradient=True)
# Each reaches its own row of plan/tangent_plan.h.
ROWS = [
    *(GROUPED.but(head_dim=dim, causal=True) for dim in (64, 72, 128)),
    *(GROUPED.but(head_dim=dim, mask=LEARNED) for dim in (64, 128)),
    *(GROUPED.but(head_dim=dim, mask=Mask(float32=True, gradient=True)) for dim in (64, 128)),
]
CASES = [
    *ROWS,
    *(case.but(dtype=FP16) for case in ROWS),
    *(BASE.but(head_dim=dim, layout="transposed") for dim in (20, 64, 72, 96, 128)),
    BASE.but(head_dim=128, value_dim=40, kv_heads=1, sinks=True),
    BASE.but(head_dim=32, value_dim=80, queries=1, keys=700),
    BASE.but(queries=129, keys=3),
    BASE.but(queries=500, causal=True, lower_right=True, sinks=True),
    BASE.but(queries=100, causal=True),
    BASE.but(head_dim=128, window=(70, 20), key_lengths=(333, 0)),
    BASE.but(scale=2.0),
    BASE.but(head_dim=128, scale=1.0, causal=True, dtype=FP16),
    BASE.but(scale=-0.3, causal=True, alibi=True),
    BASE.but(scale=0.0, mask=LEARNED),
    BASE.but(mask=LEARNED, key_lengths=(0, 200), sinks=True),
    *(
        GROUPED.but(head_dim=dim, mask=mask)
        for dim in (64, 72)
        for mask in (
            Mask("bias", "empty_rows", "1HLS", gradient=True),
            Mask("bias", "blocks", "B1LS", gradient=True),
            Mask("inf", "documents", "LS", gradient=True),
            Mask("bias", "padding", "B11S", gradient=True),
            Mask("bias", "random", gradient=True, layout="columns"),
            Mask("bool", "empty_rows"),
            Mask("bool", "documents", "11LS"),
            Mask("bool", "padding", "B11S"),
            Mask("min", "left_padded", "B1LS"),
        )
    ),
    GROUPED.but(head_dim=128, keys=131, mask=LEARNED, causal=True),
]
each_kernel = pytest.mark.parametrize("way", [jvp, grad_of_grad], ids=lambda way: way.__name__)


def attend_on(kernel):
    return lambda **arguments: kernel.attend(arguments)


@each_kernel
@grid(((FLASH,), CASES))
def test_dense(kernel, case, way):
    with limited_hardware(multiprocessors=5):  # So that a block takes several work tiles.
        check(kernel, way, case.arguments("cuda"), carrier="flash")


FEW_KEYS = Case(batch=2, heads=6, kv_heads=2, queries=700, keys=150)


@grid(
    (
        (FLASH,),
        [
            FEW_KEYS.but(causal=True, lower_right=True, key_lengths=(150, 20)),
            FEW_KEYS.but(dtype=FP16, head_dim=128, value_dim=40, layout="transposed"),
            FEW_KEYS.but(head_dim=72, mask=Mask("bias", "blocks", "11LS", gradient=True)),
        ],
    )
)
def test_several_blocks_share_a_tile_of_keys(kernel, case):
    arguments = case.arguments("cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        check(kernel, grad_of_grad, arguments, carrier="flash")
        torch.cuda.synchronize()
    assert any("sum_splits_kernel" in event.name for event in profile.events())


@every_way
@grid(((FLASH, EFFICIENT), [GROUPED.but(mask=LEARNED, causal=True, sinks=True)]))
def test_every_way(kernel, case, way):
    check(kernel, way, case.arguments("cuda"), carrier="flash")


@each_kernel
@grid(((FLASH,), [*ROWS[:3], BASE.but(alibi=True, sinks=True)]))
def test_ragged(kernel, case, way):
    arguments = case.ragged_arguments("cuda", (5, 0, 270, 3, 64), (9, 4, 530, 0, 64))
    check(kernel, way, arguments, carrier="flash")


@on(FLASH)
@each_kernel
def test_rows_that_no_sequence_covers_get_zeros(kernel, way):
    arguments = FEW_KEYS.ragged_arguments("cuda", (700, 30), (90, 40))
    arguments |= {name: arguments[name][:2] for name in ("cu_seq_q", "cu_seq_k")}
    results = way(attend_on(kernel), arguments)
    for name in results.keys() - {"lse"}:
        rows = results[name].T if name.endswith("lse") else results[name]
        first = 90 if name in ("key", "value") else 700
        assert rows[:first].isfinite().all() and not rows[first:].any(), name


@on(FLASH)
@each_kernel
@pytest.mark.parametrize("name", ["query", "key", "attn_mask"])
def test_one_input_alone(kernel, way, name):
    arguments = GROUPED.but(mask=LEARNED).arguments("cuda")
    for other in leaves_of(arguments).keys() - {name}:
        arguments[other] = arguments[other].detach()
    check(kernel, way, arguments, carrier="flash")


@on(FLASH)
@each_kernel
def test_broadcasting_in_slices(kernel, way):
    shapes = (2, 3, 2, 70, 64), (3, 1, 96, 64), (2, 1, 2, 96, 40), (2, 1, 1, 70, 96)
    check(kernel, way, tensors("cuda", BF16, *shapes), carrier="flash")


@on(FLASH)
def test_an_offset_in_the_scores_tangents_costs_no_accuracy(kernel):
    """All keys move alike, which changes no weight."""
    query, key, value = (x.detach() for x in leaves_of(BASE.arguments("cuda")).values())
    alike = (1000 * noise(key[:, :, :1], 0)).expand_as(key).contiguous()
    _, tangent = func.jvp(lambda key: sdpa_ext.attention(query, key, value), (key,), (alike,))
    assert tangent.abs().max() < 0.01


@grid(
    (
        (FLASH,),
        [
            GROUPED.but(batch=5, causal=True, mask=mask)
            for mask in (
                None,
                *(
                    Mask(shape=shape, float32=True, gradient=True)
                    for shape in ("BHLS", "1HLS", "B1LS", "11LS", "B11S", "111S")
                ),
            )
        ],
    )
)
def test_deterministic_mode_repeats_bit_for_bit(kernel, case):
    arguments = case.arguments("cuda")
    with deterministic_algorithms():
        check(kernel, grad_of_grad, arguments, carrier="flash")
        for way in jvp, grad_of_grad:
            first = way(attend_on(kernel), arguments)
            for _ in range(3):
                assert_identical(way(attend_on(kernel), arguments), first)


@each_kernel
@grid(((FLASH,), [BASE.but(head_dim=160), BASE.but(softcap=3.0), BASE.but(dropout=0.2)]))
def test_other_calls_run_the_portable_kernel(kernel, case, way):
    check(kernel, way, case.arguments("cuda"))


@on(FLASH)
def test_a_tangent_in_float32_runs_the_portable_kernel(kernel):
    query, key, value = (x.detach() for x in leaves_of(BASE.arguments("cuda")).values())
    tangents = {}
    for dtype in BF16, FP32:
        with launches() as launched, torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(query, noise(query, 0).to(dtype))
            out = sdpa_ext.attention(dual, key, value)
            tangent = torch.autograd.forward_ad.unpack_dual(out).tangent
        tangents |= dict.fromkeys(launched, tangent)
    assert [*tangents] == ["flash_jvp", "portable_jvp"]
    torch.testing.assert_close(*tangents.values(), rtol=0.02, atol=0.01)


@on(FLASH)
@each_kernel
@pytest.mark.filterwarnings("ignore:sdpa_ext")
def test_refused_tensor_maps(kernel, way):
    _testing.refuse_tensor_maps(True)
    try:
        check(kernel, way, BASE.arguments("cuda"))
    finally:
        _testing.refuse_tensor_maps(False)


@on(FLASH)
def test_autocast_and_vmap(kernel):
    arguments = BASE.but(dtype=FP32).arguments("cuda")
    query, key, value = (x.detach() for x in leaves_of(arguments).values())
    directions = torch.stack([noise(query, seed) for seed in range(3)])

    def tangent(direction):
        return func.jvp(lambda x: sdpa_ext.attention(x, key, value), (query,), (direction,))[1]

    with launches() as launched, torch.autocast("cuda", BF16):
        found = func.vmap(tangent)(directions)
    # The primal results, which vmap does not map, take a call of their own.
    assert launched == {"flash_jvp": 2} and found.dtype == BF16
    expected = torch.stack([tangent(direction) for direction in directions])
    torch.testing.assert_close(found.float(), expected, rtol=0.03, atol=0.02)


@on(FLASH)
def test_a_hessian_and_a_compiled_product_with_it(kernel):
    query, key, value = (x.detach() for x in leaves_of(BASE.arguments("cuda")).values())

    def loss(factors):
        query_factor, key_factor = factors.to(BF16)
        return (
            sdpa_ext.attention(query_factor * query, key_factor * key, value)
            .float()
            .square()
            .mean()
        )

    def exact_loss(factors):
        scaled = factors[0] * query.double(), factors[1] * key.double()
        return reference.attention(*scaled, value.double())[0].square().mean()

    def product(factors, direction):
        return func.jvp(func.grad(loss), (factors,), (direction,))[1]

    ones = torch.ones(2, device="cuda")
    expected = func.hessian(exact_loss)(ones.double()).float()
    compiled = torch.compile(product, backend="aot_eager", fullgraph=True)
    with launches() as launched:
        hessian, column = (
            func.hessian(loss)(ones),
            compiled(ones, torch.eye(2, device="cuda")[0].clone()),
        )
    assert (launched["flash_jvp"], launched["flash_hvp"]) == (3, 2)
    torch.testing.assert_close((hessian, column), (expected, expected[0]), rtol=0.02, atol=0)


@on(FLASH)
def test_a_cuda_graph_of_a_ragged_second_derivative(kernel):
    arguments = GROUPED.ragged_arguments("cuda", (5, 190), (9, 270))
    query = arguments.pop("query").detach()
    direction = noise(query, 0)

    def run():
        gradient = func.grad(lambda x: sdpa_ext.varlen_attention(x, **arguments).square().sum())
        return func.jvp(gradient, (query,), (direction,))[1]

    expected, graph = run(), torch.cuda.CUDAGraph()
    with launches() as launched, torch.cuda.graph(graph):
        found = run()
    graph.replay()
    assert launched["flash_jvp"] == launched["flash_hvp"] == 1
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


@on(FLASH)
@each_kernel
def test_16k_tokens_take_under_a_gibibyte(kernel, way):
    arguments = Case(batch=2, heads=4, queries=16384, keys=16384).arguments("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with launches() as launched:
        results = way(attend_on(kernel), arguments)
    assert torch.cuda.max_memory_allocated() - before < 2**30
    assert launched[f"flash_{WAYS[way][-1]}"] == 1
    assert all(result.isfinite().all() for result in results.values())
