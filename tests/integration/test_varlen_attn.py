"""PyTorch's varlen_attn on our kernels."""

import pytest
import torch
from entry_points import KEY_LENGTHS, LENGTHS, VARLEN_OPTIONS, each_way, run_as, through_varlen
from target import (
    DEVICE,
    SMALL,
    assert_attends,
    detached,
    served,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

import sdpa_ext
from comparison import assert_accurate
from pages import paginate

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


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
