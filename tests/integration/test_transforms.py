"""vmap, torch.func, autocast, inference mode and higher derivatives."""

import functools
import itertools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from target import DEVICE, ENTRIES, SMALL, assert_attends, detached, runs, served
from torch import func
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import reference
import sdpa_ext
from cases import BF16, FP32, FP64, Case, Mask
from checking import noise_like
from comparison import assert_accurate
from families import launches

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")
every_entry = pytest.mark.parametrize("entry", ["sdpa", "flash", "efficient"])
TENSORS = ("query", "key", "value", "attn_mask")
BIASED = SMALL.but(dtype=FP32, kv_heads=2, mask=Mask("bias", "empty_rows", "HLS", gradient=True))
OPTIONS = BIASED.but(
    causal=True, lower_right=True, window=(9, 0), softcap=2.0, alibi=True, sinks=True
)
PER_ENTRY = BIASED.but(mask=Mask("bias", "empty_rows", gradient=True))
SAMPLES = 3


def assert_matches(transformed, entry, *inputs):
    """`transformed(attend, *inputs)` gives the same on our kernels as on the float64 formula."""
    __tracebackhide__ = True

    def formula(**arguments):
        attend = reference.varlen_attention if entry == "varlen" else reference.attention
        out, lse = attend(**tree_map_only(torch.Tensor, widen, arguments))
        return out.float(), None if entry == "sdpa" else lse.float()

    torch.testing.assert_close(
        transformed(ENTRIES[entry], *inputs), transformed(formula, *inputs), rtol=1e-4, atol=2e-5
    )


