"""More than 2^31 elements and very long sequences, checked on samples. Run in one process."""

import gc
import math

import pytest
import torch

from cases import BF16, FP16, Case, Mask, seeded, without_gradients
from checking import check, noise_like
from comparison import assert_accurate, results_of
from families import CUDA_KERNELS, GPU_KERNELS, assert_launches, on

pytestmark = pytest.mark.scale

GIB = 2**30


@pytest.fixture(autouse=True)
def free_memory():
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 60 * GIB:
        pytest.skip("needs 60 GiB of free GPU memory")


def large(*shape, seed):
    """Drawn in 16 bits, with no float32 copy."""
    return torch.randn(shape, dtype=BF16, device="cuda", generator=seeded("cuda", seed))


def large_inputs(query_shape, key_shape):
    shapes = {"query": query_shape, "key": key_shape, "value": key_shape}
    return {name: large(*x, seed=ord(name[0])).requires_grad_() for name, x in shapes.items()}


def spread(length):
    """Indices at both ends, and scattered between them."""
    return sorted({0, 1, *range(63, length, length // 29), length - 129, length - 2, length - 1})


def sample(tensor, dim, indices):
    chosen = tensor.detach().index_select(dim, torch.tensor(indices, device=tensor.device))
    return chosen.requires_grad_(tensor.requires_grad)


def launch(kernel, arguments, grad_out):
    directions = ["forward"] if grad_out is None else ["forward", "backward"]
    with assert_launches(*directions, among=kernel.serving(arguments)):
        return results_of(*kernel.attend(arguments), arguments, grad_out)


def check_rows(kernel, arguments):
    """Only sampled rows get a gradient, so they alone decide dk and dv."""
    query = arguments["query"]
    rows = spread(query.size(2))
    few = arguments | {"query": sample(query, 2, rows)}
    if few.pop("is_causal", False):
        columns = torch.arange(arguments["key"].size(2), device="cuda")
        few["attn_mask"] = columns <= torch.tensor(rows, device="cuda")[:, None]
    elif "attn_mask" in few:
        few["attn_mask"] = sample(few["attn_mask"], 2, rows)
    grad_out = few_grad_out = None
    if query.requires_grad:
        grad_out, few_grad_out = torch.zeros_like(query), noise_like(few["query"])
        grad_out[:, :, rows] = few_grad_out
    results = launch(kernel, arguments, grad_out)
    assert all(result.isfinite().all() for result in results.values())
    sampled = {
        name: x if name in ("dk", "dv") else sample(x, 2, rows) for name, x in results.items()
    }
    assert_accurate(sampled, few, few_grad_out)


@on(*GPU_KERNELS)
def test_tensors_of_more_than_2_to_the_31_elements(kernel):
    shape = (2**15 + 130, 4, 64, 256)
    arguments = large_inputs(shape, shape)
    grad_out, entries = arguments["key"].detach(), spread(shape[0])
    results = launch(kernel, arguments, grad_out)
    assert_accurate(
        {name: sample(result, 0, entries) for name, result in results.items()},
        {name: sample(tensor, 0, entries) for name, tensor in arguments.items()},
        sample(grad_out, 0, entries),
    )


@on(*CUDA_KERNELS)
def test_one_head_of_more_than_2_to_the_31_elements(kernel):
    check_rows(kernel, large_inputs((1, 1, 2**23 + 200, 256), (1, 1, 1024, 256)))


@on(*GPU_KERNELS)
@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("strides", [(2**31 + 1024, 256, 512, 1), (256, 512, 2**23, 1)], ids=str)
def test_strides_that_reach_past_2_to_the_31(kernel, strides, queries):
    arguments = Case(queries=queries, keys=300).arguments("cuda")
    buffer = torch.empty(300 * 2**23, dtype=BF16, device="cuda")
    for slot, (name, tensor) in enumerate(arguments.items()):
        view = buffer.as_strided(tensor.shape, strides, 64 * slot)
        arguments[name] = view.copy_(tensor.detach()).detach().requires_grad_()
    check(kernel, arguments)


@on(*GPU_KERNELS)
@pytest.mark.parametrize("form", ["bool", "bias"])
def test_mask_of_more_than_2_to_the_31_elements(kernel, form):
    length = 47_000
    mask = large(1, 1, length, length, seed=0)
    if form == "bool":
        mask = (mask > -0.5).tril_()
        mask[..., 0] = True
    shape = (1, 1, length, 64)
    check_rows(
        kernel, large_inputs(shape, shape) | {"attn_mask": mask.requires_grad_(form == "bias")}
    )


@on(*GPU_KERNELS)
def test_causal_step_at_131072_tokens(kernel):
    shape = (1, 1, 2**17, 128)
    check_rows(kernel, large_inputs(shape, shape) | {"is_causal": True})


@on(*CUDA_KERNELS)
@pytest.mark.parametrize("queries", [1, 2**20])
def test_forward_at_1048576_tokens(kernel, queries):
    arguments = without_gradients(large_inputs((1, 1, queries, 64), (1, 1, 2**20, 64)))
    if queries == 1:
        check(kernel, arguments)
    else:
        check_rows(kernel, arguments | {"is_causal": True})


@on(*GPU_KERNELS)
@pytest.mark.parametrize(
    "case",
    [
        Case(causal=True),
        Case(mask=Mask(shape="B11S", gradient=True), dropout=0.1),
        Case(window=(500, 0), softcap=5.0, alibi=True, sinks=True),
    ],
    ids=str,
)
def test_workspace_grows_linearly(kernel, case):
    def workspace(length):
        arguments = case.but(batch=1, queries=length, keys=length).arguments("cuda")
        grad_out = noise_like(arguments["query"])
        torch.cuda.reset_peak_memory_stats()
        results = launch(kernel, arguments, grad_out)
        assert results["dq"].isfinite().all()
        memory = torch.cuda.memory_stats()
        return memory["requested_bytes.all.peak"] - memory["requested_bytes.all.current"]

    assert workspace(20480) <= 11 * workspace(2048)


@on(*CUDA_KERNELS)
def test_dropout_past_2_to_the_32_scores(kernel):
    """With equal scores and values of 1, an output counts its row's kept weights."""
    probability, keys, shape = 0.1, 256, (128, 128, 4096, 8)
    zeros = torch.zeros(1, 1, 4096, 8, dtype=FP16, device="cuda").expand(shape)
    ones = torch.ones(1, 1, keys, 8, dtype=FP16, device="cuda").expand(128, 128, -1, -1)
    torch.manual_seed(0)
    arguments = {"query": zeros, "key": ones, "value": ones, "dropout_p": probability}
    out = launch(kernel, arguments, None)["out"]
    kept = (out[..., 0].double() * keys * (1 - probability)).round().flatten(0, 1)
    assert abs(1 - kept.mean() / keys - probability) < 2**-16

    # Heads 2^32 scores apart, which a 32-bit counter would give one mask.
    standard = (kept - kept.mean()) / kept.std()
    products = standard * standard.roll(2**32 // (4096 * keys), 0)
    assert abs(products.sum()) < 5 * math.sqrt(products.numel())
