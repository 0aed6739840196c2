"""torch.compile, and the checks that PyTorch asks of a custom op."""

import pytest
import torch
import torch.nn.functional as F
from target import (
    DEVICE,
    ENTRIES,
    SMALL,
    assert_attends,
    detached,
    output_of,
    runs,
    served,
    start_python,
)
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

import sdpa_ext
from cases import FP32, Mask
from checking import noise_like
from comparison import assert_accurate, results_of
from families import launches

BIASED = SMALL.but(kv_heads=2, layout="transposed", mask=Mask(shape="HLS", gradient=True))
OPTIONS = BIASED.but(
    causal=True, window=(9, 0), softcap=2.0, alibi=True, sinks=True, key_lengths=(40, 17)
)
RAGGED = (5, 0, 19), (9, 4, 27)

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def arguments_for(entry, case):
    if entry == "varlen":
        return case.but(key_lengths=None, layout="contiguous").ragged_arguments(DEVICE, *RAGGED)
    return case.arguments(DEVICE)


@pytest.mark.parametrize(
    "entry, case, backend",
    [
        ("sdpa", BIASED, "inductor"),
        ("flash", OPTIONS.but(sinks=False), "inductor"),
        ("varlen", SMALL.but(causal=True), "inductor"),
        ("efficient", OPTIONS, "aot_eager"),
        ("attention", OPTIONS, "aot_eager"),
    ],
    ids=str,
)
def test_full_graph(entry, case, backend, monkeypatch):
    monkeypatch.setenv("CI", "1")  # Inductor is then stricter about the ops that it calls.
    compiled = torch.compile(ENTRIES[entry], fullgraph=True, backend=backend)
    with served("forward", "backward"):
        assert_attends(compiled, arguments_for(entry, case))


@pytest.mark.parametrize("entry, backend", [("sdpa", "inductor"), ("flash", "aot_eager")])
def test_dynamic_shapes_compile_once(entry, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(ENTRIES[entry], fullgraph=True, dynamic=True, backend=counter)
    with served("forward", "backward"):
        for batch, queries, keys in [(3, 24, 40), (5, 33, 19), (6, 130, 130)]:
            case = BIASED.but(batch=batch, queries=queries, keys=keys)
            assert_attends(compiled, case.arguments(DEVICE))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "query_shape, key_shape",
    [((1, 2), (3, 2)), ((), ()), ((2,), (2,)), ((2, 1, 2), (1, 3, 2))],
    ids=str,
)
@pytest.mark.parametrize("inference", [False, True])
def test_shapes_that_atens_meta_function_gets_wrong(query_shape, key_shape, inference):
    def flattened(**arguments):
        out = F.scaled_dot_product_attention(**arguments)
        return out.reshape(out.numel()).view(out.shape)

    shapes = {"query": (*query_shape, 24, 32), "key": (*key_shape, 40, 32)}
    shapes["value"] = (*key_shape, 40, 16)
    arguments = {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}
    with served("forward"), torch.inference_mode(inference):
        out = torch.compile(flattened, fullgraph=True, backend="aot_eager")(**arguments)
    assert_accurate({"out": out}, arguments)


