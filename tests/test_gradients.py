"""Gradients of the output and the LSE against finite differences, in float64."""

import pytest
import torch

from cases import FP64, Case, Mask
from checking import noise_like, seed_dropout
from comparison import assert_accurate, assert_identical, results_of
from families import CPU, PORTABLE, assert_launches, deterministic_algorithms, on

TINY = Case(FP64, head_dim=3, queries=4, keys=5, batch=2, heads=2)


def assert_gradcheck(kernel, arguments):
    names = [name for name, x in arguments.items() if torch.is_tensor(x) and x.requires_grad]

    def function(*inputs):
        seed_dropout(kernel.device)
        return kernel.attend(arguments | dict(zip(names, inputs, strict=True)))

    inputs = [arguments[name] for name in names]
    with assert_launches("forward", "backward", among={"portable"}):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=kernel.device != "cpu")


@on(CPU, PORTABLE)
@pytest.mark.parametrize(
    "case",
    [
        TINY,
        TINY.but(causal=True, scale=-0.7, value_dim=2),
        TINY.but(kv_heads=1, mask=Mask(shape="1HLS", gradient=True)),
        TINY.but(dropout=0.3, mask=Mask(shape="B11S", gradient=True)),
        TINY.but(window=(2, 1), lower_right=True, softcap=1.0, alibi=True),
        TINY.but(sinks=True, mask=Mask("bool", "empty_rows")),
    ],
    ids=str,
)
def test_gradcheck(kernel, case):
    assert_gradcheck(kernel, case.arguments(kernel.device))


@on(CPU, PORTABLE)
def test_gradcheck_of_a_ragged_batch(kernel):
    case = TINY.but(causal=True, sinks=True)
    assert_gradcheck(kernel, case.ragged_arguments(kernel.device, [3, 0, 2], [4, 1, 2]))


@pytest.mark.parametrize("layout", ["contiguous", "expanded", "transposed"])
def test_gradient_of_the_lse_alone(kernel, dtype, layout):
    arguments = Case(dtype, mask=Mask(shape="1HLS", gradient=True)).arguments(kernel.device)
    with assert_launches("forward", "backward", among=kernel.serving(arguments)):
        out, lse = kernel.attend(arguments)
        grad_lse = noise_like(lse)
        if layout == "expanded":
            grad_lse = grad_lse[0, 0, 0].expand_as(lse)
        elif layout == "transposed":
            grad_lse = grad_lse.mT.contiguous().mT
        results = results_of(out, lse, arguments, grad_lse=grad_lse)
    assert_accurate(results, arguments, grad_lse=grad_lse)


def test_backward_twice_changes_neither_inputs_nor_results(kernel):
    arguments = Case(dropout=0.2, mask=Mask(gradient=True)).arguments(kernel.device)
    inputs = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
    with deterministic_algorithms():
        out, lse = kernel.attend(arguments)
        watched = inputs | {"out": out, "lse": lse, "grad_out": noise_like(out)}
        before = {name: tensor.clone() for name, tensor in watched.items()}
        first, second = (
            torch.autograd.grad(out, [*inputs.values()], watched["grad_out"], retain_graph=True)
            for _ in range(2)
        )
    assert all(map(torch.equal, first, second))
    assert_identical(watched, before)
