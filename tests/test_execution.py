"""Streams, threads, CUDA graphs, repeatability, and going on after an error."""

import concurrent.futures
import gc

import pytest
import torch

from cases import FP32, Case, Mask
from checking import check, noise_like, run
from comparison import assert_accurate, assert_identical, results_of
from families import (
    CUDA_KERNELS,
    EFFICIENT,
    GPU_KERNELS,
    assert_launches,
    deterministic_algorithms,
    on,
)

BIASED = Case(heads=4, kv_heads=2, mask=Mask(shape="1HLS", gradient=True))
# Between them these use every pre-pass and workspace.
CASES = [
    Case(causal=True, head_dim=128),
    BIASED,
    Case(queries=640, keys=640, heads=8, mask=Mask("bool", "documents", "11LS")),
    Case(queries=1, keys=3000, heads=8, kv_heads=2),
    Case(head_dim=20, layout="offset1"),
    Case(queries=100, keys=3000, heads=1, head_dim=256),
    Case(queries=700, keys=333, heads=4, kv_heads=1, mask=Mask("inf", "documents", "11LS")),
]
cases = pytest.mark.parametrize("case", CASES, ids=str)


def overwrite(arguments, source):
    for name, tensor in source.items():
        if torch.is_tensor(tensor):
            arguments[name].detach().copy_(tensor)


@on(*GPU_KERNELS)
@cases
def test_runs_on_the_current_stream(kernel, route, case):
    arguments, late = case.arguments("cuda"), case.but(seed=1).arguments("cuda")
    grad_out, late_grad_out = torch.zeros_like(late["query"]), noise_like(late["query"])
    run(kernel, case.arguments("cuda"), route)  # Loading a kernel would synchronise the streams.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5_000_000)  # Work on any other stream would read the old values.
        overwrite(arguments, late)
        out, lse = kernel.attend(arguments, route)
        torch.cuda._sleep(5_000_000)
        results = results_of(out, lse, arguments, grad_out.copy_(late_grad_out))
    torch.cuda.synchronize()
    assert_accurate(results, arguments, grad_out)


@on(*GPU_KERNELS)
def test_runs_on_the_inputs_device(kernel, route):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(kernel, BIASED.arguments("cuda:1"), route)


def test_runs_in_new_threads_at_once(kernel):
    calls = [BIASED.but(seed=seed).arguments(kernel.device) for seed in range(4)]
    with (
        assert_launches("forward", "backward", among=kernel.serving(calls[0])),
        concurrent.futures.ThreadPoolExecutor(len(calls)) as pool,
    ):
        outcomes = list(pool.map(lambda arguments: run(kernel, arguments), calls))
    for arguments, results in zip(calls, outcomes, strict=True):
        assert_accurate(results, arguments, noise_like(results["out"]))


def assert_graph_replays(kernel, route, arguments, replacement):
    grad_out = noise_like(arguments["query"])
    run(kernel, arguments, route)
    graph = torch.cuda.CUDAGraph()
    among = kernel.serving(arguments)
    with assert_launches("forward", "backward", among=among), torch.cuda.graph(graph):
        results = results_of(*kernel.attend(arguments, route), arguments, grad_out)
    graph.replay()
    overwrite(arguments, replacement)
    graph.replay()
    assert_accurate(results, arguments, grad_out)


@on(*GPU_KERNELS)
@cases
def test_graph_replays_on_new_values(kernel, route, case):
    replacement = case.but(seed=1).arguments("cuda")
    if case.mask:
        replacement["attn_mask"] = replacement["attn_mask"].flip(-1)
    assert_graph_replays(kernel, route, case.arguments("cuda"), replacement)


@on(*CUDA_KERNELS)
@pytest.mark.parametrize("queries", [1, 200])
def test_graph_replays_on_new_key_lengths(kernel, queries):
    case = Case(queries=queries, keys=900, causal=True, lower_right=True, key_lengths=(300, 900))
    replacement = case.but(key_lengths=(801, 257)).arguments("cuda")
    assert_graph_replays(kernel, "op", case.arguments("cuda"), replacement)


@on(*CUDA_KERNELS)
def test_graph_replays_on_new_sequence_offsets(kernel):
    arguments, replacement = (
        Case(causal=True).ragged_arguments("cuda", lengths, lengths)
        for lengths in ([300, 20, 80], [0, 100, 300])
    )
    assert_graph_replays(kernel, "op", arguments, replacement)


def assert_repeats(kernel, case, route, repeats):
    if kernel.device == "cuda":
        case = case.but(batch=6, queries=520, keys=1100)
    arguments = case.arguments(kernel.device)
    first = run(kernel, arguments, route)
    for _ in range(repeats):
        assert_identical(run(kernel, arguments, route), first)
    assert_accurate(first, arguments, noise_like(first["out"]))


SUMMED = [BIASED, BIASED.but(mask=Mask(shape="111S", gradient=True), sinks=True)]


@pytest.mark.parametrize("case", [BIASED.but(mask=None, causal=True), *SUMMED], ids=str)
def test_deterministic_mode_repeats_every_result(kernel, route, dtype, case):
    with deterministic_algorithms():
        assert_repeats(kernel, case.but(dtype=dtype, sinks=case.sinks and route == "op"), route, 4)


