"""Every row of the tuning tables, on shapes that it is not tuned for, against float64."""

import dataclasses

import pytest

from cases import Mask
from checking import check
from families import Kernel, launches, limited_hardware
from forced_rows import Forced, every_row
from sdpa_ext._C import _testing


@dataclasses.dataclass(frozen=True)
class OnRow(Kernel):
    forced: Forced | None = None

    def attend(self, arguments, route="op"):
        """The call that finds the dropout mask has other dims, and no gradient."""
        _testing.force_rows(**self.forced.indices if arguments["query"].requires_grad else {})
        return super().attend(arguments, route)


def cases_for(forced):
    key = forced.row.key
    yield forced.case(heads=4, kv_heads=2, queries=203, keys=280, causal=True, lower_right=True)
    if forced.dtype == "fp16" or not key.is_alternative:
        return
    narrower = key.head_dim - 8 if key.head_dim <= 80 else key.head_dim - 24
    yield forced.case(batch=7, heads=3, queries=19, keys=23, head_dim=narrower, value_dim=None)
    yield forced.case(queries=90, keys=700, window=(200, 30), sinks=True)
    yield forced.case(heads=4, kv_heads=1, queries=700, keys=40)
    if key.variant != "plain":
        yield forced.case(batch=3, queries=150, keys=200, mask=Mask("bool", "empty_rows", "B1LS"))
    else:
        yield forced.case(batch=3, queries=70, keys=130, key_lengths=(130, 0, 19))
    if forced.family != "flash":
        yield forced.case(batch=1, queries=40, keys=300, mask=None, softcap=None, dropout=0.0)


def parameters():
    for forced in every_row():
        kernel = OnRow(str(forced), forced.backend, "cuda", forced=forced)
        for case in cases_for(forced):
            yield pytest.param(kernel, case, id=f"{forced}-{case}", marks=kernel.marks)


@pytest.mark.parametrize("multiprocessors", [3, 0], ids="sm{}".format)
@pytest.mark.parametrize("kernel, case", list(parameters()), indirect=["kernel"])
def test_a_row_serves_any_shape(kernel, case, multiprocessors):
    try:
        with limited_hardware(multiprocessors=multiprocessors), launches() as launched:
            check(kernel, case.arguments("cuda"))
    finally:
        _testing.force_rows()
    assert f"{kernel.forced.family}_{kernel.forced.direction}" in launched
