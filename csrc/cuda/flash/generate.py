"""Writes the flash kernels' generated sources, and prints those to compile.

Usage: generate.py TUNING_TABLE OUTPUT_FOLDER
"""

from __future__ import annotations

import sys
from itertools import product
from pathlib import Path

from tuning_table import DTYPES, Row, read_rows

ELEMENTS = {"fp16": ("__half", "f16", "Float16"), "bf16": ("__nv_bfloat16", "bf16", "BFloat16")}
WGMMA_TEMPLATE = Path(__file__).parents[1] / "ptx" / "wgmma_instruction.cuh.in"


def camel(name: str) -> str:
    return name.title().replace("_", "")


def wgmma_instructions() -> str:
    template = WGMMA_TEMPLATE.read_text()
    parts = []
    for element, ptx_type, _ in ELEMENTS.values():
        for columns in range(8, 257, 8):
            count = columns // 2
            fields = {
                "element": element,
                "type": ptx_type,
                "columns": str(columns),
                "accumulators": ", ".join(f"%{i}" for i in range(count)),
                "constraints": ", ".join(f'"+f"(d[{i}])' for i in range(count)),
                **{str(i): f"%{count + i}" for i in range(8)},
            }
            pieces = template.split("@")
            pieces[1::2] = [fields[name] for name in pieces[1::2]]
            parts.append("".join(pieces))
    return "\n".join(parts)


def tuning_name(row: Row) -> str:
    """The same for rows that compile to the same kernel."""
    numbers = [row.key.head_dim, row.key.value_dim, *row.all_settings.values()]
    return "_".join([row.key.direction, *map(str, numbers)])


def kernel_kinds(row: Row) -> list[str]:
    """Each has a header, a struct of arguments and a launcher of its name."""
    return [row.key.direction, *(["grad_query"] if row.all_settings.get("dq_keys") else [])]


def launcher_name(row: Row, kind: str, dtype: str) -> str:
    return f"launch_{kind}_of_{tuning_name(row)}_{row.key.variant}_{dtype}"


def launcher_signature(row: Row, kind: str, dtype: str) -> str:
    return (
        f"void {launcher_name(row, kind, dtype)}(const {camel(kind)}Arguments& arguments, "
        "int blocks, const cuda::Context& context)"
    )


def instantiation(row: Row, dtypes: list[str]) -> str:
    key = row.key
    settings = {"head_dim": key.head_dim, "value_dim": key.value_dim, **row.all_settings}
    lines = [
        *(f'#include "cuda/flash/{kind}.cuh"' for kind in kernel_kinds(row)),
        "namespace sdpa_ext::flash {",
        f"struct {tuning_name(row)} {{",
        *(f"  static constexpr int k{camel(name)} = {value};" for name, value in settings.items()),
        "};",
    ]
    for kind, dtype in product(kernel_kinds(row), dtypes):
        parameters = f"{ELEMENTS[dtype][0]}, {camel(key.variant)}, {tuning_name(row)}"
        call = f"launch_{kind}<{parameters}>(arguments, blocks, context);"
        lines.append(f"{launcher_signature(row, kind, dtype)} {{ {call} }}")
    return "\n".join([*lines, "}", ""])


def braced(*members: object) -> str:
    return "{" + ", ".join(map(str, members)) + "}"


def registry_entry(row: Row, dtype: str) -> str:
    """Initialises a ForwardKernel or a BackwardKernel of arguments.h."""
    key, settings = row.key, row.all_settings
    traits = " | ".join(f"k{camel(trait)}" for trait in key.traits) or "0"
    variant = f"VariantName::{camel(key.variant)}"
    launcher = launcher_name(row, key.direction, dtype)
    dims = key.head_dim, key.value_dim
    most_keys = settings.get("dq_most_keys", 0)
    members: list[object] = [
        braced(settings["queries"], settings["keys"], settings["blocks"], launcher),
        braced(f"DType::{ELEMENTS[dtype][2]}", *dims, variant, traits, most_keys),
    ]
    if key.direction == "backward":
        members.append(int(settings["chores"] > 0))
    if "grad_query" in kernel_kinds(row):
        launcher = launcher_name(row, "grad_query", dtype)
        members.append(braced(settings["dq_queries"], settings["dq_keys"], 1, launcher))
    return f"    {braced(*members)},"


def registry(rows: list[Row]) -> str:
    lines = ['#include "cuda/flash/arguments.h"', "namespace sdpa_ext::flash {"]
    for direction in ("forward", "backward"):
        kernels = [
            (row, dtype)
            for row in rows
            if row.key.direction == direction
            for dtype in DTYPES[row.key.dtype]
        ]
        kernel_type = f"const {camel(direction)}Kernel"
        lines += [
            *(
                f"{launcher_signature(row, kind, dtype)};"
                for row, dtype in kernels
                for kind in kernel_kinds(row)
            ),
            f"std::span<{kernel_type}> {direction}_kernels() {{",
            f"  static {kernel_type} kernels[] = {{",
            *(registry_entry(*kernel) for kernel in kernels),
            "  };",
            "  return kernels;",
            "}",
        ]
    return "\n".join([*lines, "}", ""])


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def main(table: Path, folder: Path) -> None:
    rows = [row for row in read_rows(table) if row.key.architecture == "sm90"]
    kernels: dict[str, tuple[Row, set[str]]] = {}
    for row in rows:
        name = f"{tuning_name(row)}_{row.key.variant}.cu"
        kernels.setdefault(name, (row, set()))[1].update(DTYPES[row.key.dtype])
    sources = {name: instantiation(row, sorted(dtypes)) for name, (row, dtypes) in kernels.items()}
    sources["registry.cu"] = registry(rows)

    folder.mkdir(parents=True, exist_ok=True)
    write_if_changed(folder / "wgmma_instructions.inc", wgmma_instructions())
    for name, text in sources.items():
        write_if_changed(folder / name, text)
    print(";".join(str(folder / name) for name in sources), end="")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
