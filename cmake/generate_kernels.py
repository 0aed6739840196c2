"""Writes the sources that follow from the tuning tables, and sources.cmake, which lists them."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from tuning_table import (
    DIRECTIONS,
    DTYPES,
    PACKED_VARIANTS,
    SM80_KERNELS,
    Row,
    compiled_rows,
    read_rows,
    shadowed,
    sm80_rows,
)

CSRC = Path(__file__).parents[1] / "csrc"
# The C++ type, and the member of DType.
ELEMENTS = {
    "fp16": ("Half", "Float16"),
    "bf16": ("BFloat16", "BFloat16"),
    "fp32": ("float", "Float32"),
}
# The member of efficient::Pass, the header and the kernel.
EFFICIENT_PASSES = {
    "efficient_forward": ("Forward", "forward", "forward"),
    "efficient_dq": ("QueryGradient", "backward", "query"),
    "efficient_dkv": ("KeyValueGradient", "backward", "key_value"),
    "efficient_dmask": ("MaskGradient", "mask_gradient", "mask"),
}
SM80_FORWARDS = ("efficient_forward", "decode")


@dataclass(frozen=True)
class Kernel:
    """A KernelSource of launch/handle.h, and the file that precompiles it."""

    name: str
    file: str
    header: str
    function: str
    config: str
    variant: str
    declarations: str = ""

    @property
    def needs_hopper(self) -> bool:
        return "/sm90/" in self.header

    @property
    def is_precompiled(self) -> bool:
        return self.variant != "variant::Mod"


def camel(name: str) -> str:
    return name.title().replace("_", "")


def braced(*members: object) -> str:
    return "{" + ", ".join(str(m).lower() if isinstance(m, bool) else str(m) for m in members) + "}"


def in_namespace(name: str, includes: list[str], lines: list[str]) -> str:
    headers = [f'#include "{header}"' for header in dict.fromkeys(includes)]
    return "\n".join([*headers, f"namespace {name} {{", *lines, "}", ""])


def wgmma_instructions() -> str:
    template = (CSRC / "device/ptx/wgmma_instruction.cuh.in").read_text(encoding="utf-8")
    parts = []
    for element, ptx_type in (("Half", "f16"), ("BFloat16", "bf16")):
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


def flash_kernels(row: Row, dtype: str) -> dict[str, Kernel]:
    """By the member of FlashRow that points to each."""
    key = row.key
    dims = {"head_dim": key.head_dim, "value_dim": key.value_dim}
    settings = dims | row.all_settings

    def kernel(kind: str, header: str, *gradients: str, used: dict[str, int] = settings) -> Kernel:
        tuning = "_".join([key.direction, *map(str, used.values())])
        members = " ".join(f"static constexpr int k{camel(n)} = {x};" for n, x in used.items())
        parameters = [ELEMENTS[dtype][0], "Variant", tuning]
        if gradients:
            parameters.append(" | ".join(f"flash::kOf{each}" for each in gradients))
        return Kernel(
            name="_".join([kind, *gradients, tuning, key.variant, dtype]),
            file=f"{tuning}_{key.variant}.cu",
            header=f"device/sm90/{header}.cuh",
            function=f"flash::flash_{kind}_kernel",
            config=f"flash::{camel(kind)}Config<{', '.join(parameters)}>",
            variant=f"variant::{camel(key.variant)}",
            declarations=f"struct {tuning} {{ {members} }};",
        )

    if key.variant in PACKED_VARIANTS and key.value_dim > 256:
        return {"kernel": kernel("wide", "forward/wide_kernel")}
    if key.direction == "forward":
        return {"kernel": kernel("forward", "forward/kernel")}
    found, from_scores = {}, ["Key", "Query"]
    if settings["dq_keys"]:
        found["dq_kernel"], from_scores = kernel("grad_query", "backward/dq_kernel"), ["Key"]
    if settings["bias_keys"]:  # This kernel uses no other setting, so rows share it.
        used = dims | {"bias_keys": settings["bias_keys"]}
        found["bias_kernel"] = kernel("grad_bias", "backward/bias_kernel", used=used)
    if settings["passes"] == 1:
        return found | {"kernel": kernel("backward", "backward/kernel", "Value", *from_scores)}
    return found | {
        "kernel": kernel("backward", "backward/kernel", "Value"),
        "second_pass": kernel("backward", "backward/kernel", *from_scores),
    }


def flash_tile(row: Row, dtype: str) -> str:
    """Initialises a FlashTile of plan/tuning.h."""
    key, settings = row.key, row.all_settings
    traits = " | ".join(f"k{camel(trait)}" for trait in key.traits) or "0"
    variant = f"VariantName::{camel(key.variant)}"
    common = (
        braced(f"DType::{ELEMENTS[dtype][1]}", key.head_dim, key.value_dim, variant, traits),
        *(settings[name] for name in ("queries", "keys", "blocks", "mask_stages")),
    )
    if key.direction == "forward":
        return braced(*common, settings["query_stages"] > 1 or settings["query_in_registers"] > 0)
    return braced(
        *common,
        settings["key_stages"] > 1,
        settings["passes"],
        settings["process_depth"] > 0,
        settings["staging"] > 0,
        key.kernel == "split_backward",
        *(settings[name] for name in ("dq_most_keys", "dq_queries", "dq_keys")),
        settings["bias_keys"],
        settings["bias_most_sharers"],
    )


def flash_row(row: Row, dtype: str) -> str:
    """Initialises a FlashRow of launch/rows.h."""
    kernels = flash_kernels(row, dtype)
    members = ("kernel", "second_pass", "dq_kernel", "bias_kernel")
    handles = (f"&{kernels[name].name}" if name in kernels else "nullptr" for name in members)
    return braced(flash_tile(row, dtype), *handles)


def sm80_tile(row: Row) -> str:
    """An efficient::Config or a DecodeTiling."""
    key, settings = row.key, row.all_settings
    size = 4 if key.dtype == "fp32" else 2
    if key.kernel == "decode":
        return "DecodeTiling" + braced(size, key.head_dim, *settings.values(), key.is_alternative)
    *numbers, in_registers = settings.values()
    return "efficient::Config" + braced(
        f"efficient::Pass::{EFFICIENT_PASSES[key.kernel][0]}",
        size,
        key.head_dim,
        *numbers,
        f"efficient::Home::{'Registers' if in_registers else 'Shared'}",
        key.is_alternative,
    )


def sm80_variants(row: Row) -> tuple[str, ...]:
    reads_pages = row.key.kernel in SM80_FORWARDS and not row.key.is_alternative
    return ("general", "paged") if reads_pages else ("general",)


def sm80_kernel(row: Row, dtype: str, variant: str) -> Kernel:
    key = row.key
    if key.kernel == "decode":
        header, function, template = "decode/kernel", "decode::decode_kernel", "decode::Config"
    else:
        _, file, name = EFFICIENT_PASSES[key.kernel]
        header, function = f"efficient/{file}", f"efficient::efficient_{name}_kernel"
        template = "efficient::Shape"
    return Kernel(
        name=f"{key.kernel}_{key.head_dim}_{key.kind}_{variant}_{dtype}",
        file=f"{key.kernel}_{variant}_{dtype}.cu",
        header=f"device/sm80/{header}.cuh",
        function=function,
        config=f"{template}<{ELEMENTS[dtype][0]}, Variant, {sm80_tile(row)}>",
        variant=f"variant::{camel(variant)}",
    )


def sm80_row(row: Row) -> str:
    """Initialises an Sm80Row of launch/rows.h."""
    dtypes = DTYPES[row.key.dtype]
    return braced(
        *(
            braced(*(f"&{sm80_kernel(row, dtype, variant).name}" for dtype in dtypes))
            for variant in sm80_variants(row)
        )
    )


def precompiled_file(kernels: list[Kernel]) -> str:
    lines = list(dict.fromkeys(kernel.declarations for kernel in kernels))
    for kernel in kernels:
        lines += [
            f"cuda::KernelImage image_of_{kernel.name}() {{",
            f"  using Variant = {kernel.variant};",
            f"  using Chosen = {kernel.config};",
            f"  const auto* function = reinterpret_cast<const void*>({kernel.function}<Chosen>);",
            "  return {function, Chosen::kThreads, Chosen::shared_bytes()};",
            "}",
        ]
    return in_namespace("sdpa_ext", [*(k.header for k in kernels), "launch/image.h"], lines)


def rows_file(flash: list[Row], sm80: dict[str, list[Row]], kernels: list[Kernel]) -> str:
    """Defines what launch/rows.h declares."""
    lines = [f"cuda::KernelImage image_of_{k.name}();" for k in kernels if k.is_precompiled]
    lines.append("namespace cuda {")
    for kernel in kernels:
        pieces = kernel.header, kernel.function, kernel.declarations, kernel.config, kernel.variant
        source = braced(*map(json.dumps, pieces), kernel.needs_hopper)
        image = f"image_of_{kernel.name}()" if kernel.is_precompiled else "{}"
        lines.append(f"static const KernelHandle {kernel.name}({source}, {image});")

    def listing(function: str, entry_type: str, entries: list[str]) -> list[str]:
        table = [f"  static {entry_type} const entries[] = {{", *(f"    {x}," for x in entries)]
        body = [*table, "  };", "  return entries;"] if entries else ["  return {};"]
        return [f"std::span<{entry_type} const> {function}() {{", *body, "}"]

    for direction in DIRECTIONS:
        entries = [flash_row(row, dtype) for row, dtype in compiled_rows(flash, direction)]
        lines += listing(f"flash_{direction}_rows", "FlashRow", entries)
    for family, rows in sm80.items():
        lines += listing(f"{family}_rows", "Sm80Row", [sm80_row(row) for row in rows])
    lines += listing(
        "all_kernels", "const KernelHandle*", [f"&{k.name}" for k in kernels if k.is_precompiled]
    )
    return in_namespace("sdpa_ext", ["launch/rows.h"], [*lines, "}"])


def flash_tiles_file(flash: list[Row]) -> str:
    lines = []
    for direction in DIRECTIONS:
        tiles = [f"  {flash_tile(row, dtype)}," for row, dtype in compiled_rows(flash, direction)]
        name = f"k{camel(direction)}Tiles"
        lines += [f"inline constexpr std::array<FlashTile, {len(tiles)}> {name}{{{{", *tiles, "}};"]
        lines.append(f"static_assert(std::ranges::is_sorted({name}, {{}}, &FlashTile::group));")
    return "#pragma once\n#include <array>\n" + in_namespace("sdpa_ext", ["plan/tuning.h"], lines)


def sm80_tiles_file(sm80: dict[str, list[Row]]) -> str:
    def array(declaration: str, rows: list[Row]) -> list[str]:
        return [
            f"inline constexpr {declaration}[] = {{",
            *(f"  {sm80_tile(r)}," for r in rows),
            "};",
        ]

    lines = [
        *array("DecodeTiling kDecodeTiles", sm80["decode"]),
        "namespace efficient {",
        *array("Config kTiles", sm80["efficient"]),
        "}",
    ]
    headers = [f"device/sm80/{family}/arguments.h" for family in sm80]
    return "#pragma once\n" + in_namespace("sdpa_ext", headers, lines)


def generate(flash: list[Row], others: list[Row], folder: Path) -> dict[str, str]:
    """The text of each file, by its path in `folder`."""
    sm80 = sm80_rows(others)
    found = [k for r in flash for t in DTYPES[r.key.dtype] for k in flash_kernels(r, t).values()]
    found += [
        sm80_kernel(row, dtype, variant)
        for row in others
        for dtype in DTYPES[row.key.dtype]
        for variant in sm80_variants(row)
    ]
    kernels = list(dict.fromkeys(found))

    files = {
        "device/ptx/wgmma_instructions.inc": wgmma_instructions(),
        "plan/flash_tiles.h": flash_tiles_file(flash),
        "plan/sm80_tiles.h": sm80_tiles_file(sm80),
        "rows.cpp": rows_file(flash, sm80, kernels),
        "sources.cmake": "",
    }
    for family, needs_hopper in (("flash", True), ("sm80", False)):
        names = dict.fromkeys(
            k.file for k in kernels if k.is_precompiled and k.needs_hopper == needs_hopper
        )
        for name in names:
            files[f"{family}/{name}"] = precompiled_file([k for k in kernels if k.file == name])
        paths = " ".join(f'"{folder / family / name}"' for name in names)
        files["sources.cmake"] += f"set(generated_{family}_sources {paths})\n"
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--flash", type=Path, metavar="TABLE", help="without it, no flash kernels")
    options = parser.parse_args()
    try:
        rows = read_rows(options.flash) if options.flash else []
        others = read_rows(CSRC / "plan/tuning_sm80.txt", SM80_KERNELS)
    except ValueError as error:
        raise SystemExit(f"A tuning table cannot be read: {error}") from None
    flash = [row for row in rows if row.key.architecture == "sm90"]
    if options.flash and not flash:
        raise SystemExit(f"{options.flash} has no row for sm90")
    for row in shadowed(flash):  # A tuning build runs such rows by their index.
        print(f"{options.flash}: an earlier row has this key, and wins: {row}", file=sys.stderr)
    for name, text in generate(flash, others, options.folder).items():
        path = options.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text(encoding="utf-8") != text:  # Or it would be rebuilt.
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
