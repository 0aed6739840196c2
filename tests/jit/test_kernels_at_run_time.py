"""The project's own kernels, compiled by NVRTC from the headers that the package ships."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

import sdpa_ext
from cases import FP32, Case, Mask
from checking import check, noise_like, run
from comparison import assert_accurate, assert_identical, results_of
from families import EFFICIENT, FLASH, FLASH_PASSES, on
from sdpa_ext._C import _testing
from sdpa_ext.flex.tracing import Trace

INCLUDE = Path(sdpa_ext.__file__).with_name("include")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SDPA_EXT_CACHE_DIR", str(tmp_path))
    return tmp_path


@contextlib.contextmanager
def at_run_time():
    _testing.compile_at_run_time(True)
    try:
        yield
    finally:
        _testing.compile_at_run_time(False)


def test_every_shipped_header_compiles():
    if torch.version.cuda is None:
        pytest.skip("this torch installs no NVRTC")
    headers = sorted(path.relative_to(INCLUDE) for path in INCLUDE.rglob("*.*h"))
    assert len(headers) > 50
    cubin, log, _ = _testing.compile_kernel("".join(f'#include "{x}"\n' for x in headers), "90a")
    assert cubin.startswith(b"\x7fELF") and "warning" not in log


@pytest.mark.parametrize("function", ["efficient_forward_kernel", "decode_kernel"])
def test_an_sm80_kernel_compiles(function):
    sources = [text for text, _ in _testing.kernel_sources() if function in text]
    if not sources:
        pytest.skip("sdpa_ext was built without its CUDA kernels")
    cubin, _, _ = _testing.compile_kernel(sources[0], "80")
    assert function.encode() in cubin and b"sdpa_ext_shared_memory\0" in cubin


@pytest.mark.parametrize(
    "function",
    [
        *(f"flash_{name}_kernel" for name in ("forward", "backward", "grad_query")),
        *(f"efficient_{name}_kernel" for name in ("forward", "query", "key_value")),
        "decode_kernel",
    ],
)
def test_a_kernel_compiles_with_a_mod(function):
    sources = [source for source in _testing.kernel_sources() if function in source[0]]
    if not sources:
        pytest.skip(f"sdpa_ext was built without {function}")
    query, table = torch.empty(1, 2, 256, 64, dtype=torch.float16), torch.empty(2, 256)
    trace = Trace(lambda s, b, h, i, j: s.tanh() + table[h, j], lambda b, h, i, j: i >= j, query)
    mod = trace.program, trace.captured, trace.integers, trace.reals
    code, *_ = torch.ops.sdpa_ext._emit_mod(query, query, query, *mod, [], 0, 0, None, "flash", [0])
    text, architecture = sources[0]
    text = re.sub(r"variant::\w+", "variant::WithUserMod<UserMod, 128, 128, 0, 0>", text)
    text = text.replace("\n", f'\n#include "device/score/user_mods.cuh"\n{code}', 1)
    cubin, _, _ = _testing.compile_kernel(text, architecture)
    assert function.encode() in cubin and b"UserMod" in cubin


REPEATABLE = [
    Case(head_dim=128, causal=True, batch=8, heads=8, keys=200),
    Case(queries=1, keys=3000, heads=8, kv_heads=2),
]


@on(FLASH_PASSES, EFFICIENT)
@pytest.mark.parametrize("case", REPEATABLE, ids=str)
def test_it_gives_the_precompiled_bits(kernel, case):
    arguments = case.arguments("cuda")
    if case.queries == 1:
        arguments = {name: x.detach() if torch.is_tensor(x) else x for name, x in arguments.items()}
    precompiled = run(kernel, arguments)
    with at_run_time():
        assert_identical(run(kernel, arguments), precompiled)


@on(EFFICIENT)
def test_the_first_call_compiles_and_the_second_does_not(kernel, cache):
    arguments = Case(FP32, 32, mask=Mask(gradient=True)).arguments("cuda")
    with at_run_time():
        check(kernel, arguments)
        entries = sorted(cache.rglob("*"))
        check(kernel, arguments)
    assert len(entries) >= 4 and sorted(cache.rglob("*")) == entries


@on(FLASH)
def test_the_first_call_may_be_captured(kernel):
    arguments = Case(head_dim=96, batch=8, heads=8, keys=900).arguments("cuda")
    grad_out = noise_like(arguments["query"])
    graph = torch.cuda.CUDAGraph()
    with at_run_time(), torch.cuda.graph(graph):
        results = results_of(*kernel.attend(arguments), arguments, grad_out)
    graph.replay()
    assert_accurate(results, arguments, grad_out)
