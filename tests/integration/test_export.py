"""torch.export, decomposition to core ATen, and ONNX."""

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
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export

import sdpa_ext
from cases import BF16, FP32, FP64, Mask
from checking import noise_like
from comparison import assert_accurate

PLAIN = SMALL.but(dtype=FP32)
MASKED = PLAIN.but(kv_heads=2, mask=Mask("bias", "empty_rows", "HLS", gradient=True))
OPTIONS = MASKED.but(
    causal=True, lower_right=True, window=(9, 0), softcap=2.0, alibi=True, sinks=True
)
RAGGED = (5, 0, 19), (9, 4, 27)


def overrideable(query, key, value, attn_mask=None, enable_gqa=False, **options):
    op = torch.ops.aten._scaled_dot_product_fused_attention_overrideable
    return op(query, key, value, attn_mask, **options)[:2]


class Attention(torch.nn.Module):
    """A call's tensors are the inputs, and its other arguments are constants."""

    def __init__(self, entry, arguments):
        super().__init__()
        self.attend = (ENTRIES | {"overrideable": overrideable})[entry]
        self.options = {name: x for name, x in arguments.items() if not torch.is_tensor(x)}

    def forward(self, tensors):
        return self.attend(**tensors, **self.options)


def tensors_of(arguments):
    return {name: x for name, x in arguments.items() if torch.is_tensor(x)}


def decomposed(program):
    program = program.run_decompositions(sdpa_ext.decomposition_table())
    ops = {node.target for node in program.graph.nodes if hasattr(node.target, "tags")}
    checks = {torch.ops.aten._assert_tensor_metadata.default, torch.ops.aten._assert_scalar.default}
    assert [op for op in ops - checks if torch.Tag.core not in op.tags] == []
    return program


def as_function(program):
    module = program.module()
    return lambda **arguments: module(tensors_of(arguments))


def arguments_for(entry, case, device=DEVICE):
    return case.ragged_arguments(device, *RAGGED) if entry == "varlen" else case.arguments(device)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_our_kernels(strict):
    arguments = OPTIONS.but(dtype=SMALL.dtype).arguments(DEVICE)
    program = export(Attention("attention", arguments), (tensors_of(arguments),), strict=strict)
    with runs("forward", "backward"):
        assert_attends(as_function(program), arguments)


@pytest.mark.parametrize(
    "entry, case",
    [
        ("sdpa", MASKED),
        ("overrideable", MASKED.but(causal=True, scale=-0.5)),
        ("flash", OPTIONS.but(key_lengths=(31, 0))),
        ("flash", PLAIN.but(dtype=BF16, value_dim=16, mask=Mask("bool", "empty_rows"))),
        ("efficient", PLAIN.but(mask=Mask("min", "empty_rows", "LS"))),
        ("efficient", PLAIN.but(dtype=FP64, window=(2, 5), key_lengths=(3, 40))),
        ("efficient", PLAIN.but(keys=0)),
        ("varlen", PLAIN),
        ("varlen", OPTIONS.but(key_lengths=(9, 2, 11))),
    ],
    ids=str,
)
def test_decomposition_is_core_aten_and_right(entry, case):
    arguments = arguments_for(entry, case)
    with sdpa_ext.sdpa_kernel(strict=True):
        program = decomposed(export(Attention(entry, arguments), (tensors_of(arguments),)))
    with runs():
        out, lse = as_function(program)(**detached(arguments))
    assert_accurate({"out": out} if lse is None else {"out": out, "lse": lse}, arguments)


@pytest.mark.parametrize("entry", ["flash", "varlen"])
def test_a_deterministic_call_decomposes(entry):
    arguments = detached(arguments_for(entry, PLAIN))
    module = Attention(entry, arguments | {"deterministic": True})
    out, lse = as_function(decomposed(export(module, (tensors_of(arguments),))))(**arguments)
    assert_accurate({"out": out, "lse": lse}, arguments)


@pytest.mark.parametrize("entry", ["sdpa", "flash"])
def test_a_program_that_holds_the_private_op_decomposes(entry):
    arguments = MASKED.arguments(DEVICE)
    with sdpa_ext.sdpa_kernel(strict=True):
        program = export(Attention(entry, arguments), (tensors_of(arguments),)).run_decompositions()
    with runs("forward", "backward"):
        assert_attends(as_function(program), arguments)
    with runs():
        assert_attends(as_function(decomposed(program)), arguments)


class Rolled(torch.nn.Module):
    """How it decomposes depends on the output's shape."""

    def forward(self, query, key):
        return F.scaled_dot_product_attention(query, key, key).roll(1, -2).roll(1, 0)


every_rank = pytest.mark.parametrize(
    "of_query, of_key",
    [((), ()), ((2,), (2,)), ((2, 4), (2, 4)), ((1, 4), (2, 4)), ((2, 4, 5), (2, 4, 5))],
    ids=str,
)


def rows(batch, length):
    return noise_like(torch.empty(*batch, length, 8, device=DEVICE))


@every_rank
@pytest.mark.parametrize("ours", [False, True])
def test_sdpa_of_any_rank_decomposes_and_is_saved(of_query, of_key, ours, tmp_path):
    dims = {len(of_query): Dim("length", max=512)}, None
    with sdpa_ext.sdpa_kernel(strict=True):
        program = export(Rolled(), (rows(of_query, 5), rows(of_key, 7)), dynamic_shapes=dims)
        program = decomposed(program) if ours else program.run_decompositions()
    torch.export.save(program, tmp_path / "rolled.pt2")
    inputs = rows(of_query, 9), rows(of_key, 7)
    with runs() if ours else runs("forward"):
        found = torch.export.load(tmp_path / "rolled.pt2").module()(*inputs)
    torch.testing.assert_close(found, Rolled()(*inputs))


