"""The ways to take tangents and second derivatives of a call."""

import pytest
import torch
from torch import func

from cases import BF16, normal, seeded
from checking import drawn_mask, seed_dropout
from comparison import assert_derivatives_accurate
from families import assert_launches


def leaves_of(arguments):
    return {name: x for name, x in arguments.items() if getattr(x, "requires_grad", False)}


def noise(tensor, seed):
    """Exact in every dtype, so that the reference gets the same numbers."""
    return normal(tensor.shape, BF16, seeded("cpu", seed)).mul(32).round().div(32).to(tensor)


def directions(arguments):
    leaves = leaves_of(arguments)
    return {name: noise(x, seed) for seed, (name, x) in enumerate(leaves.items())}


def project(out, lse):
    return (out * noise(out, 10)).sum() + (lse.nan_to_num(neginf=0.0) * noise(lse, 11)).sum()


def as_function(attend, arguments):
    def function(leaves):
        seed_dropout(arguments["query"].device.type)
        return attend(**arguments | leaves)

    return function


def jvp(attend, arguments):
    (out, lse), tangents = func.jvp(
        as_function(attend, arguments), (leaves_of(arguments),), (directions(arguments),)
    )
    return {"out": out, "lse": lse, "tangent_out": tangents[0], "tangent_lse": tangents[1]}


def grad_of_grad(attend, arguments):
    leaves = leaves_of(arguments)
    results = as_function(attend, arguments)(leaves)
    seeds = [noise(x, seed).requires_grad_() for seed, x in enumerate(results, 10)]
    gradients = torch.autograd.grad(results, [*leaves.values()], seeds, create_graph=True)
    inputs = leaves | {"grad_out": seeds[0], "grad_lse": seeds[1]}
    seconds = torch.autograd.grad(gradients, [*inputs.values()], [*directions(arguments).values()])
    return dict(zip(inputs, seconds, strict=True))


def jvp_of_grad(attend, arguments):
    gradient = func.grad(lambda leaves: project(*as_function(attend, arguments)(leaves)))
    return func.jvp(gradient, (leaves_of(arguments),), (directions(arguments),))[1]


def grad_of_jvp(attend, arguments):
    def loss(leaves, tangents):
        return project(*func.jvp(as_function(attend, arguments), (leaves,), (tangents,))[1])

    primals, tangents = func.grad(loss, (0, 1))(leaves_of(arguments), directions(arguments))
    return primals | {f"tangent_{name}": x for name, x in tangents.items()}


# Each way to differentiate, and the kernels that it runs.
WAYS = {
    jvp: ["jvp"],
    grad_of_grad: ["forward", "backward", "hvp"],
    jvp_of_grad: ["jvp", "backward", "hvp"],
    grad_of_jvp: ["jvp", "backward", "hvp"],
}
every_way = pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)


def check(kernel, way, arguments, carrier="portable"):
    """`carrier` is the kernel that must carry the tangents."""
    __tracebackhide__ = True
    extra = {"keep": drawn_mask(kernel, arguments)} if arguments.get("dropout_p") else {}
    with assert_launches(*WAYS[way]) as launched:
        assert_derivatives_accurate(way, lambda **given: kernel.attend(given), arguments | extra)
    carriers = {name[:-4] for name in launched if name.endswith(("_jvp", "_hvp"))}
    assert carriers == {carrier}, f"launched {launched}"
