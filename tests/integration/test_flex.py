"""FlexAttention under the compiler and export, and PyTorch's own function under the switch."""

import contextlib
import functools
import io
import warnings

import numpy as np
import pytest
import torch
from target import DEVICE, ON_GPU, runs, served
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._higher_order_ops.flex_attention import flex_attention as higher_order_op
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa_ext
from cases import BF16, FP32
from mods import Flex, assert_accurate, attend, results_of
from sdpa_ext.flex.tracing import Trace

pytestmark = [
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    pytest.mark.usefixtures("fresh_dynamo"),
]


def biased(c, s, b, h, q, k):
    return s + c.table[h, q - k]


def causal(c, b, h, q, k):
    return q >= k


SMALL = Flex(biased, causal, BF16 if ON_GPU else FP32, queries=40, keys=56, block=(16, 16))
FUNCTIONS = {"ours": sdpa_ext.flex_attention, "pytorch": flex_attention}


def arguments_of(flex, tensors):
    """With plain functions for mods, which PyTorch's flex_attention asks for."""
    arguments, table = flex.arguments(tensors), tensors["table"]
    arguments["score_mod"] = lambda s, b, h, q, k: s + table[h, q - k]
    arguments["block_mask"].mask_mod = lambda b, h, q, k: q >= k
    return arguments


def assert_attends(function, flex=SMALL, max_scores=ON_GPU):
    __tracebackhide__ = True
    tensors = flex.tensors(DEVICE)
    outputs = attend(function, max_scores=max_scores, **arguments_of(flex, tensors))
    assert_accurate(results_of(outputs, tensors), flex, tensors)


def reaching_us(entry, *directions):
    return runs(*directions) if entry == "ours" else served(*directions)


def test_pytorchs_eager_call():
    with served("forward", "backward"):
        assert_attends(flex_attention)


@pytest.mark.parametrize(
    ("entry", "backend"), [("pytorch", "inductor"), ("ours", "aot_eager"), ("ours", "eager")]
)
def test_full_graph(entry, backend, monkeypatch):
    monkeypatch.setenv("CI", "1")  # Inductor is then stricter about the ops that it calls.
    compiled = torch.compile(FUNCTIONS[entry], fullgraph=True, backend=backend)
    with reaching_us(entry, "forward", "backward"):
        assert_attends(compiled, max_scores=ON_GPU or entry == "ours")


