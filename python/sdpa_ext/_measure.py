"""Error, time and memory of a call, for `python -m sdpa_ext` and the benchmarks."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

# Bounds on the relative L2 error against float64, for standard normal inputs.
TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 3e-6}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 error. A NaN counts as infinitely wrong."""
    error = (actual.double() - expected).norm() / expected.double().norm()
    return error.nan_to_num(nan=torch.inf, posinf=torch.inf).item()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def milliseconds(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Wall-clock time per call, until the device has finished."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3 / repeats


def peak_mebibytes(call: Callable[[], object], device: torch.device) -> float | None:
    """The most memory that a call holds beyond what was there; None where that cannot be read."""
    _free_leftovers(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    # On the CPU it is the growth of the resident set, which counts every thread's scratch memory.
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Or the call would reuse freed pages unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _resident_high_water_kibibytes()
    except (AttributeError, IndexError, OSError):
        return None
    call()
    return (_resident_high_water_kibibytes() - before) / 2**10


def _free_leftovers(device: torch.device) -> None:
    """Or they could be freed during a call, and hide its own tensors."""
    # Autograd's thread for the device frees a backward's gradients late, but before its next task.
    with torch.enable_grad():
        torch.zeros((), device=device, requires_grad=True).backward()
    gc.collect()


def _resident_high_water_kibibytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
