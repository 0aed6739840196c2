"""A grid of shapes and features on every kernel, from one tile up, against float64.

Ids hold the kernel, dtype, head dim, B x H x L x S and features, and the tests grow harder down
the file: `pytest tests/test_kernels.py -x -k "flash and bf16 and d128 and not mask"`.
"""

import itertools

import pytest

from cases import (
    BF16,
    FP16,
    FP32,
    FP64,
    MASK_FORMS,
    SKIPPABLE_PATTERNS,
    Case,
    Mask,
    grid,
    without_gradients,
)
from checking import check
from families import (
    CPU,
    CUDA_KERNELS,
    EFFICIENT,
    FASTEST,
    FLASH,
    FLASH_PASSES,
    PORTABLE,
    launches,
    limited_hardware,
)

HALVES = (BF16, FP16)
TILE_DIMS = (32, 64, 128, 256)
BROADCASTS = ["".join(letters) for letters in itertools.product("B1", "H1", "L1", "S1")]
BIAS = Mask(shape="1HLS", gradient=True)


def everywhere(cases, dims=TILE_DIMS, dtypes=(BF16,), portable_dtypes=(FP32,)):
    """Groups for `grid`. CUDA kernels differ by head dim and dtype; the portable one does not."""

    def variants(dtypes, dims):
        return [case.but(dtype=t, head_dim=d) for t in dtypes for d in dims for case in cases]

    return [
        (CUDA_KERNELS, variants(dtypes, dims)),
        ([EFFICIENT], variants([FP32], dims)),
        ([FLASH], variants([FP32], [dim for dim in dims if dim <= 128])),
        ([FLASH_PASSES], variants([FP32], [64])),
        ([CPU], variants(portable_dtypes, [32])),
        ([PORTABLE], variants([BF16], [32])[::3]),
    ]


def both_ways(*cases):
    return [case.but(causal=causal) for case in cases for causal in (False, True)]


ONE_TILE = both_ways(*(Case(batch=1, heads=1, queries=n, keys=n) for n in (64, 128)))


@grid(*everywhere(ONE_TILE, dtypes=HALVES, portable_dtypes=(*HALVES, FP32, FP64)))
def test_one_tile(kernel, case):
    check(kernel, case.arguments(kernel.device))


@grid(*everywhere(both_ways(Case(batch=1, heads=1, queries=512, keys=512)), dtypes=HALVES))
def test_forward_alone(kernel, case):
    check(kernel, without_gradients(case.arguments(kernel.device)))


WHOLE_TILES = both_ways(
    Case(batch=1, heads=1, queries=128, keys=768),
    Case(batch=1, heads=1, queries=768, keys=128),
    Case(heads=3, queries=384, keys=384, layout="transposed"),
)


@grid(*everywhere(WHOLE_TILES))
def test_whole_tiles(kernel, case):
    check(kernel, case.arguments(kernel.device))


LENGTHS = [(17, 19), (49, 49), (63, 65), (65, 63), (127, 129), (129, 127), (197, 197), (193, 385)]
LENGTHS += [(600, 77), (67, 1031), (577, 577)]


@grid(*everywhere(both_ways(*(Case(queries=n, keys=s) for n, s in LENGTHS)), dtypes=[FP16]))
def test_odd_lengths(kernel, case):
    check(kernel, case.arguments(kernel.device))


MANY_HEADS = Case(batch=5, heads=28, queries=257, keys=257, layout="transposed")
CROWDED = [
    *both_ways(MANY_HEADS, Case(batch=1, heads=10, queries=1800, keys=1800)),
    MANY_HEADS.but(kv_heads=4, causal=True),
    MANY_HEADS.but(mask=BIAS),
    MANY_HEADS.but(mask=Mask("bool", "left_padded", "B1LS")),
    MANY_HEADS.but(keys=600),  # Too many for dQ to have a pass.
    MANY_HEADS.but(keys=600, mask=Mask("bool", "padding", "B11S")),
    *both_ways(MANY_HEADS.but(queries=100, keys=300, lower_right=True)),
    Case(batch=1, heads=5, queries=2100, keys=150),
    Case(batch=150, heads=4, queries=49, keys=49, mask=BIAS),
    MANY_HEADS.but(batch=2, queries=100, keys=100, mask=BIAS),
    *both_ways(*(Case(batch=150, heads=4, queries=n, keys=33, lower_right=True) for n in (1, 9))),
]


