"""The flash backward in deterministic mode, whose blocks take turns at every accumulator."""

import pytest
import torch

import sdpa_ext
from cases import FP32, Case, Mask, grid
from checking import check, noise_like, run, seed_dropout
from comparison import assert_accurate, assert_identical, results_of
from families import (
    FLASH,
    BackwardFamilies,
    assert_launches,
    deterministic_algorithms,
    limited_hardware,
    on,
)

# With a few multiprocessors, these have too many keys and queries for dQ to get its own pass.
LONG = Case(heads=3, queries=1100, keys=1700)
ORDERED = [
    LONG,
    LONG.but(causal=True, queries=1700),
    LONG.but(causal=True, lower_right=True, kv_heads=1),
    LONG.but(window=(700, 500), key_lengths=(1700, 900), alibi=True),
    LONG.but(softcap=5.0, window=(100, 0)),
    LONG.but(dropout=0.1),
    LONG.but(mask=Mask("bool", "blocks")),
    LONG.but(mask=Mask("inf", "documents", "11LS")),
    *(LONG.but(mask=Mask(shape=shape, gradient=True)) for shape in ("BHLS", "1HLS", "111S")),
    LONG.but(mask=Mask("bias", "blocks", "B1LS", float32=True, gradient=True)),
    LONG.but(batch=1, heads=6, kv_heads=1, keys=100),  # Blocks share a tile of keys.
    LONG.but(batch=1, heads=7, kv_heads=1, keys=300, softcap=5.0),
]


def assert_repeats(kernel, arguments, repeats=5):
    with deterministic_algorithms():
        first = check(kernel, arguments)
        for _ in range(repeats):
            seed_dropout(kernel.device)
            assert_identical(run(kernel, arguments), first)


@pytest.mark.parametrize("multiprocessors", [1, 7, 0], ids="sm{}".format)
@grid(
    ([FLASH], [case.but(head_dim=dim) for dim in (64, 128, 256) for case in ORDERED]),
    ([FLASH], [case.but(dtype=FP32) for case in ORDERED]),
    ([FLASH], [LONG.but(head_dim=128, queries=2107, keys=4131)]),  # The row for `long` calls.
)
def test_sums_have_one_order(kernel, case, multiprocessors):
    with limited_hardware(multiprocessors=multiprocessors):
        assert_repeats(kernel, case.arguments("cuda"))


@on(FLASH)
@pytest.mark.parametrize("shape", ["1HLS", "B1LS"])
def test_a_wide_float32_bias_with_too_many_scores_for_copies(kernel, shape):
    """Outside deterministic mode, the efficient kernels add to its gradient in any order."""
    mask = Mask("bias", "blocks", shape, gradient=True)
    case = Case(FP32, head_dim=136, batch=3, heads=3, queries=2701, keys=2801, mask=mask)
    arguments = case.arguments("cuda")
    check(kernel, arguments)
    assert_repeats(kernel, arguments, repeats=2)


@on(FLASH)
@pytest.mark.parametrize("head_dim", [40, 128, 192])
@pytest.mark.parametrize("causal", [False, True])
def test_a_ragged_batch(kernel, head_dim, causal):
    lengths = [2500, 0, 130, 1, 900]
    arguments = Case(head_dim=head_dim, causal=causal).ragged_arguments("cuda", lengths, lengths)
    with limited_hardware(multiprocessors=7):
        assert_repeats(kernel, arguments)


FULL_CHIP = LONG.but(batch=4, heads=32, kv_heads=8, queries=1700, causal=True, head_dim=128)


@grid(([FLASH], [FULL_CHIP, LONG.but(mask=Mask("bias", "blocks", "1HLS", gradient=True))]))
def test_a_thousand_steps_beside_a_busy_stream(kernel, case):
    arguments = case.arguments("cuda")
    matrix = torch.ones(2048, 2048, dtype=torch.bfloat16, device="cuda")
    product, busy = torch.empty_like(matrix), torch.cuda.Stream()
    busy.wait_stream(torch.cuda.current_stream())
    with deterministic_algorithms(), assert_launches("forward", "backward", among=("flash",)):
        first = run(kernel, arguments)
        grad_out = noise_like(first["out"])
        changes = {name: torch.zeros((), dtype=torch.int64, device="cuda") for name in first}
        for _ in range(1000):
            with torch.cuda.stream(busy):
                torch.mm(matrix, matrix, out=product)
            for name, result in results_of(*kernel.attend(arguments), arguments, grad_out).items():
                changes[name] += (result != first[name]).any()
    torch.cuda.synchronize()
    assert not any(changes.values()), changes


@on(FLASH)
def test_the_backward_repeats_after_the_mode_has_ended(kernel):
    arguments = FULL_CHIP.arguments("cuda")
    with deterministic_algorithms():
        expected = run(kernel, arguments)
        out, lse = kernel.attend(arguments)
    with assert_launches("backward", among=("flash",)):
        assert_identical(results_of(out, lse, arguments, noise_like(out)), expected)


@on(FLASH)
def test_the_keyword_gives_the_bits_of_the_mode(kernel):
    arguments = FULL_CHIP.arguments("cuda")
    with deterministic_algorithms():
        expected = run(kernel, arguments)
    with assert_launches("forward", "backward", among=("flash",)):
        out, lse = kernel.attend(arguments | {"deterministic": True})
        assert_identical(results_of(out, lse, arguments, noise_like(out)), expected)


class Attend(torch.nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, query, key, value):
        return self.function(query, key, value, **self.options)


FORMS = {
    "eager": lambda module, inputs: module,
    "compiled": lambda module, inputs: torch.compile(module, backend="aot_eager", fullgraph=True),
    "exported": lambda module, inputs: torch.export.export(module, inputs).module(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
@pytest.mark.parametrize(
    "backend, deterministic, family",
    [("auto", False, "flash"), ("auto", True, "ordered_flash"), ("efficient", True, "efficient")],
)
def test_the_keyword_reaches_the_backward(backend, deterministic, family, ragged, form):
    case = Case(FP32, head_dim=8, queries=6, keys=9)
    arguments = case.ragged_arguments("cpu", (2, 5), (3, 7)) if ragged else case.arguments("cpu")
    inputs = tuple(arguments.pop(name) for name in ("query", "key", "value"))
    function = sdpa_ext.varlen_attention if ragged else sdpa_ext.attention
    module = Attend(function, **arguments, backend=backend, deterministic=deterministic)
    torch.compiler.reset()
    out = FORMS[form](module, inputs)(*inputs)
    with BackwardFamilies() as asked:
        out.sum().backward()
    assert asked.names == {family}


@on(FLASH)
def test_no_block_waits_for_one_that_is_not_resident(kernel, narrow_stream):
    arguments = LONG.but(softcap=5.0, heads=8).arguments("cuda")
    grad_out = noise_like(arguments["query"])
    torch.cuda.synchronize()
    with deterministic_algorithms(), torch.cuda.stream(narrow_stream):
        results = results_of(*kernel.attend(arguments), arguments, grad_out)
    narrow_stream.synchronize()
    assert_accurate(results, arguments, grad_out)
