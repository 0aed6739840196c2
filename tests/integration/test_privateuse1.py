"""SDPA on a PrivateUse1 device. A process has one for life, so each test starts its own."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from target import HERE, output_of, start_python

VENDOR_CHOOSER = """
#include <ATen/SDPBackend.h>
#include <ATen/core/TensorBase.h>
#include <ATen/native/transformers/attention.h>

template <class... Arguments>
int64_t choose_math(Arguments...) {
  return static_cast<int64_t>(at::SDPBackend::math);
}

static const bool installed =
    (at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_math), true);
"""


def run_scenario(*arguments):
    return output_of(start_python(HERE / "privateuse1_scenarios.py", *arguments))


def test_the_portable_kernel_serves_the_device():
    assert "passed" in run_scenario("portable")


def test_a_vendor_can_put_in_its_own_kernel():
    assert "passed" in run_scenario("vendor_kernel")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_vendors_chooser_stays_unless_overridden(tmp_path):
    root, library = Path(torch.__file__).parent, tmp_path / "chooser.so"
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    command += [f"-I{root}/include", f"-L{root}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(command, input=VENDOR_CHOOSER, text=True, check=True)
    assert "passed" in run_scenario("vendor_chooser", library)
