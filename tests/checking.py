"""Runs a call forward and backward on one kernel, and judges all that it returns."""

import torch

from comparison import assert_accurate, differentiable, results_of
from families import assert_launches

DROPOUT_SEED = 1234


def check(
    kernel,
    arguments,
    route="op",
    *,
    grad_out=None,
    lse_gradient=False,
    cancellation=False,
    among=None,
):
    """Asserts which kernels run and that each result is accurate. Returns the results by name."""
    __tracebackhide__ = True
    extra = {}
    if arguments.get("dropout_p"):
        extra["keep"] = drawn_mask(kernel, arguments)
        seed_dropout(kernel.device)
    directions = ["forward", "backward"] if differentiable(arguments) else ["forward"]
    with assert_launches(*directions, among=among or kernel.serving(arguments)):
        out, lse = kernel.attend(arguments, route)
        grad_out = noise_like(out) if grad_out is None else grad_out
        grad_lse = noise_like(lse) if lse_gradient and lse is not None else None
        results = results_of(out, lse, arguments, grad_out, grad_lse)
    assert_accurate(results, arguments | extra, grad_out, grad_lse, cancellation=cancellation)
    return results


def run(kernel, arguments, route="op"):
    """A call's results by name, for the same `grad_out` as `check` uses."""
    out, lse = kernel.attend(arguments, route)
    return results_of(out, lse, arguments, noise_like(out))


def noise_like(tensor):
    generator = torch.Generator(tensor.device).manual_seed(tensor.dim() + 1000)
    return torch.randn(tensor.shape, generator=generator, device=tensor.device).to(tensor.dtype)


def seed_dropout(device, seed=DROPOUT_SEED):
    (torch.default_generator.manual_seed if device == "cpu" else torch.cuda.manual_seed)(seed)


def drawn_mask(kernel, arguments, width=128):
    """The dropout mask that the call draws after `seed_dropout`, as (..., queries, keys).

    With equal scores and one-hot values, each output column is one key's weight.
    """
    query, key = arguments["query"], arguments["key"]
    ragged = "cu_seq_q" in arguments
    keys = key.size(0 if ragged else -2)
    shared = ("dropout_p", "enable_gqa", "cu_seq_q", "cu_seq_k", "max_q", "max_k")
    probe = {name: arguments[name] for name in shared if name in arguments}
    probe["query"] = query.new_zeros(*query.shape[:-1], width)
    probe["key"] = key.new_zeros(*key.shape[:-1], width)
    positions = torch.arange(keys + width, device=key.device)
    columns = []
    for first in range(0, keys, width):
        one_hot = (positions[:keys, None] == positions[first : first + width]).to(key.dtype)
        value = (one_hot[:, None] if ragged else one_hot).expand_as(probe["key"])
        seed_dropout(kernel.device)
        columns.append(kernel.attend(probe | {"value": value.contiguous()})[0] != 0)
    kept = torch.cat(columns, dim=-1)[..., :keys]
    return kept.transpose(0, 1) if ragged else kept