@grid(*everywhere(CROWDED)[:2])
def test_more_tiles_than_multiprocessors(kernel, case):
    check(kernel, case.arguments(kernel.device))


LONG = Case(head_dim=128, batch=1, heads=3, queries=2107, keys=4131)


@grid(([FLASH], [LONG, LONG.but(dtype=FP16, head_dim=104, kv_heads=1, queries=2160, sinks=True)]))
def test_long_sequences_without_an_edge(kernel, case):
    check(kernel, case.arguments(kernel.device))


SEVERAL_TILES = Case(heads=3, queries=400, keys=530)
QUEUED = [
    *both_ways(SEVERAL_TILES),
    SEVERAL_TILES.but(kv_heads=1, mask=BIAS),
    SEVERAL_TILES.but(mask=Mask("bool", "blocks")),
    SEVERAL_TILES.but(window=(100, 0), lower_right=True, keys=150),
    # Too many keys for dQ to have a pass.
    *both_ways(SEVERAL_TILES.but(keys=830, lower_right=True)),
    SEVERAL_TILES.but(keys=830, mask=BIAS),
    SEVERAL_TILES.but(keys=830, mask=Mask("bool", "blocks")),
    SEVERAL_TILES.but(keys=830, window=(100, 0), dropout=0.1),
]


@pytest.mark.parametrize("multiprocessors", [1, 5], ids="sm{}".format)
@grid(*everywhere(QUEUED)[:2])
def test_few_multiprocessors(kernel, case, multiprocessors):
    with limited_hardware(multiprocessors=multiprocessors):
        check(kernel, case.arguments(kernel.device))


FEW_QUERIES = Case(batch=1, heads=4, queries=150, keys=5000)
SPLIT = [
    FEW_QUERIES,
    FEW_QUERIES.but(causal=True, lower_right=True, kv_heads=2, sinks=True),
    FEW_QUERIES.but(batch=3, key_lengths=(5000, 0, 130)),
    FEW_QUERIES.but(batch=2, mask=Mask("min", "padding", "B11S")),
    FEW_QUERIES.but(mask=Mask("min", "empty_rows", "11LS"), softcap=5.0, alibi=True),
]


@grid(([FLASH], [case.but(head_dim=dim) for dim in TILE_DIMS for case in SPLIT]))
def test_keys_split_among_blocks(kernel, case):
    check(kernel, case.arguments(kernel.device), lse_gradient=True)


FEW_TILES = Case(batch=1, heads=4, kv_heads=1, queries=330, keys=900)
SHARED = [
    *both_ways(FEW_TILES),
    FEW_TILES.but(queries=900, keys=70),
    FEW_TILES.but(batch=3, key_lengths=(900, 0, 130), sinks=True),
    FEW_TILES.but(window=(500, 0), lower_right=True, dropout=0.2),
    FEW_TILES.but(mask=Mask("bias", "empty_rows", "1HLS", gradient=True), value_dim=40),
]


@grid(
    (
        [EFFICIENT],
        [c.but(dtype=t, head_dim=d) for t in (BF16, FP32) for d in (128, 320) for c in SHARED],
    )
)
def test_efficient_passes_split_among_blocks(kernel, case):
    check(kernel, case.arguments(kernel.device), lse_gradient=True)


WIDE = Case(batch=3, heads=4, queries=90, keys=130)
WIDE_BIASES = [
    *(WIDE.but(mask=Mask(shape=s, gradient=True)) for s in ("BHLS", "1HLS", "B1LS", "11LS")),
    WIDE.but(mask=Mask("bias", "documents", "1HLS", float32=True, gradient=True), kv_heads=2),
    WIDE.but(mask=BIAS, causal=True, dropout=0.2, alibi=True, key_lengths=(130, 0, 19)),
    WIDE.but(mask=BIAS, softcap=5.0),
    WIDE.but(mask=Mask(shape="B11S", gradient=True)),
]


