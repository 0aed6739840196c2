"""Seeded random calls against float64: shapes, dtypes, strides, offsets, masks and options."""

import hypothesis
import pytest
from hypothesis import strategies as st

from cases import BF16, FP16, FP32, FP64, MASK_FORMS, MASK_PATTERNS, Case, Mask
from checking import check, noise_like
from families import CPU, EFFICIENT, FLASH, FLASH_PASSES, PORTABLE, limited_hardware
from layouts import IN_PLACE, LAYOUTS, arrange

EXAMPLES_PER_SHARD = 50
SHARDS = {FLASH: 24, FLASH_PASSES: 16, EFFICIENT: 18, PORTABLE: 4, CPU: 6}
RAGGED_SHARDS = {FLASH: 3, FLASH_PASSES: 3, EFFICIENT: 3, PORTABLE: 1, CPU: 1}

DTYPES = {
    "flash": [BF16, FP16, FP32],
    "efficient": [BF16, FP16, FP32],
    "portable": [BF16, FP32, FP64],
}
EDGES = [edge + step for edge in (16, 64, 128, 192, 256, 384) for step in (-1, 0, 1)]

lengths = st.one_of(st.sampled_from(EDGES), st.integers(1, 420), st.integers(1, 20))
layouts = st.sampled_from(IN_PLACE * 2 + LAYOUTS)


def sometimes(strategy, otherwise=None):
    """One time in four."""
    return st.sampled_from(range(4)).flatmap(lambda n: strategy if n == 3 else st.just(otherwise))


def head_dims(kernel):
    widest = 512 if kernel.family == "efficient" else 256
    multiples = st.sampled_from(range(8, widest + 1, 8))
    return st.one_of(st.sampled_from([64, 128, 32, 256]), multiples, st.integers(1, 100))


@st.composite
def masks(draw):
    form = draw(st.sampled_from(MASK_FORMS))
    shape = "".join(draw(st.sampled_from([letter, letter, "1"])) for letter in "BHLS")
    return Mask(
        form,
        draw(st.sampled_from(MASK_PATTERNS)),
        shape[draw(sometimes(st.integers(1, 4), 0)) :],
        float32=draw(st.booleans()),
        gradient=form != "bool" and draw(st.booleans()),
        layout=draw(sometimes(st.sampled_from([*LAYOUTS, "expanded"]), "contiguous")),
    )


@st.composite
def cases(draw, kernel, extended):
    """Without `extended`, only what `F.scaled_dot_product_attention` can say."""
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 3]))
    case = Case(
        dtype=draw(st.sampled_from(DTYPES[kernel.family])),
        head_dim=draw(head_dims(kernel)),
        value_dim=draw(sometimes(head_dims(kernel))),
        batch=draw(st.integers(1, 3)),
        heads=kv_heads * group,
        kv_heads=kv_heads if group > 1 else None,
        causal=draw(st.booleans()),
        scale=draw(sometimes(st.sampled_from([0.05, -0.1, 0.0, 0.2]))),
        dropout=draw(sometimes(st.sampled_from([0.0, 0.1, 0.6]), 0.0)),
        seed=draw(st.integers(0, 2**16)),
    )
    if not extended:
        return case
    sides = st.one_of(st.just(-1), st.integers(0, 300))
    return case.but(
        lower_right=draw(st.booleans()),
        window=draw(sometimes(st.tuples(sides, sides))),
        softcap=draw(sometimes(st.sampled_from([1.0, 30.0]))),
        alibi=draw(sometimes(st.just(True), False)),
        sinks=draw(sometimes(st.just(True), False)),
    )


def rearranged(draw, arguments):
    names = ("query", "key", "value")
    chosen = draw(st.tuples(layouts, layouts, layouts), label="layouts")
    return arguments | {x: arrange(arguments[x], y) for x, y in zip(names, chosen, strict=True)}


def dense_call(draw, kernel):
    route = draw(st.sampled_from(["op", "op", "sdpa"]), label="route")
    case = draw(cases(kernel, extended=route == "op"), label="options")
    queries, keys = draw(st.tuples(lengths, lengths), label="lengths")
    case = case.but(queries=queries, keys=keys, mask=draw(st.none() | masks(), label="mask"))
    if route == "op":
        valid = st.tuples(*[st.integers(0, keys)] * case.batch)
        case = case.but(key_lengths=draw(sometimes(valid), label="key_lengths"))
    elif case.mask:
        case = case.but(causal=False)
    hypothesis.note(f"{case!r}")
    return case, case.arguments(kernel.device), route


def ragged_call(draw, kernel):
    case = draw(cases(kernel, extended=True), label="options")
    short = st.sampled_from([0, *EDGES[:9]]) | st.integers(1, 200)
    pairs = st.lists(st.tuples(short, short), max_size=3)
    first = st.tuples(lengths, lengths)  # Calls with no tokens launch no kernel.
    sequences = draw(pairs, label="before") + [draw(first, label="lengths")]
    return case, case.ragged_arguments(kernel.device, *zip(*sequences, strict=True)), "op"


def check_drawn_calls(kernel, shard, make_call):
    # Shrinking would cost a GPU minutes.
    phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * (kernel.device == "cpu")]

    @hypothesis.seed(f"{kernel.name}{shard}")
    @hypothesis.settings(
        max_examples=EXAMPLES_PER_SHARD,
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def drawn(data):
        case, arguments, route = make_call(data.draw, kernel)
        arguments = rearranged(data.draw, arguments)
        out = arguments["query"].new_empty(
            *arguments["query"].shape[:-1], case.value_dim or case.head_dim
        )
        grad_out = arrange(noise_like(out), data.draw(layouts, label="grad_out"))
        lse_gradient = data.draw(st.booleans(), label="lse_gradient")
        multiprocessors = data.draw(st.sampled_from([0, 0, 1, 3]), label="multiprocessors")
        with limited_hardware(multiprocessors=multiprocessors):
            options = {"grad_out": grad_out, "lse_gradient": lse_gradient, "cancellation": True}
            check(kernel, arguments, route, **options)

    drawn()


def sharded(counts):
    values = [
        pytest.param(kernel, shard, id=f"{kernel.name}-{shard}", marks=kernel.marks)
        for kernel, count in counts.items()
        for shard in range(count)
    ]
    return pytest.mark.parametrize("kernel, shard", values, indirect=["kernel"])


@sharded(SHARDS)
def test_drawn_calls(kernel, shard):
    check_drawn_calls(kernel, shard, dense_call)


@sharded(RAGGED_SHARDS)
def test_drawn_ragged_batches(kernel, shard):
    check_drawn_calls(kernel, shard, ragged_call)
