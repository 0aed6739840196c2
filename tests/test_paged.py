"""Paged KV caches, through `varlen_attention`, against the same keys packed."""

import math
import sys

import pytest
import torch

import sdpa_ext
from cases import BF16, FP32, FP64, Case, without_gradients
from checking import drawn_mask, seed_dropout
from comparison import assert_accurate
from families import CPU, EFFICIENT, FLASH, assert_launches, on
from pages import paginate
from sdpa_ext._trace_time import is_exporting

CASE = Case(BF16, heads=4, kv_heads=2, causal=True, lower_right=True)
BATCHES = {
    "decode": ((1, 1, 1, 1), (200, 1, 16, 77)),
    "prefill": ((130, 7), (130, 7)),
    "mixed": ((90, 1, 0, 4, 3), (300, 33, 5, 64, 0)),
}


def packed(device, batch="mixed", case=CASE):
    return without_gradients(case.ragged_arguments(device, *BATCHES[batch]))


def check(kernel, arguments, page_size):
    __tracebackhide__ = True
    among = kernel.serving(arguments)
    if page_size % 8 != 0 or arguments["query"].dtype == FP32:
        among = {"efficient" if family == "flash" else family for family in among}
    with assert_launches("forward", among=among):
        out, lse = kernel.attend(paginate(arguments, page_size))
    assert_accurate({"out": out, "lse": lse}, arguments)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("page_size", [1, 5, 16, 512])
def test_any_page_size(kernel, batch, page_size):
    check(kernel, packed(kernel.device, batch), page_size)


@on(CPU, FLASH, EFFICIENT)
@pytest.mark.parametrize(
    "case",
    [
        CASE.but(window=(20, 0), softcap=3.0, alibi=True, sinks=True),
        CASE.but(dtype=FP32, causal=False, value_dim=24),
        CASE.but(head_dim=20),
        CASE.but(dtype=FP64),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", ["decode", "mixed"])
def test_options(kernel, case, batch):
    check(kernel, packed(kernel.device, batch, case), 16)


@on(EFFICIENT)
@pytest.mark.parametrize("head_dim", [32, 64, 96, 128, 192, 256, 512])
@pytest.mark.parametrize("lengths", [((3, 1), (2500, 77)), ((150, 1), (333, 77))], ids=str)
def test_every_tile_of_the_sm80_kernels(kernel, dtype, head_dim, lengths):
    case = CASE.but(dtype=dtype, head_dim=head_dim, window=(2000, 0))
    check(kernel, without_gradients(case.ragged_arguments(kernel.device, *lengths)), 12)


def test_dropout_draws_the_mask_of_the_same_keys_packed(kernel):
    arguments = packed(kernel.device, case=CASE.but(dropout=0.3))
    keep = drawn_mask(kernel, arguments)
    seed_dropout(kernel.device)
    out, lse = kernel.attend(paginate(arguments, 16))
    assert_accurate({"out": out, "lse": lse}, arguments | {"keep": keep})


def test_the_op_that_reads_in_place_agrees_with_its_fake_and_with_gathering():
    given = paginate(packed("cpu"), 16)
    expected = sdpa_ext.varlen_attention(**given, return_lse=True)
    del given["cu_seq_k"]
    op = torch.ops.sdpa_ext._paged_attention.default
    torch.testing.assert_close(op(**given), expected)
    torch.library.opcheck(op, (), given, test_utils=("test_schema", "test_faketensor"))
    for name, message in (("block_table", "most pages"), ("value", "page size"), ("key", "pages")):
        with pytest.raises(RuntimeError, match=message):
            op(**given | {name: given[name][0]})


def test_sequences_share_pages_and_the_value_may_be_a_view_of_the_key(device):
    arguments = packed(device, "decode", CASE.but(kv_heads=1))
    arguments["value"] = arguments["key"][..., :48]
    given = paginate(arguments, 16)
    given["value"] = given["key"][..., :48]
    given["block_table"][2, 0] = given["block_table"][0, 0]
    arguments["key"][201:217] = arguments["key"][:16]
    assert_accurate({"out": sdpa_ext.varlen_attention(**given)}, arguments)


@pytest.mark.parametrize("max_k", [1 << 31, sys.maxsize])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_bounds_may_be_loose_and_indices_int64(device, max_k, dtype):
    arguments = packed(device)
    given = paginate(arguments, 16)
    given |= {name: given[name].to(dtype) for name in ("key_lengths", "block_table")}
    assert_accurate({"out": sdpa_ext.varlen_attention(**given | {"max_k": max_k})}, arguments)


@pytest.mark.parametrize("lengths", [(), (0, 0)])
def test_no_keys_at_all(lengths):
    count = len(lengths)
    query, cache = torch.randn(count, 2, 8), torch.full((3, 4, 2, 8), math.nan)
    out, lse = sdpa_ext.varlen_attention(
        *(query, cache, cache, torch.arange(count + 1), None, 1, 4),
        key_lengths=torch.tensor(lengths, dtype=torch.int32),
        block_table=torch.full((count, 1), -1),
        return_lse=True,
    )
    assert torch.equal(out, torch.zeros_like(query))
    assert torch.equal(lse, torch.full((2, count), -math.inf))


def with_entry(tensor, place, value):
    tensor[place] = value
    return tensor


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("block_table", lambda x: with_entry(x, (1, 2), -1), r"in use.*entry \[1, 2\] is -1"),
        ("block_table", lambda x: with_entry(x, (0, 0), 9999), r"in use.*entry \[0, 0\] is 9999"),
        ("block_table", lambda x: x[:, :3], r"must fit the pages.*entry \[0\] is 300"),
        ("block_table", lambda x: x[1:], r"block_table must be .* of shape \(5, "),
        ("block_table", lambda x: x[0], r"block_table must have shape \(sequences, most pages\)"),
        ("block_table", lambda x: x.float(), "block_table must be int32 or int64"),
        ("block_table", lambda x: x.to("meta"), "block_table must be on the keys' device"),
        ("block_table", lambda x: x.tolist(), "block_table must be a tensor, but is a list"),
        ("block_table", lambda x: None, "either cu_seq_k or block_table"),
        ("cu_seq_k", lambda x: torch.arange(6), "either cu_seq_k or block_table"),
        ("key_lengths", lambda x: None, "block_table needs key_lengths"),
        ("key_lengths", lambda x: x[1:], r"key_lengths must be .* of shape \(5,\)"),
        ("key_lengths", lambda x: with_entry(x, 2, -1), r"at least 0.*entry \[2\] is -1"),
        ("cu_seq_q", lambda x: x.tolist(), "cu_seq_q must be a tensor, but is a list"),
        ("cu_seq_q", lambda x: x[:0], r"cu_seq_q must have shape \(sequences \+ 1,\)"),
        ("max_k", lambda x: x - 1, r"at most max_k, but entry \[0\] is 300"),
        ("max_k", lambda x: None, "max_k must be an int, but is a NoneType"),
        ("max_k", lambda x: -1, "max_k must be at least 0"),
        ("key", lambda x: x.flatten(0, 1), r"key must have shape \(pages, page size"),
        ("value", lambda x: x[:, :8], "value must have the key's pages and page size"),
        ("query", lambda x: x.requires_grad_(), "inference only"),
        ("key", lambda x: x.requires_grad_(), "inference only"),
    ],
)
def test_refusals(name, change, message):
    given = paginate(packed("cpu"), 16)
    with assert_launches(), pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        sdpa_ext.varlen_attention(**given | {name: change(given[name])})


