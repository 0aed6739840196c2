"""The report of which attention calls ran, and on whose kernels."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from . import _C

# Why a route could not be installed, by its name.
broken_routes: dict[str, str] = {}

_NOTHING_SEEN = (
    "Attention written as products and a softmax is not seen. nn.MultiheadAttention computes it so "
    "unless need_weights=False. Jagged tensors, varlen_attn and flex_attention are seen only while "
    "sdpa_ext is enabled, and calls in a forked process are not seen."
)


class _Row(NamedTuple):
    least: list[int]  # The query's sizes, then the number of keys. -1 is a size that varies.
    most: list[int]
    calls: int  # 0 if the call was only traced.
    options: str
    kernel: str  # Empty if PyTorch kept the call.
    reason: str
    copies: list[str]

    def cells(self) -> tuple[str, ...]:
        *query, keys = (
            "*" if least < 0 else str(least) if least == most else f"{least}..{most}"
            for least, most in zip(self.least, self.most, strict=True)
        )
        calls = str(self.calls or "traced")
        return calls, self.kernel or "PyTorch", f"({', '.join(query)})", keys, self.options

    def remarks(self) -> list[str]:
        if not self.kernel:
            return [f"kept by PyTorch, because {self.reason}"]
        slower = self.kernel in ("efficient", "portable")
        return [f"because {self.reason}"] * slower + [f"copies {copy}" for copy in self.copies]


class Report:
    """What `record` has seen so far. Print it."""

    def __init__(self, recording: _C.Recording) -> None:
        self._recording = recording

    def __bool__(self) -> bool:
        """Whether there was any call."""
        return bool(self._recording.rows())

    def __str__(self) -> str:
        rows = [_Row(*row) for row in self._recording.rows()]
        total, ours = sum(row.calls for row in rows), sum(row.calls for row in rows if row.kernel)
        lines = [f"sdpa_ext ran {ours} of {total} attention call{'s' * (total != 1)}."]
        lines += _table(rows) if rows else [_NOTHING_SEEN]
        lines += [f"The {route} route is off: {why}" for route, why in broken_routes.items()]
        return "\n".join(lines)

    __repr__ = __str__


def _table(rows: list[_Row]) -> Iterator[str]:
    heading = ("calls", "kernel", "query", "keys", "options")
    table = [(heading, []), *((row.cells(), row.remarks()) for row in rows)]
    widths = [max(len(cells[column]) for cells, _ in table) for column in range(len(heading))]
    for (calls, *others), remarks in table:
        yield "  ".join([calls.rjust(widths[0]), *map(str.ljust, others, widths[1:])]).rstrip()
        yield from (" " * (widths[0] + 4) + remark for remark in remarks)


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collects the attention calls of all threads during a block, compiled ones included.

    The report lists each kind of call with its shape, its count, and its kernel and copies, or why
    PyTorch kept it. It does not change the switch.
    """
    recording = _C.Recording()
    try:
        yield Report(recording)
    finally:
        recording.stop()


def add(query: Tensor, keys: int, options: str, *, kernel: str = "", reason: str) -> None:
    """Adds to any recording a call that no op of ours sees. With no `kernel`, PyTorch kept it."""
    if _C.is_recording():
        sizes = [size if type(size) is int else -1 for size in (*query.shape, keys)]
        dtype = str(query.dtype).removeprefix("torch.")
        _C.record(sizes, f"{dtype} on {query.device}, {options}", kernel, reason)
