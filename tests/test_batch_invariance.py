"""Under batch_invariant=True, a row's bits depend on its own query, keys and options alone."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

import sdpa_ext
from cases import BF16, FP16, FP32, FP64, Case, Mask, normal, seeded, without_gradients
from checking import check
from comparison import assert_accurate, assert_identical, results_of
from families import CPU, FLASH, PORTABLE, assert_launches, limited_hardware, on
from pages import paginate
from sdpa_ext import _C

TENSORS = ("query", "key", "value")
seeds = pytest.mark.parametrize("seed", range(12))


@pytest.fixture(autouse=True)
def invariant():
    with sdpa_ext.sdpa_kernel(batch_invariant=True):
        yield


def draw_case(draw, device):
    """One sequence, whose last query stands at its last key."""
    kv_heads, keys = draw.randint(1, 3), draw.choice([draw.randint(1, 90), draw.randint(500, 700)])
    dtypes = [FP32, FP32, FP64, FP64, BF16, FP16] if device == "cpu" else [FP32, *[BF16, FP16] * 3]
    wide = [] if device == "cpu" else [128, 256]
    return Case(
        dtype=draw.choice(dtypes),
        head_dim=draw.choice([16, 64, draw.randint(1, 80), *wide]),
        value_dim=draw.choice([None, draw.randint(1, 80)]),
        batch=1,
        heads=kv_heads * draw.randint(1, 3),
        kv_heads=kv_heads,
        queries=draw.randint(1, min(keys, 70)),
        keys=keys,
        causal=draw.random() < 0.7,
        lower_right=True,
        window=draw.choice([None, None, (draw.randint(0, 100), draw.randint(0, 9))]),
        softcap=draw.choice([None, 2.0]),
        alibi=draw.random() < 0.5,
        sinks=draw.random() < 0.5,
        seed=draw.randrange(2**16),
    )


def serving(arguments):
    """The flash kernel where it can be batch invariant, and otherwise the portable one."""
    query = arguments["query"]
    on_hopper = query.is_cuda and torch.cuda.get_device_capability() == (9, 0)
    suits = query.itemsize == 2 and not arguments.get("dropout_p")
    suits &= arguments.get("backend") != "efficient"
    return {"flash" if on_hopper and _C.build_info()["flash"] and suits else "portable"}


def attend(arguments, **changes):
    function = sdpa_ext.varlen_attention if "cu_seq_q" in arguments else sdpa_ext.attention
    with assert_launches("forward", among=serving(arguments)):
        out, lse = function(**arguments | changes, return_lse=True)
    return {"out": out, "lse": lse}


def rows_of(results, entry, rows):
    return {name: result[entry : entry + 1, :, rows] for name, result in results.items()}


def among_others(tensor, batch, entry, before, after):
    """A batch of larger values, one of whose entries holds `tensor` between two paddings."""
    _, heads, length, dim = tensor.shape
    shape = (batch, heads, before + length + after, dim)
    padded = 30 * normal(shape, tensor.dtype, seeded(tensor.device, dim))
    padded[entry, :, before : before + length] = tensor[0]
    return padded


@seeds
def test_in_a_padded_batch(device, seed):
    draw = random.Random(seed)
    case = draw_case(draw, device)
    alone = without_gradients(case.arguments(device))
    batch = draw.randint(2, 4)
    entry, after = draw.randrange(batch), draw.randint(0, 40)
    first_query, first_key = draw.randint(0, 40), draw.randint(0, 300)
    padded = {
        name: among_others(alone[name], batch, entry, before, after)
        for name, before in zip(TENSORS, (first_query, first_key, first_key), strict=True)
    }
    positions = torch.arange(padded["key"].size(2), device=device) - first_key
    visible = (positions >= 0) & (positions < case.keys)
    additive = torch.zeros_like(visible, dtype=torch.promote_types(case.dtype, FP32))
    fills = (-math.inf, torch.finfo(additive.dtype).min, -1e9)
    rows = slice(first_query, first_query + case.queries)
    for mask in (visible, *(additive.masked_fill(~visible, fill) for fill in fills)):
        assert_identical(
            rows_of(attend(alone | padded, attn_mask=mask), entry, rows), attend(alone)
        )


@seeds
def test_in_a_ragged_batch_and_on_any_pages(device, seed):
    draw = random.Random(100 + seed)
    case = draw_case(draw, device)
    lengths = [(draw.randint(0, 40), draw.randint(0, 800)) for _ in range(draw.randint(1, 3))]
    entry = draw.randint(0, len(lengths))
    lengths.insert(entry, (case.queries, case.keys))
    ragged = without_gradients(case.ragged_arguments(device, *zip(*lengths, strict=True)))
    queries, keys = (slice(*ragged[f"cu_seq_{side}"][entry : entry + 2]) for side in "qk")

    alone = {name: x for name, x in ragged.items() if not name.startswith(("cu_seq", "max_"))}
    for name, rows in zip(TENSORS, (queries, keys, keys), strict=True):
        alone[name] = ragged[name][rows].transpose(0, 1)[None].contiguous()
    for batch in (ragged, *(paginate(ragged, size) for size in (1, 16, draw.randint(2, 300)))):
        results = attend(batch)
        results = {"out": results["out"].transpose(0, 1)[None], "lse": results["lse"][None]}
        assert_identical(rows_of(results, 0, queries), attend(alone))


@seeds
def test_decoding_repeats_the_prefill(device, seed):
    draw = random.Random(200 + seed)
    case = draw_case(draw, device).but(causal=True)
    arguments = without_gradients(case.arguments(device))
    prefill = attend(arguments)
    cuts = {0, case.queries - 1, case.queries, *draw.choices(range(case.queries), k=4)}
    for first, end in itertools.pairwise(sorted(cuts)):
        chunk = attend(
            arguments,
            query=arguments["query"][:, :, first:end],
            key_lengths=torch.tensor([case.keys - case.queries + end], device=device),
        )
        assert_identical(chunk, rows_of(prefill, 0, slice(first, end)))


@on(FLASH)
@pytest.mark.parametrize("head_dim, value_dim", [(64, 64), (128, 128), (256, 256), (576, 512)])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_long_sequence_beside_huge_scores_on_any_number_of_sms(
    kernel, dtype, head_dim, value_dim
):
    case = Case(dtype, head_dim, 150, 5000, 1, 6, 2, value_dim, causal=True, lower_right=True)
    arguments = without_gradients(case.arguments(kernel.device))
    arguments["value"] = arguments["key"][..., :value_dim]
    prefill = attend(arguments)
    assert_accurate(prefill, arguments)
    last = slice(case.queries - 1, None)
    arguments["query"][:, :, :-1] *= 2000
    for multiprocessors in (0, 1):
        with limited_hardware(multiprocessors=multiprocessors):
            step = attend(arguments, query=arguments["query"][:, :, last])
            assert_identical(step, rows_of(prefill, 0, last))
            assert_identical(rows_of(attend(arguments), 0, last), step)


@on(FLASH)
@seeds
def test_accuracy_of_the_flash_kernel_under_masks(kernel, seed):
    draw = random.Random(400 + seed)
    form = draw.choice(["bool", "inf", "min", "bias"])
    pattern = draw.choice(["left_padded", "left_padded", "empty_rows", "band"])
    case = draw_case(draw, kernel.device).but(
        dtype=draw.choice([BF16, FP16]), batch=3, mask=Mask(form, pattern)
    )
    check(kernel, without_gradients(case.arguments(kernel.device)), among={"flash"})


def test_the_efficient_backend_is_exact_wherever_a_mask_leaves_the_keys(device):
    alone = without_gradients(Case(batch=1, queries=30, keys=200).arguments(device))
    alone["backend"] = "efficient"
    spread = {name: alone[name].repeat_interleave(2, dim=2) for name in ("key", "value")}
    mask = torch.arange(400, device=device) % 2 == 1
    assert_identical(attend(alone | spread, attn_mask=mask), attend(alone))


@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_on_any_number_of_threads(dtype):
    case = Case(dtype, 24, batch=1, heads=1, queries=301, keys=703, softcap=2.0, alibi=True)
    arguments = without_gradients(case.arguments("cpu"))
    threads, expected = torch.get_num_threads(), attend(arguments)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_identical(attend(arguments), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("compiled", [False, True])
def test_pytorchs_own_call(device, compiled):
    def causal(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    function = torch.compile(causal, backend="aot_eager", fullgraph=True) if compiled else causal
    tensors = without_gradients(Case(FP32, queries=600, keys=600).arguments(device)).values()
    with assert_launches("forward", among={"portable"}):
        whole, part = function(*tensors), function(*(x[1:, :, :37] for x in tensors))
    assert torch.equal(part, whole[1:, :, :37])


MODS = {
    "exp2": lambda score, b, h, i, j: score + torch.exp2(-(h + 1) / 3) * (j - i),
    "sigmoid": lambda score, b, h, i, j: 5 * score.sigmoid(),
    "pow": lambda score, b, h, i, j: (score.abs() + 1) ** 0.7 + 1.1**score,
    "logarithms": lambda score, b, h, i, j: sum(
        function(score.abs() + 1) for function in (torch.log, torch.log2, torch.log1p, torch.sqrt)
    ),
    "bounded": lambda score, b, h, i, j: sum(
        function(score) for function in (torch.tanh, torch.sin, torch.cos, torch.atan, torch.erf)
    ),
    "exp": lambda score, b, h, i, j: (score / 4).exp() + (score / 5).expm1(),
}


@pytest.mark.parametrize("dtype", [FP32, FP64])
@pytest.mark.parametrize("mod", MODS)
def test_flex_attention(device, mod, dtype):
    def causal(*tensors):
        length = tensors[0].size(2)
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device)
        return sdpa_ext.flex_attention(*tensors, MODS[mod], mask)

    case = Case(dtype, 16, heads=19, queries=140, keys=140)
    tensors = without_gradients(case.arguments(device)).values()
    whole = causal(*tensors)
    for length in (7, 31):
        part = causal(*(x[1:, :, :length] for x in tensors))
        assert torch.equal(part, whole[1:, :, :length])


@on(CPU, PORTABLE)
@seeds
def test_accuracy_on_drawn_calls(kernel, seed):
    draw = random.Random(300 + seed)
    mask = draw.choice([None, Mask(gradient=True), Mask("min", "empty_rows"), Mask("bool", "band")])
    case = draw_case(draw, kernel.device).but(batch=2, mask=mask, dropout=draw.choice([0, 0, 0.3]))
    check(kernel, case.arguments(kernel.device), lse_gradient=True)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_accuracy_at_any_magnitude(size):
    arguments = Case(FP32, queries=20, keys=50).arguments("cpu")
    for name, factor in zip(TENSORS, (size, 1 / size, size), strict=True):
        arguments[name].detach().mul_(factor)
    check(CPU, without_gradients(arguments))


def test_backward_after_the_block(device):
    arguments = Case(causal=True).arguments(device)
    out, lse = attend(arguments).values()
    sdpa_ext.disable()
    grad_out = torch.ones_like(out)
    assert_accurate(results_of(out, lse, arguments, grad_out), arguments, grad_out)


@pytest.mark.parametrize("key, value", [((0, 8), (0, 8)), ((5, 0), (5, 8)), ((5, 8), (5, 0))])
def test_empty_dims(key, value):
    tensors = torch.randn(2, 3, key[1]), torch.randn(2, *key), torch.randn(2, *value)
    expected = (tensors[0] @ tensors[1].mT).softmax(-1) @ tensors[2]
    torch.testing.assert_close(sdpa_ext.attention(*tensors, scale=1.0), expected)


def test_the_most_keys():
    query, key = torch.ones(1, 1, 1), torch.ones(1, 1, 1).expand(1, 2**21 + 1, 1)
    assert sdpa_ext.attention(query, key[:, 1:], key[:, 1:]).item() == 1
    with assert_launches(), pytest.raises(RuntimeError, match="at most 2097152 keys"):
        sdpa_ext.attention(query, key, key)


def test_the_switch_leaves_no_call_to_pytorch():
    query = torch.randn(1, 2, 8, 8)
    assert sdpa_ext.explain(query, query, query).kept_by_pytorch is None
    with sdpa_ext.sdpa_kernel():
        assert sdpa_ext.explain(query, query, query).kept_by_pytorch is not None