def test_inputs_may_require_gradients_under_no_grad():
    arguments = packed("cpu")
    given = paginate(arguments, 16)
    with torch.no_grad():
        out = sdpa_ext.varlen_attention(
            **given | {"query": given["query"].clone().requires_grad_()}
        )
    assert_accurate({"out": out}, arguments)


@pytest.mark.parametrize("way", ["compile", "export"])
def test_one_graph_serves_all_lengths_and_still_checks_the_table(way):
    given = paginate(packed("cpu", "decode"), 16)

    class Decode(torch.nn.Module):
        def forward(self, lengths, table):
            return sdpa_ext.varlen_attention(
                **given | {"key_lengths": lengths, "block_table": table}
            )

    lengths, table = given["key_lengths"], given["block_table"]
    if way == "compile":
        traced = torch.compile(Decode(), fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(Decode(), (lengths, table)).module()
    for shorter in (lengths, lengths // 2):
        torch.testing.assert_close(traced(shorter, table), Decode()(shorter, table))
    with pytest.raises(RuntimeError, match="block_table that is in use"):
        traced(lengths, with_entry(table, (0, 1), -1))


def test_compiling_is_not_taken_for_exporting():
    """If it were, compiled code would gather the whole cache."""
    compiled = torch.compile(lambda x: x + is_exporting(), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_only_ops_that_last(strict):
    arguments = packed("cuda", "decode")
    given = paginate(arguments, 16)

    class Decode(torch.nn.Module):
        def forward(self, query):
            return sdpa_ext.varlen_attention(**given | {"query": query})

    program = torch.export.export(Decode(), (given["query"],), strict=strict)
    ours = {str(node.target) for node in program.graph.nodes if "sdpa_ext" in str(node.target)}
    assert ours == {"sdpa_ext.varlen_attention.default"}
    assert_accurate({"out": program.module()(given["query"])}, arguments)


def test_lengths_and_tables_may_be_mapped_and_are_still_checked():
    given = paginate(packed("cpu", "decode"), 16)

    def decode(lengths, table):
        return sdpa_ext.varlen_attention(**given | {"key_lengths": lengths, "block_table": table})

    lengths = torch.stack([given["key_lengths"], given["key_lengths"] // 2])
    tables = given["block_table"].repeat(2, 1, 1)
    expected = torch.stack([decode(*sample) for sample in zip(lengths, tables, strict=True)])
    torch.testing.assert_close(torch.vmap(decode)(lengths, tables), expected)
    with pytest.raises(RuntimeError, match="block_table that is in use"):
        torch.vmap(decode)(lengths, with_entry(tables, (1, 0, 1), -1))


@pytest.mark.gpu
def test_one_cuda_graph_serves_all_lengths_and_a_bad_entry_never_faults():
    given = paginate(packed("cuda", "decode"), 16)
    sdpa_ext.varlen_attention(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sdpa_ext.varlen_attention(**given)
    given["key_lengths"] //= 2
    graph.replay()
    assert torch.equal(out, expected := sdpa_ext.varlen_attention(**given))
    given["block_table"][0, :2] = torch.tensor([-7, 1 << 30])
    graph.replay()
    assert torch.equal(out[1:], expected[1:])
