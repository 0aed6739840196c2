"""Checks the compiled flash kernels, with no GPU.

Each must multiply with wgmma (HGMMA in its machine code), ptxas must neither have serialised its
wgmma nor ignored its register split, and a plain variant must not spill. No kernel may copy with an
illegal descriptor, which ptxas has been seen to emit.

Without a build folder, it checks what the installed package compiles at run time.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

FLASH_KERNELS = ("flash_forward_kernel", "flash_backward_kernel", "flash_grad_query_kernel")
BIAS_KERNEL = "flash_grad_bias_kernel"  # It has no plain variant.
# These are never precompiled.
TANGENT_KERNELS = ("flash_jvp_kernel", "flash_hvp_query_kernel", "flash_hvp_key_kernel")
PLAIN_VARIANT = "5Plain"  # As it stands in a mangled name.
PTXAS_COMPLAINT = re.compile(r".*(?:\bC75(?:08|10|14)\b|wgmma\S* instructions are serialized).*")
ILLEGAL_COPY = re.compile(r"LDGSTS.*desc\[UR\d*[13579]\]")  # A descriptor takes an even register.
PTXAS_SPILLS = re.compile(
    r"Function properties for (\S+)\s+(?:ptxas +\. +)?"  # NVRTC's form has the prefix.
    r"\d+ bytes stack frame, (\d+) bytes spill stores"
)


def is_flash(name: str) -> bool:
    return any(kernel in name for kernel in (*FLASH_KERNELS, *TANGENT_KERNELS, BIAS_KERNEL))


def uses_wgmma(disassembly: Iterable[str]) -> dict[str, bool]:
    """By flash kernel."""
    found: dict[str, bool] = {}
    name = ""
    for line in disassembly:
        if "Function : " in line:
            name = line.split()[-1]
            if is_flash(name):
                found[name] = False
        elif "HGMMA" in line and name in found:
            found[name] = True
    return found


def find_faults(
    wgmma: dict[str, bool], report: str, kernels: Iterable[str] = FLASH_KERNELS
) -> list[str]:
    spills = {name: int(stores) for name, stores in PTXAS_SPILLS.findall(report)}
    faults = PTXAS_COMPLAINT.findall(report)
    for kernel in kernels:
        if not any(kernel in name and PLAIN_VARIANT in name for name in wgmma):
            faults.append(f"no plain {kernel} was built")
    for name, has_wgmma in wgmma.items():
        if not has_wgmma:
            faults.append(f"no HGMMA in {name}")
        if name not in spills:
            faults.append(f"no ptxas report for {name}")
        elif spills[name] and PLAIN_VARIANT in name:
            faults.append(f"{spills[name]} bytes spilled in {name}")
    return faults


def precompiled(build: Path) -> Iterator[tuple[Path, str]]:
    """Each object file that can hold a flash or decoding kernel, with its report from ptxas."""
    for path in *build.glob("**/flash_kernels.dir/**/*.cu.o"), *build.glob("**/decode_*.cu.o"):
        yield path, Path(f"{path}.ptxas").read_text(encoding="utf-8")


def compiled_at_run_time(folder: Path) -> Iterator[tuple[Path, str]]:
    """Likewise for what NVRTC compiles now: one of each kernel, in each variant with tangents."""
    os.environ["SDPA_EXT_CACHE_DIR"] = str(folder / "cache")
    from sdpa_ext._C import _testing

    kinds = [
        *((kernel, "variant::Plain", "kHeadDim = 128") for kernel in FLASH_KERNELS),
        *(
            (kernel, f"variant::{variant}", "TangentTuning<128")
            for kernel in TANGENT_KERNELS
            for variant in ("Plain", "Bias", "Additive")
        ),
    ]
    for wanted in kinds:
        source = next(s for s in _testing.kernel_sources() if all(word in s[0] for word in wanted))
        cubin, report, _ = _testing.compile_kernel(*source)
        path = folder / f"{wanted[0]}.cubin"
        path.write_bytes(cubin)
        yield path, report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, nargs="?", help="CMake's build folder")
    build = parser.parse_args().build
    wgmma: dict[str, bool] = {}
    reports = ""
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        for path, report in precompiled(build) if build else compiled_at_run_time(Path(folder)):
            disassembly = subprocess.check_output(
                ["cuobjdump", "--dump-sass", path], encoding="utf-8"
            )
            wgmma |= uses_wgmma(disassembly.splitlines())
            reports += report
            if copy := ILLEGAL_COPY.search(disassembly):
                faults.append(f"{copy[0]} in {path.name}")
    faults += find_faults(wgmma, reports, FLASH_KERNELS + (() if build else TANGENT_KERNELS))
    print(*faults, f"{len(wgmma)} flash kernels checked, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
