"""What a mod may capture, what it may not do, and what the ops refuse."""

import math
import time

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

import sdpa_ext
from sdpa_ext.flex.lowering import needs_float64
from sdpa_ext.flex.tracing import Trace

QUERY, KEY, VALUE = torch.randn(3, 2, 2, 12, 8, generator=torch.Generator().manual_seed(0))
BIAS = torch.randn(2, 2, 12, 12, generator=torch.Generator().manual_seed(1))
STRENGTH = 1.0


def flex(score_mod=None, **options):
    return sdpa_ext.flex_attention(QUERY, KEY, VALUE, score_mod, **options)


def assert_adds(score_mod, bias):
    torch.testing.assert_close(flex(score_mod), sdpa_ext.attention(QUERY, KEY, VALUE, bias))


def causal_blocks(length=12):
    return create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length, "cpu", 4)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda b, h, q, k: BIAS[b][h][q][k],
        lambda b, h, q, k: BIAS[b, :, q][h, k],
        lambda b, h, q, k: BIAS[..., k][b][h, q],
        lambda b, h, q, k: BIAS.flatten()[((b * 2 + h) * 12 + q) * BIAS[b].size(-1) + k],
        lambda b, h, q, k: sum(x * (k == n) for n, x in enumerate(BIAS[b, h, q])),
        lambda b, h, q, k: BIAS[b, h, q, k + len(BIAS[b, h]) - 4 * BIAS[b].ndim + k.dim()],
        lambda b, h, q, k: BIAS[b, h, q * np.bool_(True), k + np.array(0)],
    ],
)
def test_ways_to_index(lookup):
    assert_adds(lambda s, *position: s + lookup(*position), BIAS)


def test_a_module_as_a_mod():
    class Relative(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(23, 2)

        def forward(self, score, b, h, q, k):
            score += self.embedding(q - k + 11)[h]
            return score

    module, rows = Relative(), torch.arange(12)
    bias = module.embedding(rows[:, None] - rows + 11).permute(2, 0, 1)
    gradients = (
        torch.autograd.grad(out.square().sum(), module.embedding.weight)
        for out in (flex(module), sdpa_ext.attention(QUERY, KEY, VALUE, bias))
    )
    torch.testing.assert_close(*gradients)


def test_nothing_that_a_mod_reads_goes_stale(monkeypatch):
    state = {"bias": BIAS, "negate": False}

    def mod(s, b, h, q, k):
        bias = STRENGTH * state["bias"][b, h, q, k]
        return s - bias if state["negate"] else s + bias

    assert_adds(mod, BIAS)
    monkeypatch.setitem(globals(), "STRENGTH", 2.0)
    assert_adds(mod, 2 * BIAS)
    state["bias"] = BIAS.mT
    assert_adds(mod, 2 * BIAS.mT)
    state["negate"] = True
    assert_adds(mod, -2 * BIAS.mT)


def changes_an_alias(s, b, h, q, k):
    distance = alias = q - k
    alias += 3
    return s * distance / 8


def changes_what_a_cast_returned_as_it_was(s, b, h, q, k):
    distance = q - k
    for alias in (distance.long(), distance.to(s.device), distance.detach(), +distance):
        alias += 1
    scaled = s.float().contiguous()
    scaled *= distance / 8
    return s


def changes_a_copy(s, b, h, q, k):
    for copy in (s.clone(), s.double(), s.to(s.dtype, copy=True), s.to(s.dtype, False, True)):
        copy *= 3
    return s


def changes_only_what_it_detached(s, b, h, q, k):
    gain = s.sigmoid().detach()
    gain += 1
    return s * gain


def activates_in_place(s, b, h, q, k):
    doubled = 2 * s
    torch.nn.functional.relu(doubled, inplace=True)
    return doubled


def keeps_a_narrow_dtype(s, b, h, q, k):
    byte = k.to(torch.uint8)
    byte *= k * 9
    return s + byte / 100


def moves_its_positions(s, b, h, q, k):
    k -= 2
    return s + k.abs()


def stops_a_gradient(s, b, h, q, k):
    with torch.no_grad():
        gain = s.sigmoid() * 2
    return s * gain


@pytest.mark.parametrize(
    "mod",
    [
        changes_an_alias,
        changes_what_a_cast_returned_as_it_was,
        changes_a_copy,
        changes_only_what_it_detached,
        activates_in_place,
        keeps_a_narrow_dtype,
        moves_its_positions,
        stops_a_gradient,
    ],
)
def test_statements_act_as_on_tensors(mod):
    query, rows = QUERY.clone().requires_grad_(), torch.arange(12)
    scores = mod(query @ KEY.mT / math.sqrt(8), None, None, rows[:, None], rows.clone())
    expected = scores.masked_fill(rows[:, None] < rows, -math.inf).softmax(-1) @ VALUE
    out = sdpa_ext.flex_attention(query, KEY, VALUE, mod, causal_blocks())
    torch.testing.assert_close(
        *((each, *torch.autograd.grad(each.square().sum(), query)) for each in (out, expected))
    )


def test_a_slice_keeps_the_index_that_it_was_taken_at():
    def mod(s, b, h, q, k):
        row = BIAS[b, h, q]
        q += 1
        return s + row[k]

    assert_adds(mod, BIAS)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, score: score.round())
    backward = staticmethod(lambda context, gradient: gradient)


