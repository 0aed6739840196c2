"""`flash_attn_with_kvcache` and paged `flash_attn_varlen_func`, against one sequence at a time."""

import inspect
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import reference
from cases import FP32, Case, normal, seeded, without_gradients
from pages import paginate
from sdpa_ext import _paged
from sdpa_ext._measure import TOLERANCE, relative_error
from sdpa_ext.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from sdpa_ext.integrations import flash_attn_kvcache

BATCH, HEADS, KV_HEADS, DIM, NEW, CAPACITY, PAGE = 3, 4, 2, 16, 3, 24, 4
LENGTHS = (21, 0, 10)
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def make_call(device, layout="plain", append=True):
    """The arguments, and for each sequence its (page, slot) at each position."""
    generator = seeded(device)
    call = {"q": normal((BATCH, NEW, HEADS, DIM), FP32, generator)}
    positions = torch.arange(CAPACITY, device=device).expand(BATCH, -1)
    entries = torch.arange(BATCH, device=device)
    shape = (BATCH, CAPACITY)
    if "indexed" in layout:
        entries = call["cache_batch_idx"] = torch.tensor([4, 0, 2], device=device).int()
        shape = (5, CAPACITY)
    places = entries[:, None].expand_as(positions).long(), positions
    if layout == "paged":
        shape = (BATCH * CAPACITY // PAGE, PAGE)
        table = torch.randperm(shape[0], generator=generator, device=device).view(BATCH, -1)
        places = table.gather(1, positions // PAGE), positions % PAGE
        call["block_table"] = table.int()
    lengths = call["cache_seqlens"] = torch.tensor(LENGTHS, device=device).int()
    used = positions < lengths[:, None]
    if "padded" in layout:
        call["cache_leftpad"] = lengths // 3
        used &= positions >= call["cache_leftpad"][:, None]
    for name in ("k", "v"):
        cache = call[f"{name}_cache"] = torch.full((*shape, KV_HEADS, DIM), math.nan, device=device)
        cache[places[0][used], places[1][used]] = normal(
            (int(used.sum()), KV_HEADS, DIM), FP32, generator
        )
        if append:
            call[name] = normal((BATCH, NEW, KV_HEADS, DIM), FP32, generator)
    return call, places


def rotary(device, pairs=6):
    angles = normal((CAPACITY, pairs), FP32, seeded(device, 1)) * 3
    return {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}


def rotated(rows, positions, call):
    """Each pair as a complex number, times e^(i angle)."""
    if "rotary_cos" not in call:
        return rows
    pairs = torch.arange(call["rotary_cos"].size(1))
    interleaved = call.get("rotary_interleaved", True)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turns = torch.complex(call["rotary_cos"], call["rotary_sin"])[positions, None]
    turned, result = torch.complex(rows[..., real], rows[..., imaginary]) * turns, rows.clone()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def expected_of(call, places):
    """The output, the LSE and both caches after the call."""
    caches, results = [call[name].clone() for name in ("k_cache", "v_cache")], []
    for entry, length in enumerate(LENGTHS):
        query, end = call["q"][entry], length
        if "k" in call:
            end += NEW
            banded = call.get("causal") or "window_size" in call
            query = rotated(query, range(length, end) if banded else [length] * NEW, call)
            new = tuple(x[entry, length:end] for x in places)
            caches[0][new] = rotated(call["k"][entry], range(length, end), call)
            caches[1][new] = call["v"][entry]
        first = call["cache_leftpad"][entry] if "cache_leftpad" in call else 0
        key, value = (cache[tuple(x[entry, first:end] for x in places)] for cache in caches)
        slopes = call.get("alibi_slopes")
        results.append(
            reference.attention(
                *(x.double().transpose(0, 1) for x in (query, key, value)),
                is_causal=call.get("causal", False),
                enable_gqa=True,
                alignment="lower_right",
                scale=call.get("softmax_scale"),
                window_size=call.get("window_size"),
                softcap=call.get("softcap"),
                alibi_slopes=None if slopes is None else slopes.expand(BATCH, HEADS)[entry],
            )
        )
    out, lse = (torch.stack(x).float() for x in zip(*results, strict=True))
    return out.transpose(1, 2), lse, *caches


def check(call, places, function=flash_attn_with_kvcache):
    __tracebackhide__ = True
    expected = expected_of(call, places)
    found = *function(**call, return_softmax_lse=True), call["k_cache"], call["v_cache"]
    torch.testing.assert_close(found, expected, equal_nan=True, **CLOSE)
    assert found[0].is_contiguous() and not found[0].isnan().any()


every_layout = pytest.mark.parametrize(
    "layout", ["plain", "paged", "indexed", "padded", "indexed and padded"]
)


@every_layout
@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("slopes", [None, (HEADS,), (BATCH, HEADS)], ids=str)
def test_caches(device, layout, append, slopes):
    call, places = make_call(device, layout, append)
    if slopes:
        call["alibi_slopes"] = normal(slopes, FP32, seeded(device)).abs()
        call |= {"softcap": 2.0, "softmax_scale": 0.4, "window_size": (6, 1)}
    else:
        call["causal"] = True
    check(call, places)


@every_layout
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window_size": (5, -1)}], ids=str)
def test_rotary(device, layout, interleaved, band):
    call, places = make_call(device, layout)
    check(call | rotary(device) | band | {"rotary_interleaved": interleaved}, places)


@pytest.mark.parametrize("window", [-1, 2])
def test_one_number_is_both_sides_of_a_window(window):
    def attend(size):
        return flash_attn_with_kvcache(**make_call("cpu")[0], **rotary("cpu"), window_size=size)

    assert torch.equal(attend(window), attend((window, window)))


@every_layout
def test_autocast_casts_a_query_that_is_wider_than_the_cache(layout):
    call, places = make_call("cpu", layout)
    narrow = {name: call[name].bfloat16() for name in ("k", "v", "k_cache", "v_cache")}
    expected = expected_of(call | {name: x.float() for name, x in narrow.items()}, places)[0]
    with torch.autocast("cpu", torch.bfloat16):
        found = flash_attn_with_kvcache(**call | narrow)
    assert relative_error(found, expected) < TOLERANCE[torch.bfloat16]


@every_layout
@pytest.mark.parametrize("slopes", [(HEADS,), (BATCH, HEADS)], ids=str)
def test_a_cache_in_the_other_dtype_than_autocasts(layout, slopes):
    call, places = make_call("cpu", layout)
    for name in ("q", "k", "v", "k_cache", "v_cache"):
        call[name] = call[name].half()
    call |= rotary("cpu") | {"alibi_slopes": torch.rand(slopes)}
    wide = {name: x.float() if x.is_floating_point() else x for name, x in call.items()}
    out, _, *caches = expected_of(wide, places)
    with torch.autocast("cpu", torch.bfloat16):
        found = flash_attn_with_kvcache(**call)
    assert found.dtype == torch.bfloat16
    assert relative_error(found, out) < TOLERANCE[torch.bfloat16]
    written = call["k_cache"], call["v_cache"]
    torch.testing.assert_close(written, [x.half() for x in caches], equal_nan=True)


@every_layout
def test_compiled(layout):
    call, places = make_call("cpu", layout)
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    check(call | rotary("cpu") | {"causal": True}, places, compiled)


def test_lengths_may_be_one_number_or_absent():
    q, k, v = normal((3, 2, 6, HEADS, DIM), FP32, seeded("cpu"))
    for given, length in ((4, 4), (None, 6)):
        rows = (x.double().transpose(1, 2) for x in (q, k[:, :length], v[:, :length]))
        expected = reference.attention(*rows)[0].transpose(1, 2).float()
        found = flash_attn_with_kvcache(q, k, v, cache_seqlens=given)
        torch.testing.assert_close(found, expected, **CLOSE)


def test_the_signature_is_flash_attns():
    optional = (
        "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale"
    )
    expected = dict.fromkeys(["q", "k_cache", "v_cache"], inspect.Parameter.empty)
    expected |= dict.fromkeys(optional.split())
    expected |= {"causal": False, "window_size": (-1, -1), "softcap": 0.0}
    expected |= {"rotary_interleaved": True, "alibi_slopes": None, "num_splits": 0}
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert [(x.name, x.default) for x in parameters] == [
        *expected.items(),
        ("return_softmax_lse", False),
    ]


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    "layout, changes, message",
    [
        ("plain", {"cache_seqlens": indices(3, 22, 0)}, r"leave room.*entry \[1\] is 22"),
        ("plain", {"cache_seqlens": indices(0, 0, 2**31 - 1)}, r"leave room.*entry \[2\]"),
        ("plain", {"cache_seqlens": -1}, "at least 0"),
        ("plain", {"cache_seqlens": 2.5}, "cache_seqlens must be a tensor, but is a float"),
        ("plain", {"k": torch.zeros(DIM)}, r"k must be \(batch, length, heads, dim\)"),
        ("plain", {n: x.to("meta") for n, x in rotary("cpu").items()}, "rotary_sin must be on"),
        ("plain", {"cache_seqlens": indices(1, 2)}, r"cache_seqlens must be .* shape \(3,\)"),
        ("plain", {"cache_seqlens": None}, "need cache_seqlens"),
        ("plain", {"v": None}, "both or neither"),
        ("plain", {"k": torch.zeros(BATCH, NEW, KV_HEADS, DIM).half()}, "k must be torch.float32"),
        ("plain", {"v": torch.zeros(BATCH, 1, KV_HEADS, DIM)}, "v must be .* of shape"),
        ("plain", {"q": torch.zeros(BATCH, NEW, 3, DIM)}, "must divide the query's"),
        ("plain", {"q": torch.zeros(BATCH, NEW, HEADS, DIM).half()}, "the query's dtype"),
        ("plain", {"q": torch.zeros(4, NEW, HEADS, DIM)}, "large enough for a batch of 4"),
        ("plain", {"window_size": (-2, 0)}, "window_size"),
        ("plain", {"num_splits": 2}, "num_splits"),
        ("plain", rotary("cpu", pairs=9), r"rotary_cos must be \(positions, at most 8\)"),
        ("plain", {n: x[:23] for n, x in rotary("cpu").items()}, "a row for every position"),
        ("plain", {n: x * 1j for n, x in rotary("cpu").items()}, "must be floats.*complex64"),
        ("plain", rotary("cpu") | {"k": None, "v": None}, "need k and v"),
        ("plain", {"cache_leftpad": indices(0, 4, 0)}, "cache_leftpad must lie within"),
        ("indexed", {"cache_batch_idx": indices(0, 5, 1)}, r"cache_batch_idx.*\[1\] is 5"),
        ("paged", {"cache_leftpad": indices(0, 0, 0)}, "block_table goes with neither"),
        ("paged", {"block_table": torch.full((BATCH, 6), 18)}, "block_table that is in use"),
    ],
)
def test_a_refused_call_leaves_the_caches_alone(layout, changes, message):
    call, _ = make_call("cpu", layout)
    before = call["k_cache"].clone(), call["v_cache"].clone()
    with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
        flash_attn_with_kvcache(**call | changes)
    torch.testing.assert_close((call["k_cache"], call["v_cache"]), before, equal_nan=True)


@pytest.mark.parametrize("any_fits", [False, True])
def test_where_no_check_can_raise_a_token_with_no_place_is_dropped(device, monkeypatch, any_fits):
    for module in (_paged, flash_attn_kvcache):  # As on a GPU.
        monkeypatch.setattr(module, "require", lambda *arguments: None)
    call, places = make_call(device, "paged")
    expected = call["k_cache"].clone()
    call["cache_seqlens"][0] = CAPACITY - any_fits
    call["block_table"][1:] = torch.tensor([[-1], [1 << 20]])
    if any_fits:
        expected[places[0][0, -1], places[1][0, -1]] = call["k"][0, 0]
    flash_attn_with_kvcache(**call)
    torch.testing.assert_close(call["k_cache"], expected, equal_nan=True, rtol=0, atol=0)


def test_one_number_is_checked_on_any_device():
    new, cache = (torch.empty(1, length, 2, 8, device="meta") for length in (2, 8))
    with pytest.raises(ValueError, match="leave room.*but is 7"):
        flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=7)


