"""Options, markers and fixtures for the whole suite."""

import faulthandler
import functools
import os
import sys

import pytest
import torch

import comparison
from cases import BF16, DTYPE_NAMES, FP16, FP32
from families import KERNELS
from sdpa_ext import _C

MARKERS = {
    "gpu": "needs a GPU that the CUDA kernels were built for",
    "hopper": "needs a Hopper GPU and the sm_90a kernels",
    "scale": "needs tens of gigabytes of GPU memory; run these in one process",
}


def pytest_addoption(parser):
    parser.addoption(
        "--reference-device",
        choices=["cpu", "cuda"],
        help="where the float64 reference runs (default: on the inputs' device)",
    )
    parser.addoption(
        "--gpu-timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="end the process of a GPU test that takes longer (default: %(default)s)",
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    comparison.reference_device = config.getoption("--reference-device")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@functools.cache
def reason_to_skip(marker):
    if not torch.cuda.is_available():
        return "no CUDA device"
    build, capability = _C.build_info(), torch.cuda.get_device_capability()
    if not build["cuda_architectures"]:
        return "sdpa_ext was built without its CUDA kernels"
    if capability < (8, 0):
        return "the CUDA kernels need compute capability 8.0 or newer"
    if marker == "hopper" and (capability != (9, 0) or not build["flash"]):
        return "the flash kernels need a Hopper GPU and a build for sm_90a"
    return None


def pytest_runtest_setup(item):
    for marker in MARKERS:
        if item.get_closest_marker(marker) and (reason := reason_to_skip(marker)):
            pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Nothing interrupts the wait for a kernel that hangs. xdist fails the test and goes on."""
    if not item.get_closest_marker("gpu"):
        return (yield)
    seconds = item.config.getoption("--gpu-timeout")
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


def pytest_generate_tests(metafunc):
    """A test that takes `kernel` runs on every kernel, unless it names its own."""
    markers = metafunc.definition.iter_markers("parametrize")
    if "kernel" in metafunc.fixturenames and not any("kernel" in m.args[0] for m in markers):
        values = [pytest.param(kernel, id=kernel.name, marks=kernel.marks) for kernel in KERNELS]
        metafunc.parametrize("kernel", values, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """A fault that kills the CUDA context would fail every later test in its process."""
    if not (report.failed and torch.cuda.is_initialized()):
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # xdist has the report by now, and starts another worker.
        pytest.exit(f"the CUDA context was lost in {report.nodeid}", returncode=1)


@pytest.fixture
def kernel(request):
    with request.param.selected() as selected:
        yield selected


@pytest.fixture(params=["op", "sdpa"])
def route(request):
    """The direct op, or `F.scaled_dot_product_attention` with `strict=True`."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[BF16, FP16, FP32], ids=DTYPE_NAMES.get)
def dtype(request):
    return request.param


@pytest.fixture
def narrow_stream():
    """A stream confined to 8 multiprocessors, while the device still reports all of them."""
    from torch.cuda.green_contexts import GreenContext

    torch.cuda.synchronize()
    try:
        context = GreenContext.create(num_sms=8, device_id=torch.cuda.current_device())
        stream = context.Stream()
    except (RuntimeError, AttributeError) as error:
        pytest.skip(f"no green contexts here: {error}")
    CONTEXTS_IN_USE.append(context)
    return stream


CONTEXTS_IN_USE = []  # The allocator remembers their streams for as long as the process lives.


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