def test_new_values_and_lengths_need_no_new_source():
    def source(length, width, offset, cap):
        query, table = torch.empty(2, 3, length, 8, dtype=torch.bfloat16), torch.empty(3, length)
        trace = Trace(
            lambda s, b, h, q, k: cap * torch.tanh(s / cap) + table[h, (q + offset) % width],
            lambda b, h, q, k: (q + offset) // width == k // width,
            query,
        )
        mod = trace.program, trace.captured, trace.integers, trace.reals
        return torch.ops.sdpa_ext._emit_mod(query, query, query, *mod, [], 0, 0, None, "flash", [])

    calls = [(100, 64, 0, 30.0), (1, 1, -5, 1.0), (100_000, 1000, 12345, -0.5)]
    sources, words, _ = zip(*(source(*call) for call in calls), strict=True)
    assert len(set(sources)) == 1 and len(set(map(tuple, words))) == 3
    assert "int64_t v" not in sources[0] and "mod::floor_div" not in sources[0]


@pytest.mark.parametrize(
    ("mod", "cause"),
    [
        (lambda s, b, h, q, k: torch.lgamma(s), "operation 'lgamma'"),
        (lambda s, b, h, q, k: s + BIAS[b, h, q].sum(), "operation 'sum'"),
        (lambda s, b, h, q, k: s + BIAS[b, h, q], r"slice, of shape \(12,\)"),
        (lambda s, b, h, q, k: s + BIAS, "whole tensor"),
        (lambda s, b, h, q, k: s if q > k else -s, "truth of a value"),
        (lambda s, b, h, q, k: s + [1, 2][h], "Python number"),
        (lambda s, b, h, q, k: s + math.sqrt(q), "Python number"),
        (lambda s, b, h, q, k: s + BIAS[b, h, q, s], "value of dtype torch.float32"),
        (lambda s, b, h, q, k: s & 1, "bit operation"),
        (lambda s, b, h, q, k: torch.round(s, decimals=2), "round in a form.*decimals"),
        (lambda s, b, h, q, k: s + BIAS.cfloat()[b, h, q, k], "dtype torch.complex64"),
        (lambda s, b, h, q, k: StraightThrough.apply(s), "torch.autograd.Function"),
        (lambda s, b, h, q, k: torch.no_grad()(s.clamp_)(min=0), "in place under no_grad"),
        (lambda s, b, h, q, k: q.add_(s), "torch.int64 in place to torch.float32"),
        (lambda s, b, h, q, k: torch.ones(()).add_(s), "changes a tensor in place"),
        (lambda s, b, h, q, k: s.detach().add_(1) + s, r"its detach\(\) in place"),
        (lambda s, b, h, q, k: s.detach() + s.add_(1), r"its detach\(\) in place"),
        (lambda s, b, h, q, k: s.to(complex), "converts a value to <class 'complex'>"),
        (lambda s, b, h, q, k: s.type("torch.LongTensor"), "converts a value to 'torch.Long"),
        (lambda s, b, h, q, k: s + BIAS.flatten().numpy()[k], "NumPy"),
        (lambda s, b, h, q, k: s if s.is_cuda else -s, "attribute 'is_cuda'"),
        (lambda s, b, h, q, k: torch.as_tensor(k), "as_tensor"),
        (lambda s, b, h, q, k: k * 0x9E3779B97F4A7C15 % 5, "does not fit in int64"),
        (lambda s, b, h, q, k: None, "returns a NoneType"),
        (lambda s, b, h, q, k: sum(s * n for n in range(1000)), "over 2048 statements"),
    ],
)
def test_a_mod_that_cannot_be_compiled_is_named(mod, cause):
    with pytest.raises(NotImplementedError, match=f"score_mod '<lambda>'.*{cause}"):
        flex(mod)