@on(EFFICIENT)
@pytest.mark.parametrize("case", SUMMED, ids=str)
def test_repeats_unasked(kernel, dtype, case):
    assert_repeats(kernel, case.but(dtype=dtype), "op", 4)


def reordering_slack(gradient):
    """Float32 sums taken in another order differ slightly, and may round to the next value."""
    size = gradient.float().abs()
    return torch.finfo(gradient.dtype).eps * size + 2**-18 * size.max()


@on(*GPU_KERNELS)
@cases
def test_results_repeat_beside_a_busy_stream(kernel, case):
    """A race shows as a result that changes when another kernel disturbs the timing."""
    repeats = 1000 if kernel.family != "portable" or case is CASES[0] else 20
    arguments = case.but(batch=8).arguments("cuda")
    first = check(kernel, arguments)
    grad_out = noise_like(first["out"])
    slack = dict.fromkeys(first, 0)
    if kernel.family == "flash":
        slack |= {name: reordering_slack(first[name]) for name in first.keys() - {"out", "lse"}}
    matrix = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    product, busy = torch.empty_like(matrix), torch.cuda.Stream()
    differs = {name: torch.zeros_like(x, dtype=torch.bool) for name, x in first.items()}
    busy.wait_stream(torch.cuda.current_stream())
    for _ in range(repeats):
        with torch.cuda.stream(busy):
            torch.mm(matrix, matrix, out=product)
        for name, result in results_of(*kernel.attend(arguments), arguments, grad_out).items():
            is_equal = result == first[name]  # The LSE of a row with no key is -inf.
            differs[name] |= ~(is_equal | ((result - first[name]).abs() <= slack[name]))
    torch.cuda.synchronize()
    assert {name: int(flags.sum()) for name, flags in differs.items()} == dict.fromkeys(first, 0)


@on(*CUDA_KERNELS)
def test_finishes_on_fewer_multiprocessors_than_planned(kernel, narrow_stream):
    for case in CASES:
        arguments = case.but(batch=12).arguments("cuda")
        grad_out = noise_like(arguments["query"])
        torch.cuda.synchronize()
        with torch.cuda.stream(narrow_stream):
            results = results_of(*kernel.attend(arguments), arguments, grad_out)
        narrow_stream.synchronize()
        assert_accurate(results, arguments, grad_out)


def test_output_too_large_for_memory(kernel, route):
    arguments = Case(batch=1, heads=1).arguments(kernel.device)
    huge = {name: tensor.expand(2**20, 2**10, -1, -1) for name, tensor in arguments.items()}
    huge["query"] = huge["query"][:, :, :1].expand(-1, -1, 2**16, -1)
    # PyTorch's CPU allocator raises a plain RuntimeError.
    error = RuntimeError if kernel.device == "cpu" else torch.OutOfMemoryError
    with pytest.raises(error, match="memory"):
        kernel.attend(huge, route)
    check(kernel, arguments, route)


@on(*GPU_KERNELS)
def test_running_out_of_memory_at_each_allocation(kernel):
    case = BIASED.but(batch=8, head_dim=128, queries=2048, keys=512, heads=8)
    gc.collect()
    torch.cuda.empty_cache()  # Or the inputs could pin a cached block with room for the whole call.
    arguments = case.arguments("cuda")
    grad_out = noise_like(arguments["query"])
    torch.cuda.empty_cache()
    reserved, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
    failures, results = 0, None
    try:
        while results is None:
            torch.cuda.set_per_process_memory_fraction((reserved + failures * 2**24) / total)
            try:
                results = results_of(*kernel.attend(arguments), arguments, grad_out)
            except torch.OutOfMemoryError:
                failures += 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failures > 0
    assert_accurate(results, arguments, grad_out)


BAD_ARGUMENTS = {
    "dtype": lambda call: {"key": call["key"].to(FP32)},
    "integers": lambda call: {name: call[name].int() for name in ("query", "key", "value")},
    "device": lambda call: {"value": call["value"].to("cpu" if call["value"].is_cuda else "meta")},
    "rank": lambda call: {"query": call["query"][0, 0, 0]},
    "head_dim": lambda call: {"key": call["key"][..., :32]},
    "lengths": lambda call: {"value": call["value"][:, :, :100]},
    "batch": lambda call: {"query": call["query"].repeat(3, 1, 1, 1)},
    "heads": lambda call: {"query": call["query"][:, :3]},
    "ungrouped": lambda call: {"enable_gqa": False},
    "mask_shape": lambda call: {"attn_mask": call["attn_mask"][..., :100]},
    "mask_dtype": lambda call: {"attn_mask": call["attn_mask"].int()},
    "negative_dropout": lambda call: {"dropout_p": -0.1},
    "dropout_above_one": lambda call: {"dropout_p": 1.5},
    "too_long": lambda call: {
        "attn_mask": None,
        **{name: call[name][:, :, :1].expand(-1, -1, 2**31, -1) for name in ("key", "value")},
    },
}


@pytest.mark.parametrize("mistake", BAD_ARGUMENTS)
def test_next_call_runs_after_a_bad_argument(kernel, route, mistake):
    arguments = BIASED.but(queries=40, keys=140).arguments(kernel.device)
    with assert_launches(), pytest.raises(RuntimeError):
        kernel.attend(arguments | BAD_ARGUMENTS[mistake](arguments), route)
    check(kernel, arguments, route)