@grid(
    (
        [EFFICIENT],
        [c.but(dtype=t, head_dim=d) for t in (BF16, FP32) for d in (256, 512) for c in WIDE_BIASES],
    )
)
def test_bias_gradient_from_the_pass_for_the_query(kernel, case):
    """The last two cases are those that it must leave to the mask's own pass."""
    check(kernel, case.arguments(kernel.device), lse_gradient=True)


STORED = [
    *WIDE_BIASES,
    *both_ways(WIDE, WIDE.but(kv_heads=1, dropout=0.1), WIDE.but(key_lengths=(130, 0, 19))),
    WIDE.but(window=(20, 7), lower_right=True, sinks=True),
    WIDE.but(mask=Mask("bool", "empty_rows", "B1LS")),
    WIDE.but(mask=Mask("min", "documents", "11LS"), queries=300, keys=300),
    WIDE.but(batch=1, heads=1, queries=3, keys=2000, value_dim=40),  # Blocks split the passes.
    WIDE.but(batch=1, heads=1, queries=2000, keys=3),
]


@grid(
    (
        [FLASH_PASSES],
        [c.but(dtype=FP32, head_dim=d) for d in (132, 256, 320, 384, 512) for c in STORED],
    )
)
def test_the_pass_for_the_query_reads_stored_scores(kernel, case):
    check(kernel, case.arguments(kernel.device), lse_gradient=True)


ONE_STEP = Case(batch=40, heads=4, queries=50, keys=61)
TINY = [
    *both_ways(ONE_STEP, ONE_STEP.but(dropout=0.2), ONE_STEP.but(kv_heads=1)),
    ONE_STEP.but(queries=64, keys=64, mask=BIAS),
    ONE_STEP.but(queries=3, mask=Mask("bool", "padding", "B11S")),
    ONE_STEP.but(queries=3, mask=Mask("inf", "padding", "B11S")),
    # The backward stores dQ for queries that see nothing too.
    ONE_STEP.but(queries=300, mask=Mask("bool", "empty_rows", "B1LS")),
]


@grid(
    *everywhere(TINY)[:3],
    (
        [FASTEST],
        [c.but(dtype=t, head_dim=d) for t in (BF16, FP32) for d in TILE_DIMS for c in TINY],
    ),
)
def test_keys_that_fit_one_tile(kernel, case):
    check(kernel, case.arguments(kernel.device))


SHORT = [
    *both_ways(Case(batch=9, heads=4, queries=120, keys=128), Case(queries=700, keys=33)),
    *both_ways(Case(batch=9, heads=4, queries=200, keys=250, dropout=0.2)),
    Case(queries=27, keys=900, heads=4, kv_heads=2),
    Case(queries=30, keys=4100, heads=6, kv_heads=1),
    Case(queries=90, keys=101, mask=Mask("bool", "empty_rows", "B1LS"), dropout=0.2),
    Case(queries=90, keys=101, mask=BIAS),
    Case(queries=300, keys=50, mask=BIAS),
]


@pytest.mark.parametrize("multiprocessors", [5, 0], ids="sm{}".format)
@grid(
    (
        [FLASH, FASTEST],
        [c.but(head_dim=d) for d in (16, 64, 128, 160, 192, 256, 264, 512) for c in SHORT],
    ),
)
def test_rows_for_short_sequences(kernel, case, multiprocessors):
    with limited_hardware(multiprocessors=multiprocessors):
        check(kernel, case.arguments(kernel.device))


SLICED = [
    *both_ways(Case(heads=3, queries=200, keys=130), Case(heads=6, kv_heads=2, lower_right=True)),
    Case(queries=5, keys=3000, heads=4, kv_heads=1, sinks=True),
    Case(queries=1, keys=1),
    Case(mask=BIAS, softcap=5.0, alibi=True),
    Case(mask=Mask("bool", "empty_rows", "B1LS"), window=(70, 9)),
    Case(mask=Mask("min", "empty_rows", "B1LS")),
    Case(mask=Mask("bias", "random", "1HLS", float32=True), scale=-0.05),
]