def widen(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def present(results):
    return tuple(result for result in results if result is not None)


def loss(results):
    return sum(result.nan_to_num(neginf=0.0).sin().sum() for result in present(results))


def samples_of(case, names, dim=0):
    samples = [detached(case.but(seed=seed).arguments(DEVICE)) for seed in range(SAMPLES)]
    return samples[0], {name: torch.stack([x[name] for x in samples], dim) for name in names}


@every_entry
@pytest.mark.parametrize("names", [TENSORS, TENSORS[:1], TENSORS[1:3], TENSORS[3:]], ids="-".join)
@pytest.mark.parametrize("dim", [0, 2])
def test_vmap_is_differentiable_and_folds_into_the_batch(entry, names, dim):
    shared, mapped = samples_of(PER_ENTRY if "attn_mask" in names else BIASED, names, dim)
    leaves = [(shared | mapped)[name].requires_grad_() for name in TENSORS]

    def transformed(attend):
        results = torch.vmap(lambda each: present(attend(**shared | each)), dim)(mapped)
        return results, torch.autograd.grad(loss(results), leaves)

    with served("forward", "backward") as launched:
        assert_matches(transformed, entry)
    # Rather than copy a mask whose batch dims no single stride spans, each sample is launched.
    assert sum(launched.values()) == 2 * (SAMPLES if "attn_mask" in names and dim > 0 else 1)


@pytest.mark.parametrize("entry", ["sdpa", "flash"])
@pytest.mark.parametrize("levels", [1, 2])
def test_vmap_down_to_inputs_without_batch_or_heads(entry, levels):
    arguments = SMALL.but(mask=Mask("bool", "random")).arguments(DEVICE)

    def attend(**tensors):
        function = lambda each: present(ENTRIES[entry](**each))  # noqa: E731
        for _ in range(levels):
            function = torch.vmap(function)
        return (*function(tensors), None)[:2]

    with served("forward", "backward"):
        assert_attends(attend, arguments)


@pytest.mark.parametrize("name", ["sinks", "alibi_slopes", "key_lengths"])
def test_vmap_over_an_option(name):
    shared = detached(OPTIONS.arguments(DEVICE))
    lengths = torch.tensor([[40, 3], [0, 17], [25, 26]], device=DEVICE).int()
    mapped = lengths if name == "key_lengths" else torch.rand(SAMPLES, 4, device=DEVICE)
    with runs("forward"):
        assert_matches(
            lambda attend: torch.vmap(lambda x: attend(**shared | {name: x}))(mapped), "flash"
        )


def test_vmap_over_ragged_batches():
    shared = detached(SMALL.but(dtype=FP32).ragged_arguments(DEVICE, (5, 0, 19), (9, 4, 27)))
    queries = torch.randn(SAMPLES, *shared["query"].shape, device=DEVICE)
    with runs("forward"):
        assert_matches(
            lambda attend: torch.vmap(lambda x: attend(**shared | {"query": x}))(queries), "varlen"
        )


@pytest.mark.parametrize("entry", ["sdpa", "flash"])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_dropout_obeys_randomness(entry, randomness):
    shared = detached(SMALL.but(dtype=FP32, dropout=0.5).arguments(DEVICE))
    values = shared["value"].expand(SAMPLES, -1, -1, -1, -1)

    def total(value):
        return ENTRIES[entry](**shared | {"value": value})[0].sum()

    with served("forward", "backward"):
        gradients, totals = torch.vmap(func.grad_and_value(total), randomness=randomness)(values)
        with pytest.raises(RuntimeError, match="randomness"):
            torch.vmap(total)(values)
    assert (totals[0] == totals[1]) == (randomness == "same")
    # The output is linear in the values, so this holds only if both passes drew the same mask.
    torch.testing.assert_close((gradients * values).flatten(1).sum(1), totals, rtol=0, atol=1e-3)


@every_entry
@pytest.mark.parametrize("names", [TENSORS, TENSORS[3:]], ids="-".join)
def test_per_sample_gradients(entry, names):
    shared, mapped = samples_of(BIASED, names)

    def transformed(attend):
        gradient = func.grad(lambda tensors: loss(attend(**shared | tensors)))
        return torch.vmap(lambda each: gradient({n: (shared | each)[n] for n in TENSORS}))(mapped)

    with served("forward", "backward"):
        assert_matches(transformed, entry)


@every_entry
@pytest.mark.parametrize("rank", [2, 4])
def test_vmap_of_the_backward_kernel(entry, rank):
    arguments = detached(BIASED.but(kv_heads=None).arguments(DEVICE))
    arguments = {name: x[(0,) * max(x.dim() - rank, 0)] for name, x in arguments.items()}
    seeds = torch.randn(SAMPLES, *arguments["query"].shape, device=DEVICE)

    def transformed(attend):
        _, pull_back = func.vjp(lambda tensors: attend(**tensors)[0], arguments)
        with torch.no_grad():
            return torch.vmap(pull_back)(seeds)

    with served("forward", "backward") as launched:
        assert_matches(transformed, entry)
    assert sum(launched.values()) == 1 + (1 if rank == 2 else SAMPLES)


def test_batched_gradients_in_autograd():
    arguments = BIASED.arguments(DEVICE)
    seeds = torch.randn(SAMPLES, *arguments["query"].shape, device=DEVICE)

    def transformed(attend):
        leaves = [arguments[name] for name in TENSORS]
        return torch.autograd.grad(attend(**arguments)[0], leaves, seeds, is_grads_batched=True)

    with served("forward", "backward"):
        assert_matches(transformed, "sdpa")


DIFFERENTIATED = pytest.mark.parametrize(
    "entry, case",
    [("sdpa", BIASED), ("flash", OPTIONS), ("efficient", BIASED), ("varlen", OPTIONS)],
    ids=str,
)


def split(entry, case):
    """A call's arguments, and those of them that need a gradient."""
    if entry == "varlen":
        arguments = case.ragged_arguments(DEVICE, (5, 0, 19), (9, 4, 27))
    else:
        arguments = case.arguments(DEVICE)
    return arguments, {n: x for n, x in arguments.items() if getattr(x, "requires_grad", False)}


@DIFFERENTIATED
def test_second_derivatives(entry, case):
    arguments, leaves = split(entry, case)

    def transformed(attend):
        inputs = [*leaves.values()]
        gradients = torch.autograd.grad(loss(attend(**arguments)), inputs, create_graph=True)
        return gradients, torch.autograd.grad(loss(gradients), inputs)

    with served("forward", "backward", "hvp"):
        assert_matches(transformed, entry)


@DIFFERENTIATED
@pytest.mark.parametrize("way", ["grad", "create_graph"])
def test_a_differentiable_backward_runs_the_kernel_and_holds_no_scores(entry, case, way):
    arguments, leaves = split(entry, case)

    def transformed(attend):
        if way == "grad":
            return func.grad(lambda tensors: loss(attend(**arguments | tensors)))(leaves)
        return torch.autograd.grad(loss(attend(**arguments)), [*leaves.values()], create_graph=True)

    with served("forward", "backward") as launched, FlopCounterMode(display=False) as counter:
        transformed(ENTRIES[entry])
    assert sum(launched.values()) == 2
    assert {op.__name__ for op in counter.get_flop_counts()["Global"]} == {"_forward", "_backward"}
    with served("forward", "backward"):
        assert_matches(transformed, entry)


def test_nested_func_grad_to_the_third_order():
    arguments = detached(OPTIONS.but(dtype=FP64).arguments("cpu"))
    leaves = {name: arguments[name] for name in (*TENSORS, "sinks")}

    def slope(function):
        return lambda tensors: sum(x.sin().mean() for x in func.grad(function)(tensors).values())

    def third(attend):
        return func.grad(slope(slope(lambda tensors: loss(attend(**arguments | tensors)))))(leaves)

    expected = third(reference.attention)
    torch.testing.assert_close(third(ENTRIES["flash"]), expected, rtol=1e-9, atol=1e-9)


@DIFFERENTIATED
@pytest.mark.parametrize("way", ["dual", "jvp", "jvp_of_grad"])
def test_forward_mode(entry, case, way):
    arguments, leaves = map(detached, split(entry, case))
    tangents = {name: torch.randn_like(leaf) for name, leaf in leaves.items()}

    def transformed(attend):
        def function(tensors):
            return tuple(x.nan_to_num(neginf=0.0) for x in present(attend(**arguments | tensors)))

        if way == "jvp":
            return func.jvp(function, (leaves,), (tangents,))
        if way == "jvp_of_grad":
            return func.jvp(func.grad(lambda x: loss(function(x))), (leaves,), (tangents,))
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(leaves[name], tangents[name]) for name in leaves}
            return [tuple(forward_ad.unpack_dual(result)) for result in function(duals)]

    with served("jvp", *["backward", "hvp"] * (way == "jvp_of_grad")):
        assert_matches(transformed, entry)


