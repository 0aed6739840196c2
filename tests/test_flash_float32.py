"""The split copies that the flash kernels stream in float32."""

import pytest
import torch

from cases import FP32, Case, Mask, grid
from checking import check, run
from comparison import assert_identical
from families import FLASH, assert_launches, limited_hardware, on

# With few multiprocessors, the keys of these are split beside the kernel that reads them.
MANY_HEADS = Case(FP32, batch=3, heads=8, kv_heads=4, queries=300, keys=530)
CASES = [
    MANY_HEADS,
    MANY_HEADS.but(causal=True, layout="transposed"),
    MANY_HEADS.but(key_lengths=(530, 0, 129)),
    MANY_HEADS.but(mask=Mask("bool", "blocks")),
    MANY_HEADS.but(queries=520, mask=Mask(shape="1HLS", gradient=True)),
]


@pytest.mark.parametrize("multiprocessors", [1, 7], ids="sm{}".format)
@grid(([FLASH], [case.but(head_dim=dim) for dim in (32, 40, 64, 128) for case in CASES]))
def test_keys_that_are_split_meanwhile(kernel, case, multiprocessors):
    with limited_hardware(multiprocessors=multiprocessors):
        check(kernel, case.arguments("cuda"))


@on(FLASH)
@pytest.mark.parametrize("head_dim", [32, 64, 100])
def test_ragged_keys_that_are_split_meanwhile(kernel, head_dim):
    case = MANY_HEADS.but(head_dim=head_dim)
    arguments = case.ragged_arguments("cuda", [300, 70, 0, 1, 129], [97, 0, 5, 400, 128])
    with limited_hardware(multiprocessors=5):
        check(kernel, arguments)


@on(FLASH)
def test_no_block_reads_keys_before_they_are_split(kernel):
    """The copies start as NaN, and another stream competes for the multiprocessors."""
    arguments = Case(FP32, batch=8, heads=16, queries=512, keys=512).arguments("cuda")
    matrix = torch.ones(2048, 2048, dtype=torch.bfloat16, device="cuda")
    product, busy = torch.empty_like(matrix), torch.cuda.Stream()
    busy.wait_stream(torch.cuda.current_stream())
    first = check(kernel, arguments)
    with assert_launches("forward", "backward", among={"flash"}):
        for _ in range(100):
            with torch.cuda.stream(busy):
                torch.mm(matrix, matrix, out=product)
            assert_identical(run(kernel, arguments), first)
    torch.cuda.synchronize()


@on(FLASH)
@pytest.mark.parametrize("head_dim", [32, 64, 128])
def test_a_step_holds_two_copies_at_most(kernel, head_dim):
    arguments = Case(FP32, head_dim, batch=4, heads=16, queries=512, keys=512).arguments("cuda")
    grad_out = torch.ones_like(arguments["query"])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernel.attend(arguments)[0].backward(grad_out)
    assert torch.cuda.max_memory_allocated() - before < (4 + 2.5) * grad_out.nbytes