@pytest.mark.parametrize("multiprocessors", [3, 0], ids="sm{}".format)
@grid(
    ([FLASH], [c.but(dtype=t, head_dim=d) for t, d in ((BF16, 512), (FP16, 320)) for c in SLICED])
)
def test_the_flash_forward_over_head_dim_256(kernel, case, multiprocessors):
    with limited_hardware(multiprocessors=multiprocessors), launches() as launched:
        check(kernel, case.arguments(kernel.device), cancellation=case.keys == 1)
    assert launched == {"flash_forward": 1, "efficient_backward": 1}


WINDOWS = Case(head_dim=32, batch=61, queries=49, keys=49)
SHARED_BIASES = [
    WINDOWS.but(heads=heads, mask=Mask(shape=shape, gradient=True), causal=causal)
    for heads in (1, 3, 7)
    for shape in ("1HLS", "11LS", "B1LS")
    for causal in (False, True)
]


@pytest.mark.parametrize("multiprocessors", [1, 3, 0], ids="sm{}".format)
@grid(([FLASH], SHARED_BIASES))
def test_bias_gradient_summed_in_registers(kernel, case, multiprocessors):
    """A block sums while its tiles add to the same place, which may be always, often or never."""
    with limited_hardware(multiprocessors=multiprocessors):
        check(kernel, case.arguments(kernel.device))


SLOPED = [
    *both_ways(SEVERAL_TILES.but(alibi=True), SEVERAL_TILES.but(alibi=True, lower_right=True)),
    SEVERAL_TILES.but(alibi=True, window=(100, 30), kv_heads=1, scale=0.3),
    SEVERAL_TILES.but(alibi=True, key_lengths=(0, 300), sinks=True),
    FEW_QUERIES.but(alibi=True, causal=True, lower_right=True),
]


@grid(*everywhere(SLOPED, dims=(40, 64, 128, 256), dtypes=HALVES)[:2])
def test_alibi(kernel, case):
    check(kernel, case.arguments(kernel.device))


CAPPED = [case.but(alibi=False, softcap=2.0) for case in SLOPED]


@grid(([FLASH], [case.but(head_dim=dim) for dim in (40, 128, 256) for case in CAPPED]))
def test_softcap(kernel, case):
    check(kernel, case.arguments(kernel.device))


LONG_BATCH = Case(batch=48, heads=32, head_dim=128, queries=140, keys=140)


@grid(([FLASH], [LONG_BATCH, LONG_BATCH.but(queries=128, keys=128)]))
def test_even_tiles_from_a_counter(kernel, case):
    """From 192 MiB on, even these take their tickets as uneven tiles do."""
    check(kernel, case.arguments(kernel.device))


GROUPED = both_ways(Case(heads=4, kv_heads=2), Case(heads=6, kv_heads=1), Case(heads=9, kv_heads=3))


@grid(*everywhere([*GROUPED, Case(heads=4, kv_heads=2, mask=BIAS)]))
def test_grouped_heads(kernel, case):
    check(kernel, case.arguments(kernel.device))


def with_dims(dtype, dims):
    pairs = [dim if isinstance(dim, tuple) else (dim, None) for dim in dims]
    return both_ways(*(Case(dtype, d, value_dim=v, layout="transposed") for d, v in pairs))


UNEQUAL = [(192, 128), (128, 192), (64, 128), (128, 64), (8, 256), (256, 8), (40, 72)]
WIDE = [264, 320, 384, 448, 504, 512, (512, 64), (64, 512)]


@grid(([FLASH], with_dims(BF16, [*range(8, 257, 8), *UNEQUAL])))
@pytest.mark.parametrize("queries, keys", [(200, 328), (333, 700), (100, 328)])
def test_head_dims_on_a_full_chip(kernel, case, queries, keys):
    """On a chip that it does not fill, a call mostly runs an alternative to its usual row."""
    with limited_hardware(multiprocessors=2):
        check(kernel, case.but(queries=queries, keys=keys).arguments(kernel.device))