@pytest.mark.parametrize("transform", [func.jacfwd, func.hessian])
@pytest.mark.parametrize("mapped", [False, True])
def test_auto_takes_forward_mode_which_pytorchs_fused_kernels_refuse(transform, mapped):
    query, key, value = detached(Case(FP32, 8, 3, 5, batch=1).arguments(DEVICE)).values()

    def transformed(attend):
        def function(key):
            return attend(query=query, key=key, value=value)[0].sin().sum()

        return transform((lambda x: torch.vmap(function)(x[None])) if mapped else function)(key)

    with sdpa_ext.sdpa_kernel():
        assert_matches(transformed, "sdpa")


def nested(*transforms):
    return lambda function: functools.reduce(
        lambda inner, outer: outer(inner), transforms, function
    )


@pytest.mark.parametrize("entry", ["sdpa", "flash"])
@pytest.mark.parametrize(
    "transform, kernels",
    [
        (func.jacrev, ["forward", "backward"]),
        (func.jacfwd, ["jvp"]),
        (func.hessian, ["jvp", "backward", "hvp"]),
        (nested(func.jacrev, func.jacrev), ["forward", "backward", "hvp"]),
        (nested(func.jacfwd, func.jacrev), ["jvp", "backward", "hvp"]),
        (nested(func.jacfwd, func.jacfwd), []),
    ],
    ids=["rev", "fwd", "fwd_of_rev", "rev_of_rev", "rev_of_fwd", "fwd_of_fwd"],
)
def test_jacobians(entry, transform, kernels):
    case = Case(FP32, head_dim=8, queries=3, keys=5, batch=1, causal=True)
    arguments = detached(case.arguments(DEVICE))

    def transformed(attend):
        return transform(lambda key: loss(attend(**arguments | {"key": key})))(arguments["key"])

    with served(*kernels):
        assert_matches(transformed, entry)


