"""The rows of the tuning tables that a test can force on a call, and calls that they serve.

Which row a call runs turns on estimates, so its shape is no sure way to reach one.
"""

import dataclasses
import sys
from pathlib import Path

from cases import DTYPE_NAMES, Case, Mask

sys.path.append(str(Path(__file__).parents[1] / "cmake"))

import tuning_table

PLAN = Path(__file__).parents[1] / "csrc/plan"
FLASH_ROWS = tuning_table.read_rows(PLAN / "tuning.txt")
SM80_ROWS = tuning_table.read_rows(PLAN / "tuning_sm80.txt", tuning_table.SM80_KERNELS)
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
BIAS = Mask("bias", "random", "1HLS", gradient=True)
# Those of a flash variant that its kernels read without asking.
OPTIONS = {
    "plain": {},
    "alibi": {"alibi": True},
    "softcap": {"softcap": 5.0},
    "bits": {"mask": Mask("bool", "random", "1HLS")},
    "bias": {"mask": BIAS},
    "dropout": {"mask": BIAS, "dropout": 0.1},
    "general": {"mask": Mask(float32=True, gradient=True), "softcap": 5.0, "dropout": 0.1},
}


@dataclasses.dataclass(frozen=True)
class Forced:
    family: str
    direction: str
    index: int
    dtype: str
    row: tuning_table.Row = dataclasses.field(compare=False)

    def __str__(self):
        key = self.row.key
        return f"{key.kernel}-{key.variant}-{key.head_dim}-{key.kind}-{self.dtype}"

    @property
    def backend(self):
        return "flash" if self.family == "flash" else "efficient"

    @property
    def indices(self):
        """For `_testing.force_rows`."""
        return {self.direction: self.index}

    def case(self, **changes):
        key = self.row.key
        case = Case(DTYPES[self.dtype], key.head_dim, value_dim=key.value_dim)
        case = case.but(**OPTIONS[key.variant] | changes)
        if self.family == "decode":
            return case.but(queries=min(case.queries, 13), dropout=0.0)
        return case


def every_row():
    """The flash rows that pack no heads and need no mod, and the sm_80 alternatives."""
    for direction in tuning_table.DIRECTIONS:
        for index, (row, dtype) in enumerate(tuning_table.compiled_rows(FLASH_ROWS, direction)):
            if row.key.variant in OPTIONS:
                yield Forced("flash", direction, index, dtype, row)
    for family, rows in tuning_table.sm80_rows(SM80_ROWS).items():
        for index, row in enumerate(rows):
            # One for dK and dV runs with its partner for dQ.
            if row.key.is_alternative and row.key.kernel != "efficient_dkv":
                direction = "backward" if row.key.kernel == "efficient_dq" else "forward"
                for dtype in tuning_table.DTYPES[row.key.dtype]:
                    yield Forced(family, direction, index, dtype, row)


def packed_keys():
    return [row.key for row in FLASH_ROWS if row.key.variant in tuning_table.PACKED_VARIANTS]