def test_a_cache_made_in_inference_mode_is_written_outside_it(device):
    call, places = make_call(device)
    with torch.inference_mode():
        call |= {name: call[name].clone() for name in ("k_cache", "v_cache")}
    check(call, places)


def test_appending_adds_no_flops():
    counts = []
    for append in (False, True):
        with FlopCounterMode(display=False) as counter:
            flash_attn_with_kvcache(**make_call("cpu", append=append)[0])
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.gpu
@every_layout
def test_a_step_never_waits_for_the_gpu(layout):
    call, places = make_call("cuda", layout)

    def without_waiting(**arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return flash_attn_with_kvcache(**arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    check(call | rotary("cuda") | {"causal": True}, places, without_waiting)


def test_only_a_backward_is_refused():
    call, places = make_call("cpu")
    expected = expected_of(call, places)[0]
    out = flash_attn_with_kvcache(**call | {"q": call["q"].requires_grad_()})
    torch.testing.assert_close(out, expected, **CLOSE)
    with pytest.raises(RuntimeError, match="inference only"):
        out.sum().backward()


@pytest.mark.parametrize("slopes", [None, (4, HEADS)], ids=str)
def test_varlen_func_with_a_block_table(device, slopes):
    case = Case(FP32, DIM, heads=HEADS, kv_heads=KV_HEADS)
    arguments = without_gradients(case.ragged_arguments(device, (5, 1, 0, 2), (9, 30, 3, 2)))
    paged = paginate(arguments, PAGE)
    sequences = [arguments[name] for name in ("cu_seq_q", "cu_seq_k", "max_q", "max_k")]
    options = {"causal": True, "alibi_slopes": slopes and normal(slopes, FP32, seeded(device))}
    found, expected = (
        flash_attn_varlen_func(
            *(given[name] for name in ("query", "key", "value")),
            *sequences,
            block_table=given.get("block_table"),
            **options,
        )
        for given in (paged, arguments)
    )
    torch.testing.assert_close(found, expected, **CLOSE)
