"""The routes stand while the switch is on, obey PyTorch's blocks, and are gone afterwards."""

import pytest
import torch
from entry_points import LENGTHS, each_way, run_as, sdpa, through_jagged, through_varlen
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
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, causal_lower_right

import sdpa_ext
from families import launches
from sdpa_ext.integrations import routes

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@each_way
def test_override_takes_calls_in_pytorchs_blocks(way):
    arguments = SMALL.but(keys=24, causal=True).arguments(DEVICE)

    def inside(backend):
        def attend(**arguments):
            with sdpa_kernel(backend):
                return ENTRIES["sdpa"](**arguments)

        return run_as(way, attend)

    with served():
        inside(SDPBackend.FLASH_ATTENTION)(**arguments)
    with sdpa_ext.sdpa_kernel(strict=True, override=True):
        with runs("forward", "backward"):
            assert_attends(inside(SDPBackend.FLASH_ATTENTION), arguments)
        with runs():
            inside(SDPBackend.MATH)(**arguments)


def test_the_other_routes_obey_pytorchs_blocks_too():
    packed = detached(SMALL.ragged_arguments(DEVICE, LENGTHS, LENGTHS))
    dense = detached(SMALL.arguments(DEVICE))
    for backends in ([], [SDPBackend.CUDNN_ATTENTION]):
        with (
            sdpa_ext.sdpa_kernel(strict=True, override=True),
            sdpa_kernel([SDPBackend.MATH, *backends]),
            launches() as launched,
        ):
            through_jagged(sdpa)(**packed)
            sdpa(**dense, attn_mask=causal_lower_right(24, 40))
        assert sum(launched.values()) == 2 * len(backends)


@pytest.mark.gpu
@pytest.mark.hopper
def test_auto_takes_every_route_on_hopper():
    packed = SMALL.ragged_arguments(DEVICE, LENGTHS, LENGTHS)
    with sdpa_ext.sdpa_kernel(), sdpa_ext.record() as report:
        through_jagged(sdpa)(**packed)
        through_varlen(**packed)
        sdpa(**SMALL.arguments(DEVICE), attn_mask=causal_lower_right(24, 40))
    assert "ran 3 of 3" in str(report)


def test_disable_restores_everything():
    from torch.nested._internal import ops

    names = [
        "aten::scaled_dot_product_attention",
        "aten::_native_multi_head_attention",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        "torch_attn::_varlen_attn",
    ]

    def state():
        tables = [torch._C._dispatch_dump_table(name) for name in names]
        return [*tables, vars(CausalBias)["_dispatch"], ops.jagged_scaled_dot_product_attention]

    before = state()
    sdpa_ext.enable()
    try:
        with sdpa_ext.record():
            assert sdpa_ext.is_enabled()
            assert all(old != new for old, new in zip(before, state(), strict=True))
    finally:
        sdpa_ext.disable()
    assert state() == before and not sdpa_ext.is_enabled()


def test_a_route_whose_interface_has_moved_stays_off_alone(monkeypatch):
    from torch.nested._internal import ops

    monkeypatch.setattr(sdpa_ext._record, "broken_routes", {})
    monkeypatch.delattr(ops, "jagged_scaled_dot_product_attention")
    with served("forward"), sdpa_ext.record() as report:
        through_varlen(**SMALL.ragged_arguments(DEVICE, LENGTHS, LENGTHS))
        assert "jagged" not in routes._installed
    assert "The jagged route is off: KeyError" in str(report)


LATE_IMPORTS = """
import sys, torch
before = set(sys.modules)
import sdpa_ext
sdpa_ext.enable(strict=True)
loaded = [name for name in set(sys.modules) - before if name.startswith("torch.")]
assert not loaded, loaded

from torch.nn.attention.varlen import varlen_attn
rows, offsets = torch.randn(5, 2, 8), torch.tensor([0, 2, 5])
x = torch.nested.nested_tensor_from_jagged(rows, offsets).transpose(1, 2)
with sdpa_ext.record() as report:
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
    varlen_attn(rows, rows, rows, offsets, offsets, 3, 3)
print(report)
"""


def test_the_switch_imports_nothing_and_serves_what_is_imported_later():
    output = output_of(start_python("-c", LATE_IMPORTS))
    assert "ran 2 of 2" in output and "Warning" not in output
