"""Compiles each C++ file here against csrc, and runs each of its cases as a test."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
COMPILER = os.environ.get("CXX", "c++")
FLAGS = ["-std=c++20", "-O1", "-Wall", "-D_GLIBCXX_ASSERTIONS", f"-I{CSRC}"]
# An overflow in the index arithmetic ends the test. Trapping needs no runtime library.
FLAGS += ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]

CASES = [
    (source.stem, name)
    for source in sorted(HERE.glob("*.cpp"))
    for name in re.findall(r"^TEST\((\w+)\)", source.read_text(), re.MULTILINE)
]


def run(*command):
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if shutil.which(COMPILER) is None:
        pytest.skip(f"needs the C++ compiler {COMPILER}")
    folder = tmp_path_factory.mktemp("host")

    generator = CSRC.parent / "cmake/generate_kernels.py"
    run(sys.executable, "-B", generator, folder, "--flash", CSRC / "plan/tuning.txt")

    @cache
    def build(subject):
        program = folder / f"{subject}.test"
        implementation = CSRC.glob(f"plan/{subject}.cpp")
        run(
            COMPILER, *FLAGS, f"-I{folder}", HERE / f"{subject}.cpp", *implementation, "-o", program
        )
        return program

    return build


@pytest.mark.parametrize(("subject", "case"), CASES)
def test_core(build, subject, case):
    run(build(subject), case)
