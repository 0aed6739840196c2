"""The kernel families under test: how to reach each, and how to prove that it ran."""

import contextlib
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import sdpa_ext
from sdpa_ext._C import _testing
from sdpa_ext._call import BACKWARD, by_name


@contextlib.contextmanager
def launches():
    """Yields a dict that, after the block, holds the kernels launched in it and their counts."""
    before, launched = _testing.launch_counts(), {}
    yield launched
    for name, count in _testing.launch_counts().items():
        if count != before.get(name, 0):
            launched[name] = count - before.get(name, 0)


@contextlib.contextmanager
def assert_launches(*directions, among=("flash", "efficient", "decode", "portable")):
    """Asserts that the block runs the kernels named: "forward", "backward", "jvp" or "hvp".

    The first two must be from `among`. Only flash and portable have the others.
    """
    with launches() as launched:
        yield launched
    pairs = [name.rsplit("_", 1) for name in launched]
    assert {direction for _, direction in pairs} == set(directions), f"launched {launched}"
    first_order = [kernel for kernel, direction in pairs if direction in ("forward", "backward")]
    assert all(kernel in among for kernel in first_order), f"launched {launched}, expected {among}"


@contextlib.contextmanager
def limited_hardware(**limits):
    _testing.limit_hardware(**limits)
    try:
        yield
    finally:
        _testing.limit_hardware()


@contextlib.contextmanager
def deterministic_algorithms():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


class BackwardFamilies(TorchDispatchMode):
    """Collects the families that backwards ask for, whichever kernels the device then runs."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is BACKWARD:
            self.names.add(by_name(BACKWARD, args)["family"])
        return func(*args, **kwargs or {})


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel family on a device. Its calls belong inside `selected()`."""

    name: str
    family: str
    device: str
    extra_passes: bool = False  # Split keys, a pass for dQ, and stored dS.
    usual_rows: bool = False  # Of the tuning tables, and no alternative.
    keeps_family: bool = True  # Even for a short call, which the other may run faster.

    @property
    def backend(self):
        return "efficient" if self.family == "efficient" else "flash"

    @property
    def marks(self):
        if self.device == "cpu":
            return []
        return [pytest.mark.gpu, *([pytest.mark.hopper] if self.family == "flash" else [])]

    @contextlib.contextmanager
    def selected(self):
        """Also poisons outputs and workspaces, so that an element left unwritten shows."""
        _testing.force_portable(self.family == "portable" and self.device != "cpu")
        _testing.force_extra_passes(self.extra_passes)
        _testing.force_usual_rows(self.usual_rows)
        _testing.keep_family(self.keeps_family)
        _testing.poison_allocations(True)
        try:
            yield self
        finally:
            _testing.force_portable(False)
            _testing.force_extra_passes(False)
            _testing.force_usual_rows(False)
            _testing.keep_family(False)
            _testing.poison_allocations(False)

    def attend(self, arguments, route="op"):
        """Returns (out, lse) from the family's op, or (out, None) by the "sdpa" route."""
        if "cu_seq_q" in arguments:
            return sdpa_ext.varlen_attention(**arguments, return_lse=True, backend=self.backend)
        if route == "op":
            return getattr(torch.ops.sdpa_ext, f"{self.backend}_attention")(**arguments)
        with sdpa_ext.sdpa_kernel(self.backend, strict=True):
            return F.scaled_dot_product_attention(**arguments), None

    def serving(self, arguments):
        """The families that may run a call, and the decoding forward if the call may suit it."""
        query = arguments["query"]
        widest = max(query.size(-1), arguments["value"].size(-1))
        if self.family == "portable" or query.dtype == torch.float64 or widest > 512:
            return {"portable"}
        if widest > 256:  # The flash kernels have only a forward, in 16 bits.
            return {"efficient", self.family if query.dtype != torch.float32 else "efficient"}
        queries = arguments["max_q"] if "max_q" in arguments else query.size(-2)
        keys = arguments["max_k"] if "max_k" in arguments else arguments["key"].size(-2)
        suits_flash = query.dtype != torch.float32 or (widest <= 128 and queries > 64)
        families = {self.family if suits_flash else "efficient"}
        if not self.keeps_family:  # host/select.cpp tests which call goes where.
            families.add("efficient")
        few_queries = queries <= (64 if keys >= 1024 else 16)
        return families | {"decode"} if few_queries else families


FLASH = Kernel("flash", "flash", "cuda")
FLASH_PASSES = Kernel("flash_passes", "flash", "cuda", extra_passes=True, usual_rows=True)
EFFICIENT = Kernel("efficient", "efficient", "cuda", usual_rows=True)
FASTEST = Kernel("fastest", "flash", "cuda", keeps_family=False)  # As users' calls run.
PORTABLE = Kernel("portable", "portable", "cuda")
CPU = Kernel("cpu", "portable", "cpu")
CUDA_KERNELS = (FLASH, FLASH_PASSES, EFFICIENT)
GPU_KERNELS = (*CUDA_KERNELS, PORTABLE)
KERNELS = (*GPU_KERNELS, CPU)


def on(*kernels):
    """Runs a test that takes the `kernel` fixture on these kernels, instead of on all."""
    values = [pytest.param(kernel, id=kernel.name, marks=kernel.marks) for kernel in kernels]
    return pytest.mark.parametrize("kernel", values, indirect=True)
