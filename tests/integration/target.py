"""Where the integration tests run: on the CUDA kernels if there are any, else on the CPU."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import sdpa_ext
from cases import BF16, FP32, Case
from checking import noise_like
from comparison import assert_accurate, results_of
from families import assert_launches
from sdpa_ext import _C

HERE = Path(__file__).parent
ON_GPU = (
    torch.cuda.is_available()
    and torch.cuda.get_device_capability() >= (8, 0)
    and bool(_C.build_info()["cuda_architectures"])
)
DEVICE = "cuda" if ON_GPU else "cpu"
SMALL = Case(dtype=BF16 if ON_GPU else FP32, head_dim=32, queries=24, keys=40, heads=4)

# Each takes a call's arguments by keyword and returns (out, lse), with no LSE from SDPA.
ENTRIES = {
    "sdpa": lambda **arguments: (F.scaled_dot_product_attention(**arguments), None),
    "flash": lambda **arguments: torch.ops.sdpa_ext.flash_attention(**arguments),
    "efficient": lambda **arguments: torch.ops.sdpa_ext.efficient_attention(**arguments),
    "varlen": lambda **arguments: torch.ops.sdpa_ext.varlen_attention(**arguments),
    "attention": lambda **arguments: sdpa_ext.attention(**arguments, return_lse=True),
}


def runs(*directions):
    """Asserts that the block launches our kernels, and on a GPU not the portable one."""
    among = ("flash", "efficient", "decode") if ON_GPU else ("portable",)
    return assert_launches(*directions, among=among)


@contextlib.contextmanager
def served(*directions):
    """Switches SDPA to our kernels for the block, and asserts that they run."""
    with sdpa_ext.sdpa_kernel(strict=True), runs(*directions) as launched:
        yield launched


def assert_attends(function, arguments):
    """Holds the results and gradients of a function like those in ENTRIES to the accuracy rule."""
    __tracebackhide__ = True
    out, lse = function(**arguments)
    seeds = noise_like(out), None if lse is None else noise_like(lse)
    assert_accurate(results_of(out, lse, arguments, *seeds), arguments, *seeds)


def detached(arguments):
    return {name: x.detach() if torch.is_tensor(x) else x for name, x in arguments.items()}


def start_python(*arguments, **environment):
    """Starts an interpreter that can import the tests' modules."""
    path = [str(HERE), str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | defaults | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(*processes):
    """Waits for the processes, asserts that all succeed, and returns what they printed."""
    __tracebackhide__ = True
    try:
        output = "".join(process.communicate(timeout=900)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode == 0 for process in processes), output
    return output