@grid(
    (CUDA_KERNELS, with_dims(BF16, [*range(8, 257, 8), *UNEQUAL])),
    (CUDA_KERNELS, with_dims(FP16, [8, 40, 72, 96, 160, 192, 224, (192, 128)])),
    ([EFFICIENT], with_dims(BF16, WIDE) + with_dims(FP16, [320, 512])),
    ([EFFICIENT], with_dims(FP32, [4, 8, 20, 40, 72, 96, 100, 160, 192, 224, *UNEQUAL, *WIDE])),
    ([FLASH, FLASH_PASSES], with_dims(FP32, [*range(4, 133, 4), (64, 32), (32, 128), (128, 20)])),
    ([FLASH], with_dims(BF16, [*WIDE, (320, 384), (328, 136)]) + with_dims(FP16, [320, 512])),
    ([CPU, PORTABLE], with_dims(FP32, [8, 72, 512, (192, 128)])),
)
def test_head_dims(kernel, case):
    check(kernel, case.arguments(kernel.device))


def masked(masks, **sizes):
    return [Case(mask=mask, **sizes) for mask in masks]


FORMS = [
    Mask("bool", "random"),
    *(Mask(form, "random", float32=wide) for form in MASK_FORMS[1:] for wide in (False, True)),
    *(Mask(float32=wide, gradient=True) for wide in (False, True)),
    Mask("bool", "empty_rows"),
    Mask("min", "empty_rows", gradient=True),
    Mask("bias", "empty_rows", gradient=True),
]


@grid(
    *everywhere(masked(FORMS), dtypes=HALVES, portable_dtypes=(BF16, FP32)),
    *everywhere(masked([Mask("bool", "random"), BIAS], causal=True), dims=(*TILE_DIMS, 96, 192)),
    ([EFFICIENT], masked([Mask("bool", "random"), BIAS], head_dim=512)),
)
def test_forms(kernel, case):
    check(kernel, case.arguments(kernel.device))


SHAPES = [
    mask
    for shape in [*BROADCASTS, "HLS", "LS", "S"]
    for mask in (
        Mask("bool", "random", shape),
        Mask(shape=shape),
        Mask(shape=shape, gradient=True),
        Mask(shape=shape, gradient=True, float32=True),
    )
]


@grid(*everywhere(masked(SHAPES, heads=3), dims=(64, 128)))
def test_broadcasts(kernel, case):
    # A bias that is constant along a row moves no weight: its gradient cancels to 0.
    check(kernel, case.arguments(kernel.device), cancellation=case.mask.shape.endswith("1"))


MASK_KINDS = [("bool", False, False), ("bias", False, True), ("bias", True, True)]
MASK_LAYOUTS = ("transposed", "sliced", "offset1", "odd_rows", "columns", "strided", "expanded")
ALIGNMENTS = [
    *(
        Case(mask=Mask(form, "random", "1HLS", wide, gradient, layout), keys=336)
        for form, wide, gradient in MASK_KINDS
        for layout in MASK_LAYOUTS
    ),
    *(
        Case(mask=Mask(form, "random", "1HLS", wide, gradient), keys=keys)
        for form, wide, gradient in MASK_KINDS
        for keys in (43, 197, 258, 260, 384)
    ),
    # It is larger than the inputs, and copied all the same.
    Case(
        mask=Mask("bias", "random", "1HLS", gradient=True), batch=2, heads=2, queries=901, keys=901
    ),
]


@grid(*everywhere(ALIGNMENTS, dims=(32, 128)))
def test_alignments(kernel, case):
    check(kernel, case.arguments(kernel.device))


def skippable(forms, **options):
    shapes = {"padding": "B11S", "documents": "11LS", "band": "11LS"}
    masks = [
        Mask(form, pattern, shapes.get(pattern, "B1LS"), gradient=form == "bias")
        for form in forms
        for pattern in SKIPPABLE_PATTERNS
    ]
    masks.append(Mask("bool", "blocks", "BHLS"))
    return masked(masks, **{"queries": 700, "keys": 700} | options)


@grid(
    *everywhere(skippable(MASK_FORMS, heads=8, kv_heads=4), dims=(64, 128))[:2],
    *everywhere(skippable(["bool", "min"], heads=8, causal=True, keys=1030), dims=(32, 256))[:2],
    (CUDA_KERNELS, skippable(["min"], dtype=FP16, heads=8)),
    ([CPU, PORTABLE], skippable(["bool", "min"], dtype=FP32, head_dim=16, heads=1)),
)
def test_hidden_tiles(kernel, case):
    check(kernel, case.arguments(kernel.device))