@pytest.mark.parametrize("fault", [lambda q: torch.erfinv(q), lambda q: (q / 2) << 1])
def test_the_mask_mod_is_told_from_the_score_mod(fault):
    def odd(b, h, q, k):
        return fault(q) > k

    blocks = causal_blocks()
    blocks.mask_mod = odd
    with pytest.raises(NotImplementedError, match="compile the mask_mod 'odd':"):
        flex(lambda s, *_: 2 * s, block_mask=blocks)


def test_an_additive_mask_mod_is_refused():
    blocks = causal_blocks()
    blocks.mask_mod = lambda b, h, q, k: torch.where(q >= k, 0.0, -math.inf)
    with pytest.raises(NotImplementedError, match="mask_mod returns a floating-point value"):
        flex(block_mask=blocks)


def test_bad_arguments():
    def refused(message, *arguments, **options):
        with pytest.raises((IndexError, RuntimeError, TypeError, ValueError), match=message):
            sdpa_ext.flex_attention(*arguments, **options)

    inputs = QUERY, KEY, VALUE
    refused("must have 4 dims", QUERY[0], KEY[0], VALUE[0])
    refused("key has 1 heads", QUERY, KEY[:, :1], VALUE[:, :1])
    refused("value must have the query's dtype", QUERY, KEY, VALUE.double())
    refused("key must be a tensor, but is a NoneType", QUERY, None, VALUE)
    refused("score_mod must be a function, but is a BlockMask", *inputs, causal_blocks())
    refused("scale must be one number", *inputs, scale=torch.ones(2))
    refused("return_aux must be an AuxRequest", *inputs, return_aux=True)
    refused("kernel_options must be a dict", *inputs, kernel_options=["BLOCK_M"])
    refused("BACKEND must be one of", *inputs, kernel_options={"BACKEND": "flash"})
    refused("must be a BlockMask", *inputs, block_mask=BIAS)
    refused("made for 16 queries", *inputs, block_mask=causal_blocks(16))
    refused("must be on the query's device", *inputs, block_mask=causal_blocks().to("meta"))
    refused("not both", *inputs, return_lse=True, return_aux=AuxRequest(lse=True))
    refused("'BLOCK_Z' is not", *inputs, kernel_options={"BLOCK_Z": 1})
    refused("captures must be on", *inputs, lambda s, b, h, q, k: BIAS.to("meta")[b, h, q, k])
    refused("empty tensor", *inputs, lambda s, b, h, q, k: torch.empty(0)[q])
    refused("index 2 is out of bounds", *inputs, lambda s, b, h, q, k: BIAS[b, 2, q, k])
    refused("by zero", *inputs, lambda s, b, h, q, k: q // 0)
    assert torch.equal(flex(kernel_options={"BLOCK_M": 64, "bwd_num_stages": 2}), flex())


def test_a_scale_that_is_a_tensor_learns():
    scale = torch.tensor(0.3, requires_grad=True)
    outs = (
        flex(lambda s, *_: s.tanh(), scale=scale),
        (QUERY @ KEY.mT * scale).tanh().softmax(-1) @ VALUE,
    )
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out.square().sum(), scale)) for out in outs)
    )


def test_what_is_returned():
    out, lse = sdpa_ext.attention(QUERY, KEY, VALUE, return_lse=True)
    torch.testing.assert_close(flex(return_lse=True), (out, lse))
    assert flex(return_aux=AuxRequest())[1] == (None, None)
    aux = flex(return_aux=AuxRequest(max_scores=True))[1]
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores, (QUERY @ KEY.mT).amax(-1) / math.sqrt(8))