@pytest.mark.parametrize(
    "transforms",
    list(itertools.product([func.jacrev, func.jacfwd], repeat=3)),
    ids=lambda each: "-".join(x.__name__ for x in each),
)
def test_third_derivatives_in_every_order_of_modes(transforms):
    case = OPTIONS.but(dtype=FP64, head_dim=2, queries=3, keys=4, heads=2, kv_heads=1)
    arguments = detached(case.arguments("cpu"))

    def third(attend):
        def function(x):
            moved = {n: arguments[n] * x[i % 2] for i, n in enumerate((*TENSORS[:3], "sinks"))}
            return loss(
                attend(
                    **arguments | moved | {"attn_mask": arguments["attn_mask"] + x[0].sin() * x[1:]}
                )
            )

        return nested(*transforms)(function)(torch.linspace(0.5, 1.5, 5, dtype=FP64))

    expected = third(reference.attention)
    torch.testing.assert_close(third(ENTRIES["flash"]), expected, rtol=1e-9, atol=1e-9)


@DIFFERENTIATED
@pytest.mark.parametrize("mapped", ["primals", "tangents", "both"])
@pytest.mark.parametrize("order", [1, 2])
def test_vmap_of_forward_mode(entry, case, mapped, order):
    arguments, leaves = map(detached, split(entry, case))
    samples = {n: x + torch.randn(SAMPLES, *x.shape, device=DEVICE) for n, x in leaves.items()}
    tangents = {name: torch.randn_like(x) for name, x in samples.items()}
    dims = {"primals": (0, None), "tangents": (None, 0), "both": (0, 0)}[mapped]
    given = [
        each if dim == 0 else {name: x[0] for name, x in each.items()}
        for each, dim in zip((samples, tangents), dims, strict=True)
    ]

    def transformed(attend):
        def function(tensors):
            return attend(**arguments | tensors)[0].sin()

        outer = function if order == 1 else func.grad(lambda tensors: function(tensors).sum())
        results = torch.vmap(lambda x, t: func.jvp(outer, (x,), (t,)), dims, (dims[0], 0))
        return results(*given)

    with served("jvp", *["backward", "hvp"] * (order == 2)):
        assert_matches(transformed, entry)


def test_jacfwd_with_one_dropout_mask():
    arguments = detached(Case(FP32, 2, 3, 4, batch=1, dropout=0.5).arguments(DEVICE))

    def attend(value):
        return (ENTRIES["flash"](**arguments | {"value": value})[0],) * 2

    jacobian, out = func.jacfwd(attend, has_aux=True, randomness="same")(arguments["value"])
    # The output is linear in the values, so this holds only if all the columns share its mask.
    torch.testing.assert_close(jacobian.flatten(4) @ arguments["value"].flatten(), out)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_the_vectorized_hessian_of_autograd(strategy):
    arguments = detached(Case(FP32, 4, 3, 5, batch=1, causal=True).arguments(DEVICE))

    def transformed(attend):
        return torch.autograd.functional.hessian(
            lambda key: loss(attend(**arguments | {"key": key})),
            arguments["key"],
            vectorize=True,
            outer_jacobian_strategy=strategy,
        )

    assert_matches(transformed, "flash")