@pytest.mark.parametrize("way", ["eager", "reentrant", "inductor"])
def test_checkpointing_recomputes_the_same_dropout_mask(way):
    query, key, value = SMALL.but(dtype=FP32).arguments(DEVICE).values()

    def block(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.5)

    def step(*tensors):
        return checkpoint(block, *tensors, use_reentrant=way == "reentrant")

    with served("forward", "backward") as launched:
        out = (torch.compile(step, fullgraph=True) if way == "inductor" else step)(
            query, key, value
        )
        out.sum().backward()
    assert sum(launched.values()) == 3
    # The output is linear in the values, so this holds only if every pass drew the same mask.
    torch.testing.assert_close((value.grad * value).sum(), out.sum(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("backend, fullgraph", [("inductor", True), ("aot_eager", False)])
def test_bounds_on_the_lengths_may_be_tensors(backend, fullgraph):
    def attend(max_q, max_k, **arguments):
        max_q, max_k = (arguments[name].diff().max() for name in ("cu_seq_q", "cu_seq_k"))
        return sdpa_ext.varlen_attention(**arguments, max_q=max_q, max_k=max_k, return_lse=True)

    compiled = torch.compile(attend, fullgraph=fullgraph, backend=backend)
    with runs("forward", "backward"):
        for lengths in (RAGGED, ((20, 3, 1), (2, 30, 8))):
            assert_attends(compiled, SMALL.ragged_arguments(DEVICE, *lengths))


def test_two_calls_with_dropout_are_not_merged():
    arguments = SMALL.but(dropout=0.5).arguments(DEVICE)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice():
        return [F.scaled_dot_product_attention(**arguments) for _ in range(2)]

    with served("forward"):
        assert not torch.equal(*twice())


def test_compiled_autograd_after_an_eager_forward():
    counter = CompileCounterWithBackend("aot_eager")
    compiler = torch.compile(backend=counter, fullgraph=True)
    for entry, case in [("sdpa", BIASED), ("sdpa", BIASED.but(scale=0.1)), ("flash", OPTIONS)]:
        arguments = case.arguments(DEVICE)
        grad_out = noise_like(arguments["query"])
        with served("forward", "backward"):
            out, lse = ENTRIES[entry](**arguments)
            with compiled_autograd._enable(compiler):
                results = results_of(out, lse, arguments, grad_out)
        assert_accurate(results, arguments, grad_out)
    assert counter.frame_count == 3


@pytest.mark.gpu
def test_cuda_graphs():
    compiled = torch.compile(ENTRIES["sdpa"], fullgraph=True, mode="reduce-overhead")
    with sdpa_ext.sdpa_kernel(strict=True):
        with runs("forward", "backward"):
            for seed in range(3):  # Warms up, then records.
                assert_attends(compiled, BIASED.but(seed=seed).arguments(DEVICE))
        with runs():  # A replay runs none of our host code.
            assert_attends(compiled, BIASED.but(seed=3).arguments(DEVICE))


def test_switching_leaves_no_stale_kernel():
    arguments = detached(SMALL.arguments(DEVICE))
    compiled = torch.compile(ENTRIES["sdpa"], fullgraph=True)

    def ran_ours():
        with launches() as launched:
            compiled(**arguments)
        return bool(launched)

    assert not ran_ours()
    with sdpa_ext.sdpa_kernel(strict=True):
        assert ran_ours()
    assert not ran_ours()
    sdpa_ext.enable(strict=True)
    try:
        assert ran_ours()
    finally:
        sdpa_ext.disable()
    assert not ran_ours()


def test_a_block_reuses_the_graphs_of_the_last_one_like_it():
    arguments, counter = detached(SMALL.arguments(DEVICE)), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ENTRIES["sdpa"], fullgraph=True, backend=counter)
    for _ in range(3):
        with served("forward"):
            compiled(**arguments)
        with runs():
            compiled(**arguments)
    assert counter.frame_count == 2


def test_pytorchs_context_manager_inside_a_compiled_function():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(**arguments):
        with torch.nn.attention.sdpa_kernel(SDPBackend.OVERRIDEABLE):
            return ENTRIES["sdpa"](**arguments)

    with runs("forward", "backward"):
        assert_attends(attend, BIASED.arguments(DEVICE))


CACHED_PROGRAM = """
import sys, torch
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.manual_seed(0)
x = torch.randn(2, 2, 24, 32, device=sys.argv[1])
expected = torch.softmax(x @ x.mT / 32**0.5, -1) @ x

def run():
    attend = torch.compile(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    torch.testing.assert_close(attend(x), expected, rtol=1e-4, atol=1e-4)

if sys.argv[2] == "with":
    import sdpa_ext
    for context in (sdpa_kernel(SDPBackend.OVERRIDEABLE), sdpa_ext.sdpa_kernel(strict=True)):
        torch.compiler.reset()
        with context:
            run()
    print("launches:", sum(sdpa_ext._C._testing.launch_counts().values()))
else:
    sys.modules["sdpa_ext"] = None
    run()
"""


def test_a_process_without_the_package_never_meets_our_cached_graphs(tmp_path):
    def run(package):
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return output_of(start_python("-c", CACHED_PROGRAM, DEVICE, package, **cache))

    assert "launches: 2" in run("with")
    assert any("sdpa_ext" in path.read_text() for path in tmp_path.rglob("*.py"))
    run("without")


@pytest.mark.parametrize(
    "op, entry, case",
    [
        ("flash_attention", "flash", OPTIONS),
        ("efficient_attention", "efficient", BIASED.but(value_dim=16)),
        ("varlen_attention", "varlen", OPTIONS),
    ],
    ids=str,
)
def test_opcheck_on_public_ops(op, entry, case):
    arguments = arguments_for(entry, case.but(dtype=FP32, key_lengths=None))
    with runs("forward", "backward"):
        outcomes = torch.library.opcheck(getattr(torch.ops.sdpa_ext, op), (), arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
def test_opcheck_on_private_ops(dropout_p):
    arguments = BIASED.but(dtype=FP32).arguments(DEVICE)
    tensors = [arguments[name] for name in ("query", "key", "value", "attn_mask")]
    others = (*[None] * 5, 0, 0, dropout_p, None, 0.0, -1, 0, False, "efficient")
    with runs("forward", "backward"):
        torch.library.opcheck(torch.ops.sdpa_ext._forward, (*tensors, *others))
        call = (*(tensor.detach() for tensor in tensors), *others)
        out, lse, statistics, random_state = torch.ops.sdpa_ext._forward(*call)
        seeds = torch.randn_like(out), torch.randn_like(lse)
        saved = out, statistics, random_state
        torch.library.opcheck(torch.ops.sdpa_ext._backward, (*call, *saved, *seeds, True))
    tangents = (random_state, *map(torch.randn_like, tensors), None)
    with runs("jvp", "hvp"):
        torch.library.opcheck(torch.ops.sdpa_ext._jvp, (*call, *tangents))
        torch.library.opcheck(torch.ops.sdpa_ext._hvp, (*call, *tangents, *seeds, True))