@pytest.mark.parametrize("entry", FUNCTIONS)
def test_new_lengths_and_numbers_need_no_new_graph(entry):
    def call(query, key, value, shift, gain):
        length = key.size(2)
        return FUNCTIONS[entry](
            query, key, value, lambda s, b, h, q, k: s * gain + (k + shift) % 7 / length
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    counts = set()
    with reaching_us(entry, "forward"):
        for length, shift, gain in [(20, 3, 0.5), (33, 11, 0.5), (47, 5, 1.25)]:
            tensors = SMALL.but(queries=length + 2, keys=length, kv_heads=4).tensors(DEVICE)
            inputs = [tensors[name].detach() for name in ("query", "key", "value")]
            torch.testing.assert_close(compiled(*inputs, shift, gain), call(*inputs, shift, gain))
            counts.add(counter.frame_count)
    assert len(counts) == 1


@pytest.mark.parametrize("compiles", [False, True])
def test_inference_mode(compiles):
    function = torch.compile(flex_attention, backend="aot_eager") if compiles else flex_attention
    with torch.inference_mode():
        tensors = {name: x.clone() for name, x in SMALL.tensors(DEVICE).items()}
        arguments = arguments_of(SMALL, tensors)
        with served("forward"):
            out = function(**arguments)
        assert torch.equal(out, sdpa_ext.flex_attention(**arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("entry", FUNCTIONS)
def test_cuda_graphs(entry):
    tensors = SMALL.tensors(DEVICE)
    arguments = arguments_of(SMALL, tensors)
    compiled = torch.compile(FUNCTIONS[entry], mode="reduce-overhead")
    with torch.no_grad(), reaching_us(entry, "forward"):
        for _ in range(4):
            tensors["table"].add_(torch.rand_like(tensors["table"]))
            assert torch.equal(compiled(**arguments), sdpa_ext.flex_attention(**arguments))


def test_checkpointing():
    def recomputed(**arguments):
        return checkpoint(sdpa_ext.flex_attention, **arguments, use_reentrant=False)

    with runs("forward", "backward") as launched:
        assert_attends(recomputed)
    assert sorted(launched.values()) == [1, 2]


def test_compiled_autograd():
    tensors = SMALL.tensors(DEVICE)
    outputs = attend(**arguments_of(SMALL, tensors))
    with compiled_autograd._enable(torch.compile(backend="aot_eager")), runs("backward"):
        results = results_of(outputs, tensors)
    assert_accurate(results, SMALL, tensors)


def test_compiled_autograd_sees_a_mods_new_numbers():
    query = SMALL.tensors(DEVICE)["query"]

    def gradient(width, slope, compiling):
        out = sdpa_ext.flex_attention(
            query, query, query, lambda s, b, h, q, k: s + slope * ((q - k) % width)
        )
        with compiling:
            return torch.autograd.grad(out, query, out.detach())

    for numbers in (3, 0.5), (5, 0.5), (5, 0.25):
        compiling = compiled_autograd._enable(torch.compile(backend="aot_eager"))
        expected = gradient(*numbers, contextlib.nullcontext())
        torch.testing.assert_close(gradient(*numbers, compiling), expected)


@pytest.mark.parametrize("changed", ["out", "key", "table", "kv_indices"])
def test_a_saved_tensor_changed_in_place_is_refused(changed):
    tensors = SMALL.tensors(DEVICE)
    arguments = arguments_of(SMALL, tensors)
    out = sdpa_ext.flex_attention(**arguments)
    saved = tensors | {"out": out, "kv_indices": arguments["block_mask"].kv_indices}
    saved[changed].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_backward_frees_what_was_saved():
    loss = sdpa_ext.flex_attention(**arguments_of(SMALL, SMALL.tensors(DEVICE))).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_opcheck():
    tensors = SMALL.tensors(DEVICE)
    arguments = arguments_of(SMALL, tensors)
    mask = arguments["block_mask"]
    trace = Trace(
        lambda s, *at: arguments["score_mod"](s * 0.5, *at), mask.mask_mod, tensors["key"]
    )
    inputs = [tensors[name] for name in ("query", "key", "value")]
    inputs += [trace.program, trace.captured, trace.integers, trace.reals]
    inputs += [[mask.kv_num_blocks, mask.kv_indices], 16, 16, None, "flash", True]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.sdpa_ext._flex_forward, tuple(inputs), test_utils=checks)


def test_flops_are_counted():
    tensors = SMALL.tensors(DEVICE)
    arguments = arguments_of(SMALL, tensors)
    with FlopCounterMode(display=False) as counter:
        sdpa_ext.flex_attention(**arguments).sum().backward()
    assert counter.get_total_flops() == 7 * 2 * tensors["query"].numel() * SMALL.keys


class Layer(torch.nn.Module):
    def __init__(self, block_mask=None):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(4, 200, device=DEVICE))
        self.block_mask = block_mask

    def forward(self, query, key, value):
        def score_mod(s, b, h, q, k):
            return 3 * torch.tanh(s / 3.0) + self.table[h, q - k + key.size(2)]

        return sdpa_ext.flex_attention(
            query, key, value, score_mod, self.block_mask, enable_gqa=True, return_lse=True
        )


def inputs_of(flex):
    return tuple(flex.tensors(DEVICE)[name].detach() for name in ("query", "key", "value"))


@pytest.mark.parametrize("masked", [False, True])
def test_export(masked):
    mask = create_block_mask(lambda b, h, q, k: q >= k + 3, 2, None, 40, 56, DEVICE, 16)
    layer = Layer(mask if masked else None)
    length = torch.export.Dim.STATIC if masked else torch.export.Dim.DYNAMIC
    exported = torch.export.export(layer, inputs_of(SMALL), dynamic_shapes=[{2: length}] * 3)
    file = io.BytesIO()
    torch.export.save(exported, file)
    inputs = inputs_of(SMALL if masked else SMALL.but(queries=23, keys=71))
    expected = layer(*inputs)
    with runs("forward"):
        torch.testing.assert_close(torch.export.load(file).module()(*inputs), expected)

    decomposed = exported.run_decompositions(sdpa_ext.decomposition_table())
    assert "sdpa_ext" not in decomposed.graph_module.code
    tolerances = {"rtol": 2e-2, "atol": 2e-2} if ON_GPU else {}
    with runs():
        torch.testing.assert_close(decomposed.module()(*inputs), expected, **tolerances)


@pytest.mark.parametrize(("entry", "strict"), [("ours", True), ("pytorch", False)])
def test_an_exported_higher_order_op_runs_here(entry, strict):
    class Biased(Layer):
        def forward(self, *inputs):
            return FUNCTIONS[entry](*inputs, lambda s, b, h, q, k: s + self.table[h, q - k])

    layer, inputs = Biased().requires_grad_(False), inputs_of(SMALL.but(kv_heads=4))
    exported = torch.export.export(layer, inputs, strict=strict).module()
    with reaching_us(entry, "forward"):
        assert torch.equal(exported(*inputs), layer(*inputs))


def test_an_exported_mod_that_we_cannot_compile_stays_with_pytorch():
    def unusual(s, b, h, q, k):
        return torch.asinh(s)

    class Unusual(torch.nn.Module):
        def forward(self, *inputs):
            return sdpa_ext.flex_attention(*inputs, unusual)

    inputs = inputs_of(SMALL.but(kv_heads=4))
    with pytest.warns(UserWarning, match="'asinh'"), runs():
        out = torch.export.export(Unusual(), inputs, strict=True).module()(*inputs)
    assert torch.equal(out, flex_attention(*inputs, unusual))


@pytest.mark.parametrize("scale", [1 / np.sqrt(7), torch.tensor(7**-0.5)], ids=["numpy", "tensor"])
def test_a_scale_that_dynamo_passes_as_a_tensor(scale):
    flex = SMALL.but(kv_heads=4, dtype=FP32)
    inputs = inputs_of(flex)
    with served("forward"):
        out = flex_attention(*inputs, scale=scale)
    torch.testing.assert_close(out, flex_attention(*inputs, scale=7**-0.5))


@pytest.mark.parametrize("source", ["table", "cast", "scalar"])
def test_a_mod_that_needs_float64_stays_with_pytorch(source):
    whole = 1_700_000_000 + 10 * torch.arange(56, device=DEVICE)
    seconds, start = whole.double(), torch.tensor(1.7e9, dtype=torch.float64)
    inputs = inputs_of(SMALL.but(kv_heads=4))
    time_of = {
        "table": lambda i: seconds[i],
        "cast": lambda i: whole[i].double(),
        "scalar": lambda i: whole[i] - start,
    }[source]

    def recency(s, b, h, q, k):
        return s - (time_of(q) - time_of(k)).abs().float() / 50

    with sdpa_ext.record() as report, served():
        out = flex_attention(*inputs, recency)
    assert torch.equal(out, flex_attention(*inputs, recency))
    assert "float64" in str(report)


@pytest.mark.parametrize("compiled", [False, True])
def test_numbers_are_not_taken_for_float64(compiled):
    """Dynamo passes NumPy's floats, and Python's once they change, as float64 tensors."""
    documents = torch.arange(56, device=DEVICE) // 8
    inputs, root = inputs_of(SMALL.but(kv_heads=4)), np.sqrt(2)

    def attend(gain):
        return [
            flex_attention(*inputs, lambda s, b, h, q, k: s + gain * documents[k]),
            flex_attention(
                *inputs, lambda s, b, h, q, k: s / root + (documents[q] == documents[k])
            ),
        ]

    if compiled:
        attend = torch.compile(attend, backend="aot_eager", dynamic=True)
    with served("forward"), sdpa_ext.record() as report:
        for gain in (0.25, 0.5, 0.75):
            attend(gain)
    assert "ran 6 of 6" in str(report) and "PyTorch" not in str(report)


def test_the_debug_flag_gives_mods_real_tensors(monkeypatch):
    flag = "torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"
    monkeypatch.setattr(flag, True)
    seen = set()
    with served():
        flex_attention(*inputs_of(SMALL.but(kv_heads=4)), lambda s, *_: seen.add(type(s)) or s)
    assert seen == {torch.Tensor}


def test_a_mod_that_we_cannot_compile_stays_with_pytorch():
    def unusual(s, b, h, q, k):
        return torch.erfinv(s.tanh() / 2)

    inputs = inputs_of(SMALL.but(kv_heads=4))
    expected = flex_attention(*inputs, unusual)
    with warnings.catch_warnings(record=True) as seen, sdpa_ext.record() as report, served():
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(flex_attention(*inputs, unusual), expected)
    (message,) = [str(each.message) for each in seen if "sdpa_ext" in str(each.message)]
    assert "score_mod 'unusual'" in message and "'erfinv'" in message
    assert "'erfinv'" in str(report)
    with pytest.raises(NotImplementedError, match="'unusual'.*'erfinv'"):
        torch.compile(sdpa_ext.flex_attention, backend="eager")(*inputs, unusual)


def test_a_mod_that_stays_with_pytorch_leaves_gradients_on():
    def unusual(s, b, h, q, k):
        with torch.no_grad():
            gain = s.erfc()
        return s * gain

    query, key, value = inputs_of(SMALL.but(kv_heads=4))
    with served(), pytest.warns(UserWarning, match="'erfc'"), torch.enable_grad():
        out = flex_attention(query.requires_grad_(), key, value, unusual)
        assert out.requires_grad and torch.is_grad_enabled()


def test_the_switch_takes_only_what_it_speeds_up():
    on_hopper = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
    before = dict(higher_order_op.py_kernels)
    for dtype, is_taken in ((FP32, False), (BF16, on_hopper)):
        inputs = inputs_of(SMALL.but(kv_heads=4, dtype=dtype))
        with sdpa_ext.sdpa_kernel(), runs(*["forward"] * is_taken):
            flex_attention(*inputs)
    assert higher_order_op.py_kernels == before
    with runs():
        flex_attention(*inputs)


def test_transformers(monkeypatch):
    """Gemma 2 has a softcap, grouped heads and a window, and the batch is padded."""
    transformers = pytest.importorskip("transformers")
    # transformers compiles both flex_attention and create_block_mask, which would take minutes.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    config = transformers.Gemma2Config(
        **{"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
        **{"sliding_window": 8, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="flex_attention")
    model.to(DEVICE)
    tokens = torch.randint(3, 50, (2, 21), device=DEVICE)
    kept = torch.arange(21, device=DEVICE) < torch.tensor([[21], [15]], device=DEVICE)

    def step(context, learns):
        model.zero_grad()
        with context, torch.set_grad_enabled(learns):
            out = model(tokens, attention_mask=kept, use_cache=False).last_hidden_state[kept]
            if learns:
                out.sin().sum().backward()
        return [out, *(each.grad for each in model.parameters() if learns)]

    found = step(served("forward", "backward"), learns=True)
    torch.testing.assert_close(found[:1], step(runs(), learns=False), rtol=1e-4, atol=1e-4)
    model.set_attn_implementation("eager")  # FlexAttention has no backward on the CPU.
    for result, expected in zip(found, step(contextlib.nullcontext(), learns=True), strict=True):
        assert (result - expected).norm() < 1e-4 * expected.norm()
