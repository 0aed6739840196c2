"""Ragged batches in the packed layout."""

import itertools
import math

import pytest
import torch

import sdpa_ext
from cases import BF16, FP16, FP32, FP64, Case, grid
from checking import check, noise_like, run
from comparison import assert_accurate, assert_identical, expected_results
from families import CPU, CUDA_KERNELS, PORTABLE, assert_launches, on
from layouts import LAYOUTS

LENGTHS = {
    "self": ([130, 1, 64, 257, 19], [130, 1, 64, 257, 19]),
    "cross": ([70, 200, 3, 129], [300, 50, 140, 128]),
    "empty": ([0, 140, 0, 30, 70, 0], [0, 90, 60, 0, 200, 0]),
    "steps": ([1, 1, 2, 0, 1], [500, 33, 130, 20, 0]),
    "single": ([200], [333]),
    "many": ([5, 17, 0, 9] * 10, [11, 17, 3, 2] * 10),
}
BASE = Case(heads=4, kv_heads=2)
OPTIONS = [
    BASE.but(kv_heads=None),
    BASE.but(causal=True),
    BASE.but(causal=True, lower_right=True, value_dim=32),
    BASE.but(window=(40, 9), lower_right=True, softcap=2.0, alibi=True, sinks=True, scale=0.2),
    BASE.but(dropout=0.2, causal=True),
]


def at(dtype, *dims):
    return [case.but(dtype=dtype, head_dim=dim) for dim in dims for case in OPTIONS]


@pytest.mark.parametrize("lengths", LENGTHS)
@grid(
    (CUDA_KERNELS, at(BF16, 64, 128) + at(FP16, 40, 256)[1::2]),
    (CUDA_KERNELS, at(FP32, 64) + at(FP32, 20, 128)[1::2]),
    ([PORTABLE], at(BF16, 16)[1::2]),
    ([CPU], at(FP32, 16) + at(BF16, 20)[3:] + at(FP64, 16)[3:]),
)
def test_against_float64(kernel, case, lengths):
    arguments = case.ragged_arguments(kernel.device, *LENGTHS[lengths])
    check(kernel, arguments, lse_gradient=True, cancellation=lengths == "steps")


def test_reference_is_attention_over_each_sequence():
    arguments = OPTIONS[3].but(dtype=FP64).ragged_arguments("cpu", *LENGTHS["cross"])
    packed = expected_results(arguments)
    offsets = [arguments.pop(f"cu_seq_{side}").tolist() for side in "qk"]
    del arguments["max_q"], arguments["max_k"]
    for queries, keys in zip(*map(itertools.pairwise, offsets), strict=True):
        spans = {"query": slice(*queries), "key": slice(*keys), "value": slice(*keys)}
        one = {name: arguments[name][span].transpose(0, 1) for name, span in spans.items()}
        out, lse = packed["out"][spans["query"]].transpose(0, 1), packed["lse"][:, spans["query"]]
        assert_accurate({"out": out, "lse": lse}, arguments | one)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(kernel, layout):
    check(kernel, BASE.but(layout=layout).ragged_arguments(kernel.device, *LENGTHS["cross"]))


def test_loose_bounds_and_int64_offsets(kernel):
    arguments = OPTIONS[2].ragged_arguments(kernel.device, *LENGTHS["cross"])
    offsets = {name: arguments[name].long() for name in ("cu_seq_q", "cu_seq_k")}
    check(kernel, arguments | offsets | {"max_q": 1000, "max_k": 5000})


def test_key_lengths_within_each_sequence(kernel):
    case = OPTIONS[2].but(key_lengths=(100, 50, 0, 127))
    arguments = case.ragged_arguments(kernel.device, *LENGTHS["cross"])
    spans = itertools.pairwise(arguments["cu_seq_k"].tolist())
    for (begin, end), length in zip(spans, case.key_lengths, strict=True):
        for name in ("key", "value"):
            arguments[name].detach()[begin + length : end] = math.nan
    check(kernel, arguments)


def test_nan_stays_in_its_sequence(kernel):
    arguments = BASE.ragged_arguments(kernel.device, [70, 30, 90], [70, 30, 90])
    clean = run(kernel, arguments)
    for name in ("query", "key", "value"):
        arguments[name].detach()[70:100] = math.nan
    others = [*range(70), *range(100, 190)]

    def of_others(results):
        return {name: x[:, others] if name == "lse" else x[others] for name, x in results.items()}

    assert_identical(of_others(run(kernel, arguments)), of_others(clean))


@pytest.mark.parametrize("lengths", [([0, 0], [0, 0]), ([0, 0], [5, 9]), ([5, 9], [0, 0])], ids=str)
def test_no_tokens_at_all(kernel, lengths):
    arguments = BASE.ragged_arguments(kernel.device, *lengths)
    results = run(kernel, arguments)
    assert_accurate(results, arguments, noise_like(results["out"]))


@on(*CUDA_KERNELS)
@pytest.mark.parametrize("offsets", [[-7, 10**9, 50], [150, 20, -(2**31)]], ids=str)
def test_offsets_out_of_range_leave_the_gpu_usable(kernel, offsets):
    arguments = BASE.ragged_arguments(kernel.device, [100, 100], [100, 100])
    wild = torch.tensor(offsets, dtype=torch.int32, device=kernel.device)
    run(kernel, arguments | {"cu_seq_q": wild, "cu_seq_k": wild})
    check(kernel, arguments)


def test_function_and_op_agree(device):
    arguments = OPTIONS[3].ragged_arguments(device, *LENGTHS["cross"])
    with assert_launches("forward"):
        out, lse = torch.ops.sdpa_ext.varlen_attention(**arguments)
    assert lse.shape == (BASE.heads, sum(LENGTHS["cross"][0]))
    assert torch.equal(sdpa_ext.varlen_attention(**arguments), out)