def run_program(program, captured=(), integers=(), reals=()):
    mod = program, captured, integers, reals
    return torch.ops.sdpa_ext._flex_forward(QUERY, KEY, VALUE, *mod, [], 0, 0, None, "flash", False)


def test_a_saved_program_keeps_its_meaning():
    program = (
        "mod 1;tensor real 1;score;head;load 0 1;query;key;sub 4 3;to_real 5;mul 2 6;add 0 7;"
        "le 4 3;return 8 9"
    )
    slopes = torch.tensor([0.5, 0.25])
    expected = sdpa_ext.attention(QUERY, KEY, VALUE, is_causal=True, alibi_slopes=slopes)
    torch.testing.assert_close(run_program(program, [slopes])[0], expected)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("", "must start with 'mod 1'"),
        ("mod 2;score;bool 1;return 0 1", "must start with 'mod 1'"),
        ("mod 1;score", "has no 'return'"),
        ("mod 1;score;bool 1;return 0 1;score", "goes on after"),
        ("mod 1;score;bool 1;return 1 0", "a real and a bool"),
        ("mod 1;score;bool 1;return 0 1 1", "too many words"),
        ("mod 1;score;lt 0 0;return 0 1", "masks by the score"),
        ("mod 1;printf 0", "unknown operation"),
        ("mod 1;exp 0", "number below 0"),
        ("mod 1;score;exp -1", "lacks a number"),
        ("mod 1;real 1.0f", "lacks a number"),
        ("mod 1;score;query;add 0 1", "'add' operands"),
        ("mod 1;score;add 0", "'add' operands"),
        ("mod 1;tensor real 2;query;load 0 0", "'load' operands"),
        ("mod 1;tensor real 9", "number below 9"),
        ("mod 1;tensor complex 1", "unknown type"),
        ("mod 1" + ";tensor real 1" * 129, "over 128 tensors"),
        ("mod 1" + ";score" * 10**6, "over 2048 statements"),
        ("mod 1;real_argument 0;bool 1;return 0 1", "0 integers and 1 reals, but was given"),
    ],
    ids=lambda text: text[:40],
)
def test_a_malformed_program_is_refused_at_once(program, cause):
    start = time.process_time()
    with pytest.raises((RuntimeError, ValueError), match=cause):
        run_program(program)
    assert time.process_time() - start < 1


def test_a_captured_tensor_must_be_as_declared():
    for tensor in (torch.ones(2, 2), torch.ones(2, dtype=torch.int32)):
        with pytest.raises(RuntimeError, match="not what the mod program declares"):
            run_program("mod 1;tensor real 1;head;load 0 0;bool 1;return 1 2", [tensor])


def test_higher_derivatives_are_refused():
    query = QUERY.clone().requires_grad_()
    out = sdpa_ext.flex_attention(query, KEY, VALUE, lambda s, *_: s.tanh())
    (gradient,) = torch.autograd.grad(out.sum(), query, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        gradient.sum().backward()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "expression, needed",
    [
        ("times[k] - start", True),
        ("times[k] // 2 > start", True),
        ("(times[k] + q).double()", True),
        ("times.double()[k]", True),
        ("times[k] - 1.7e9", False),
        ("s * start + (times[q] == times[k])", False),
        ("times.float()[times[k]] * start", False),
        ("(q - k).double() * start", False),
    ],
)
def test_float64_is_needed_where_it_meets_a_table(expression, needed, device):
    """On any device but the CPU, a scalar that is there becomes a number."""
    names = {"times": torch.arange(12, device=device), "start": torch.tensor(1.7e9).double()}

    def mod(s, b, h, q, k):
        return eval(expression, names | locals())

    assert needs_float64(tuple(Trace(mod, None, QUERY.to(device)).steps)) == needed


def test_forward_mode_and_transforms_are_refused_by_name():
    def total(query):
        return sdpa_ext.flex_attention(query, KEY, VALUE, lambda s, *_: s.tanh()).sum()

    refused = pytest.raises(NotImplementedError, match="sdpa_ext: flex_attention has no forward")
    with refused:
        torch.func.grad(total)(QUERY)
    with refused, torch.autograd.forward_ad.dual_level():
        total(torch.autograd.forward_ad.make_dual(QUERY, QUERY))