AS_BITS = [
    Case(queries=700, keys=830, mask=Mask("bool", "band", "11LS")),
    Case(queries=333, keys=300, mask=Mask("bool", "random", "B1LS")),
    Case(queries=2100, keys=400, mask=Mask("bool", "padding", "B11S"), heads=1),
]
TILES_OF_BITS = [
    case.but(head_dim=dim, dropout=dropout)
    for dim in TILE_DIMS
    for dropout in (0.0, 0.1)
    for case in AS_BITS
]


@grid(([FLASH, FLASH_PASSES], TILES_OF_BITS))
def test_bool_masks_in_every_tile(kernel, case):
    """Tiles of 32 and 96 start inside the blocks in which the mask's bits are kept."""
    with limited_hardware(multiprocessors=2):
        check(kernel, case.arguments(kernel.device))


DROPPED = [
    *both_ways(Case(dropout=0.1)),
    Case(dropout=0.5, heads=4, kv_heads=2, queries=333, keys=131),
    Case(dropout=0.3, mask=BIAS),
    *(Case(dropout=0.2, batch=9, heads=8, queries=130, keys=keys) for keys in (100, 200, 300)),
    Case(dropout=0.3, mask=Mask("bool", "padding", "B11S")),
]


@grid(*everywhere(DROPPED, dtypes=HALVES, portable_dtypes=(BF16, FP32, FP64)))
def test_dropped_weights(kernel, case):
    check(kernel, case.arguments(kernel.device))


WITH_LSE = [*both_ways(Case()), Case(mask=Mask("bias", "empty_rows", gradient=True), dropout=0.2)]


@grid(*everywhere(WITH_LSE, portable_dtypes=(BF16, FP32, FP64)))
def test_lse_gradient(kernel, case):
    check(kernel, case.arguments(kernel.device), lse_gradient=True)


SMALL_CHIP = [
    case.but(dtype=dtype, head_dim=dim)
    for dtype in (BF16, FP32)
    for dim in (32, 64, 96, 128, 192, 256, 320, 384, 512)
    for case in (
        *both_ways(Case()),
        Case(queries=50, keys=61),
        Case(mask=Mask(shape="1HLS", float32=True, gradient=True)),
        Case(mask=Mask("bool", "random"), dropout=0.2, softcap=5.0),
        Case(queries=1, keys=900, heads=8, kv_heads=2),
    )
]


@grid(([EFFICIENT], SMALL_CHIP))
def test_99_kilobytes_of_shared_memory(kernel, case):
    with limited_hardware(shared_memory=99 * 1024):
        check(kernel, case.arguments(kernel.device))


STEP = Case(queries=1, keys=1500, heads=8, kv_heads=2)
STEPS = [
    STEP,
    STEP.but(keys=37),
    STEP.but(keys=9001, batch=1),
    STEP.but(kv_heads=None, batch=20),
    STEP.but(heads=40, kv_heads=1),
    STEP.but(queries=4, causal=True, lower_right=True, layout="transposed"),
    STEP.but(queries=7, heads=6),
    STEP.but(queries=16, mask=BIAS),
    STEP.but(mask=Mask("bool", "padding", "B11S"), batch=4),
    STEP.but(mask=Mask("min", "empty_rows", "B1LS"), queries=4),
    STEP.but(mask=Mask("bool", "empty_rows", "B1LS"), queries=4),
    STEP.but(key_lengths=(1500, 0, 9, 701), batch=4),
    STEP.but(window=(300, 0), lower_right=True, softcap=5.0, alibi=True, sinks=True),
    STEP.but(dropout=0.2, keys=500),
]


@grid(
    *everywhere(STEPS, dims=(*TILE_DIMS, 72), dtypes=[BF16]),
    *everywhere(STEPS, [128], [FP16]),
    (
        [FASTEST],
        [
            case.but(keys=keys)
            for keys in (1500, 1000, 20)
            for case in STEPS
            if not case.key_lengths
        ],
    ),
)
def test_decode_shapes(kernel, case):
    check(kernel, case.arguments(kernel.device))