@every_rank
def test_fake_sdpa_in_inference_mode_has_the_real_shape(of_query, of_key):
    inputs = rows(of_query, 5), rows(of_key, 7)
    with sdpa_ext.sdpa_kernel(strict=True), torch.inference_mode(), FakeTensorMode() as mode:
        fake = Rolled()(*map(mode.from_tensor, inputs))
    assert fake.shape == Rolled()(*inputs).shape


def test_the_overrideable_op_decomposes_in_inference_mode():
    arguments = detached(MASKED.arguments(DEVICE))
    with torch.inference_mode(), runs():
        program = decomposed(export(Attention("overrideable", arguments), (tensors_of(arguments),)))
        out, lse = as_function(program)(**arguments)
    assert_accurate({"out": out, "lse": lse}, arguments)


def test_decomposed_dropout_keeps_and_scales_weights():
    arguments = detached(PLAIN.but(dropout=0.25, keys=32).arguments(DEVICE))
    arguments["value"] = torch.eye(32, device=DEVICE)
    program = decomposed(export(Attention("flash", arguments), (tensors_of(arguments),)))
    out, lse = as_function(program)(**arguments)
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert_accurate({"out": out, "lse": lse}, arguments | {"keep": out != 0})


def test_ragged_decomposition_has_dynamic_sizes():
    def arguments(lengths):
        return OPTIONS.ragged_arguments(DEVICE, *lengths) | {"max_q": 64, "max_k": 64}

    example = arguments(RAGGED)
    queries, keys, offsets = ({0: Dim(name, min=2)} for name in ("queries", "keys", "offsets"))
    dims = {"query": queries, "key": keys, "value": keys, "cu_seq_q": offsets, "cu_seq_k": offsets}
    dims = {name: dims.get(name) for name in tensors_of(example)}
    program = export(Attention("varlen", example), (tensors_of(example),), dynamic_shapes=(dims,))
    assert_attends(as_function(decomposed(program)), arguments([(7, 30, 1, 2), (7, 12, 0, 50)]))


class Block(torch.nn.Module):
    """Its last view is valid only if the output is laid out like the query."""

    def __init__(self, entry):
        super().__init__()
        self.entry = entry
        self.project = torch.nn.Linear(16, 3 * 64)

    def forward(self, tokens, keep):
        batch, length, _ = tokens.shape
        query, key, value = (
            self.project(tokens).view(batch, length, 3, 2, 32).permute(2, 0, 3, 1, 4)
        )
        mask = keep[:, None, None]
        if self.entry == "sdpa":
            out = F.scaled_dot_product_attention(query, key, value, mask)
            return (out.transpose(1, 2).reshape(batch, length, 64),)
        out, lse = torch.ops.sdpa_ext.flash_attention(query, key, value, mask, is_causal=True)
        return out.transpose(1, 2).view(batch, length, 64), lse


def block_inputs(batch, length):
    tokens = noise_like(torch.empty(batch, length, 16, device=DEVICE))
    return tokens, tokens[..., 0] > -0.5


def export_block(block):
    dims = {0: Dim("batch", max=64), 1: Dim("length", max=512)}
    return export(block, block_inputs(3, 24), dynamic_shapes=(dims, dims))


WITHOUT_THE_PACKAGE = """
import sys, torch
sys.modules["sdpa_ext"] = None
for name in sys.argv[1:]:
    inputs, expected = torch.load(name + ".pt")
    torch.testing.assert_close(torch.export.load(name + ".pt2").module()(*inputs), expected)
    print("matches")
"""


def test_a_saved_decomposition_runs_at_other_sizes_without_the_package(tmp_path):
    for entry in ("sdpa", "flash"):
        block, inputs = Block(entry).to(DEVICE), block_inputs(5, 37)
        with served("forward"):
            torch.save((inputs, block(*inputs)), tmp_path / f"{entry}.pt")
            torch.export.save(decomposed(export_block(block)), tmp_path / f"{entry}.pt2")
    process = start_python("-c", WITHOUT_THE_PACKAGE, tmp_path / "sdpa", tmp_path / "flash")
    assert output_of(process).count("matches") == 2


def to_onnx(*arguments):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    return torch.onnx.export(*arguments, dynamo=True, verbose=False)


@pytest.mark.parametrize(
    "entry, case",
    [
        ("flash", OPTIONS.but(key_lengths=(31, 0))),
        ("varlen", OPTIONS),
        ("overrideable", MASKED),
    ],
    ids=str,
)
def test_onnx(entry, case):
    arguments = detached(arguments_for(entry, case, "cpu"))
    program = to_onnx(Attention(entry, arguments).eval(), (tensors_of(arguments), {}))
    out, lse = program(tensors_of(arguments))
    assert_accurate({"out": out, "lse": lse}, arguments)


@pytest.mark.parametrize("entry", ["sdpa", "flash"])
def test_onnx_with_dynamic_shapes(entry):
    block, inputs = Block(entry).to(DEVICE).eval(), block_inputs(5, 37)
    with served("forward"):
        program = to_onnx(export_block(block))
        expected = block(*inputs)
    found = program(*(tensor.cpu() for tensor in inputs))
    torch.testing.assert_close(found, expected, check_device=False)