@pytest.mark.parametrize("way", ["jvp", "jvp_of_grad", "grad_of_grad"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_higher_derivatives(way, dynamic):
    arguments = detached(OPTIONS.arguments(DEVICE))
    query = arguments.pop("query")

    def attend(query):
        return sdpa_ext.attention(query, **arguments).sin()

    def transformed(query):
        gradient = func.grad(lambda x: attend(x).sum())
        if way == "grad_of_grad":
            return func.grad(lambda x: gradient(x).square().sum())(query)
        return func.jvp(attend if way == "jvp" else gradient, (query,), (query.cos(),))

    torch.compiler.reset()
    compiled = torch.compile(transformed, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with launches() as launched:
        found = compiled(query)
    assert launched["portable_jvp" if way == "jvp" else "portable_hvp"] == 1
    torch.testing.assert_close(found, transformed(query), rtol=1e-4, atol=2e-5)


def test_a_compiled_loss_on_an_output_and_its_tangent_trains():
    arguments = detached(BIASED.but(causal=True).arguments(DEVICE))
    query = arguments.pop("query").requires_grad_()

    def total(query):
        attend = functools.partial(sdpa_ext.attention, **arguments)
        out, tangent = func.jvp(attend, (query * 2,), (query.cos(),))
        return (out * tangent).sum()

    torch.compiler.reset()
    with served("jvp", "backward", "hvp"):
        found = torch.autograd.grad(torch.compile(total, fullgraph=True)(query), query)
    torch.testing.assert_close(
        found, torch.autograd.grad(total(query), query), rtol=1e-4, atol=2e-5
    )


@every_entry
def test_autocast(entry):
    arguments = SMALL.but(dtype=BF16, mask=Mask(shape="HLS", gradient=True)).arguments(DEVICE)

    def attend(**tensors):
        with torch.autocast(DEVICE, BF16):
            return ENTRIES[entry](**tensors | {n: tensors[n].float() for n in ("query", "value")})

    with served("forward", "backward"):
        assert_attends(attend, arguments)


@pytest.mark.parametrize("entry", ["sdpa", "flash"])
@pytest.mark.parametrize("way", ["grad", "vmap_of_grad", "jvp", "jvp_of_grad", "grad_of_grad"])
def test_autocast_costs_torch_func_no_accuracy(entry, way):
    """With scores this large, rounding them to 16 bits would show."""
    query, key, value = detached(SMALL.but(dtype=BF16).arguments(DEVICE)).values()
    query, key, weights = query * 4, key * 4, noise_like(query).float()

    def transformed():
        def attend(query):
            return ENTRIES[entry](query=query, key=key, value=value)[0]

        gradient = func.grad(lambda query: (attend(query) * weights).sum())
        return {
            "grad": lambda: gradient(query),
            "vmap_of_grad": lambda: torch.vmap(gradient)(query[None])[0],
            "jvp": lambda: func.jvp(attend, (query,), (weights.to(BF16),))[1],
            "jvp_of_grad": lambda: func.jvp(gradient, (query,), (weights.to(BF16),))[1],
            "grad_of_grad": lambda: func.grad(lambda x: (gradient(x) * weights).sum())(query),
        }[way]()

    with sdpa_ext.sdpa_kernel(strict=True):
        expected = transformed()
        with torch.autocast(DEVICE, BF16):
            found = transformed()
    assert found.dtype == BF16
    assert (found - expected).float().norm() <= 1e-3 * expected.float().norm()


def test_autocast_leaves_the_mask_of_a_direct_op_alone():
    arguments = detached(SMALL.but(dtype=FP32).arguments(DEVICE))
    mask = torch.full((24, 40), torch.finfo(FP32).min, device=DEVICE)
    with runs("forward"), torch.autocast(DEVICE, BF16):
        out, lse = ENTRIES["flash"](**arguments, attn_mask=mask)
    narrow = {name: tensor.to(BF16) for name, tensor in arguments.items()}
    assert_accurate({"out": out, "lse": lse}, narrow | {"attn_mask": mask})


@every_entry
def test_inference_mode(entry):
    with served("forward"), torch.inference_mode():
        arguments = detached(BIASED.but(dtype=SMALL.dtype).arguments(DEVICE))
        out, _ = ENTRIES[entry](**arguments)
    assert out.is_inference()
    assert_accurate({"out": out}, arguments)


def test_flops_are_counted_as_for_pytorchs_fused_attention():
    arguments = SMALL.arguments(DEVICE)
    with served("forward", "backward"), FlopCounterMode(display=False) as counter:
        sdpa_ext.attention(**arguments).sum().backward()
    products = 2 + 5
    assert counter.get_total_flops() == products * 2 * (2 * 4 * 24 * 40 * 32)
