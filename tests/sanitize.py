"""Runs compute-sanitizer's tools on calls that reach every compiled kernel.

Exits with 1 if a tool reports anything, or if the extension holds a kernel that no call launched.
Needs a GPU, compute-sanitizer and cuobjdump on PATH, and a build with -DSDPA_EXT_SANITIZE=ON.
"""

import argparse
import ctypes
import dataclasses
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.nn.attention.flex_attention import create_block_mask

import forced_rows
import sdpa_ext
from cases import BF16, FP16, FP32, Case, Mask
from pages import paginate
from sdpa_ext import _C
from sdpa_ext._C import _testing

# Each tool, and roughly what it costs.
TOOLS = {"memcheck": 1, "racecheck": 5, "synccheck": 1, "initcheck": 1}
EFFICIENT_DIMS = (32, 64, 96, 128, 192, 256, 320, 384, 512)
SMALL_SHARED_MEMORY = 99 * 1024


@dataclasses.dataclass(frozen=True)
class Call:
    backend: str
    case: Case
    multiprocessors: int = 0  # Few make each block of a persistent kernel take several tiles.
    shared_memory: int = 0
    lengths: tuple[int, ...] | None = None  # Of a ragged batch.
    deterministic: bool = False
    second: bool = False  # It differentiates the backward, which runs the kernels with tangents.
    page_size: int = 0
    cached_keys: int = 700  # By which a paged sequence's keys outnumber its queries.
    batch_invariant: bool = False
    mods: bool = False
    extra_passes: bool = False
    forced: forced_rows.Forced | None = None  # Otherwise the usual rows run.

    def __str__(self):
        limits = f" sm{self.multiprocessors} smem{self.shared_memory}"
        kinds = {"ragged": self.lengths, "paged": self.page_size, "invariant": self.batch_invariant}
        kinds |= {"deterministic": self.deterministic, "second": self.second, "mods": self.mods}
        kinds |= {"passes": self.extra_passes}
        named = "".join(f" {kind}" for kind, is_so in kinds.items() if is_so)
        return f"{self.backend} {self.case}{limits}{named} {self.forced or ''}".rstrip()


def calls_for_forced_rows():
    """Several work tiles for each block, of which some end early."""
    for forced in forced_rows.every_row():
        case = forced.case(queries=forced.row.all_settings.get("queries", 32) + 70, keys=170)
        yield Call(forced.backend, case, multiprocessors=2, forced=forced)


def calls_for_packed_rows():
    """Prefill beside decoding, with split keys; and a mask whose padding moves the tiles."""
    for key in forced_rows.packed_keys():
        if key.variant == "packed_general" and key.head_dim > 256:  # For dense batches alone.
            wide = Case(head_dim=key.head_dim, batch=1, queries=150, keys=130, causal=True)
            yield from (Call("flash", wide.but(dtype=dtype), 2) for dtype in (BF16, FP16))
            continue
        general = key.variant.endswith("general")
        # With fewer rows or keys than the first, the decoding kernel would run.
        lengths, cached_keys = ((11, 0, 1), 1400) if key.traits else ((70, 0, 1), 700)
        pages = {"lengths": lengths, "page_size": 16, "cached_keys": cached_keys}
        for dtype in (BF16, FP16):
            case = Case(dtype, key.head_dim, heads=3, kv_heads=1, value_dim=key.value_dim)
            case = case.but(causal=True, lower_right=True, sinks=True, alibi=general)
            yield Call("flash", case, 4, batch_invariant=key.variant == "invariant", **pages)
            if general:
                masked = case.but(queries=30, mask=Mask("bool", "left_padded", "B1LS"))
                yield Call("flash", masked, 2, batch_invariant=True)


def calls_for_efficient_shapes():
    plain = Case(batch=1, queries=150, keys=200, causal=True)
    biased = plain.but(mask=Mask("bias", "random", "11LS", gradient=True))
    for dtype in (BF16, FP16, FP32):
        for head_dim in EFFICIENT_DIMS:
            for case in (plain, biased.but(softcap=5.0, alibi=True, dropout=0.1)):
                case = case.but(dtype=dtype, head_dim=head_dim)
                yield Call("efficient", case)
                if head_dim >= 128 or (dtype, head_dim) == (FP32, 64):
                    yield Call("efficient", case, shared_memory=SMALL_SHARED_MEMORY)
            case = plain.but(dtype=dtype, head_dim=head_dim, lower_right=True)
            for limit in (0, SMALL_SHARED_MEMORY) if head_dim >= 128 else (0,):
                yield Call("efficient", case, shared_memory=limit, lengths=(70, 1), page_size=5)
    for dtype in (BF16, FP32):  # The pass for dQ adds dS to copies, or to the gradient itself.
        yield Call("efficient", biased.but(dtype=dtype, head_dim=320))
    yield Call("efficient", plain.but(dtype=FP32, head_dim=192, mask=Mask(gradient=True)))
    for head_dim in (192, 256, 320, 384, 512):  # That pass reads the dS of the other.
        for case in (plain.but(causal=False), biased):
            yield Call("flash", case.but(dtype=FP32, head_dim=head_dim), extra_passes=True)


def calls_for_decoding():
    step = Case(queries=1, keys=2100, heads=4, kv_heads=1)
    padded = step.but(mask=Mask("bool", "padding", "B11S"), queries=5, softcap=5.0, sinks=True)
    for dtype in (BF16, FP16, FP32):
        for head_dim in (64, 128, 256):
            for case in (step, step.but(keys=70, queries=16), padded):
                yield Call("efficient", case.but(dtype=dtype, head_dim=head_dim))
            case = step.but(dtype=dtype, head_dim=head_dim)
            yield Call("efficient", case, lengths=(2, 0, 1), page_size=5)


def calls_for_passes_around_the_kernels():
    """Mask scans and copies, each route of the mask's gradient, splits and ragged batches."""
    skippable = Case(batch=1, heads=8, queries=640, keys=640)
    cases = [
        *(skippable.but(mask=Mask(form, "documents", "11LS")) for form in ("bool", "inf", "min")),
        skippable.but(mask=Mask("min", "documents", "11LS", float32=True)),
        skippable.but(mask=Mask("bool", "padding", "B11S"), batch=2),
        *(Case(mask=Mask(shape=shape, gradient=True)) for shape in ("BHLS", "B11S")),
        Case(mask=Mask(shape="1HLS", gradient=True), keys=43),
        Case(mask=Mask(shape="1HLS", gradient=True, float32=True), keys=43),
        Case(mask=Mask(shape="111S", gradient=True, float32=True)),
        *(Case(mask=Mask(form, "random"), keys=131, softcap=5.0) for form in ("bool", "bias")),
        Case(mask=Mask(float32=True, layout="columns")),
        Case(batch=1, heads=4, kv_heads=1, head_dim=40, queries=600, keys=77),
        Case(queries=300, keys=61, mask=Mask("bool", "empty_rows", "B1LS")),
        Case(head_dim=32, batch=9, queries=49, keys=49, mask=Mask(shape="1HLS", gradient=True)),
        Case(window=(70, 0), lower_right=True, key_lengths=(130, 0), sinks=True),
    ]
    for backend, dtypes in (("flash", (BF16, FP16, FP32)), ("efficient", (BF16, FP32))):
        for dtype in dtypes:
            yield from (Call(backend, case.but(dtype=dtype)) for case in cases)
            yield Call(backend, Case(dtype, causal=True), lengths=(130, 0, 19, 200))
    for dtype in (BF16, FP16, FP32):
        split = Case(dtype, batch=1, queries=100, keys=2500, sinks=True)
        yield Call("flash", split)
        yield Call("flash", split.but(mask=Mask("bool", "padding", "B11S"), dropout=0.1))
        yield Call("flash", Case(dtype, batch=1), lengths=(1100, 0, 19))
    shared = Case(batch=12, heads=1, mask=Mask("bias", "blocks", "1HLS", gradient=True))
    for dtype, multiprocessors in (BF16, 1), (FP16, 8):  # The bias's own pass, whole and split.
        for head_dim in (32, 64):
            case = shared.but(dtype=dtype, head_dim=head_dim)
            yield Call("flash", case, multiprocessors, deterministic=True)
    for head_dim in (20, 64, 128):  # The keys are split beside the kernel that reads them.
        yield Call("flash", Case(FP32, head_dim, heads=4, queries=130, keys=130), 2)
    # Blocks share a long band of the mask, and a finite fill needs a bound on the scores.
    band = Case(batch=1, heads=1, queries=100, keys=3200)
    for float32 in (False, True):
        yield Call("flash", band.but(mask=Mask("min", "padding", "11LS", float32=float32)))
    for dtype in (FP16, BF16, FP32):
        large = Case(dtype, batch=1, heads=16, head_dim=256, queries=1408, keys=1408)
        yield Call("flash", large.but(mask=Mask("min", "documents", "11LS")))


def calls_that_take_turns():
    """At dQ's accumulator, by TMA and from registers, and at those of split tiles of keys."""
    capped = Case(queries=300, keys=424, softcap=5.0)
    for case in (
        capped,
        capped.but(head_dim=256),
        capped.but(head_dim=128, mask=Mask("bool", "blocks")),
        capped.but(mask=Mask(shape="1HLS", gradient=True)),
    ):
        yield Call("flash", case, 3, deterministic=True)
    yield Call(
        "flash", Case(batch=1, heads=4, kv_heads=1, queries=900, keys=77), deterministic=True
    )


def calls_with_tangents():
    """One for each row of plan/tangent_plan.h, and each way in which a gradient leaves."""
    plain = Case(kv_heads=1, queries=150, keys=200, causal=True)
    masks = Mask(gradient=True), Mask("bias", "random", "1HLS", float32=True, gradient=True)
    cases = [
        *(plain.but(head_dim=dim) for dim in (64, 72, 128)),
        *(plain.but(head_dim=dim, mask=mask) for dim in (64, 128) for mask in masks),
        plain.but(dtype=FP16, mask=Mask(shape="B11S", gradient=True), key_lengths=(130, 0)),
        plain.but(dtype=FP16, mask=Mask("bool", "random"), queries=148, keys=131, alibi=True),
        plain.but(head_dim=128, mask=Mask("bool", "random", "11LS")),
    ]
    yield from (Call("flash", case, multiprocessors=2, second=True) for case in cases)
    yield Call("flash", plain, multiprocessors=2, lengths=(130, 0, 19, 200), second=True)
    for dtype in (BF16, FP16):  # Several blocks share each tile of keys.
        yield Call("flash", Case(dtype, batch=1, kv_heads=1, queries=900, keys=77), second=True)


def calls_with_mods():
    for dtype in (BF16, FP32):
        yield Call("auto", Case(dtype, queries=333, keys=424), multiprocessors=2, mods=True)


def all_calls():
    groups = (
        calls_for_forced_rows(),
        calls_for_packed_rows(),
        calls_for_efficient_shapes(),
        calls_for_decoding(),
        calls_for_passes_around_the_kernels(),
        calls_that_take_turns(),
        calls_with_tangents(),
        calls_with_mods(),
    )
    return list(dict.fromkeys(call for group in groups for call in group))


def noise(like):
    return torch.randn(like.shape, dtype=like.dtype).cuda()


def to_gpu(name, tensor):
    """A mask's memory is rounded up to 16 bytes, since memcheck counts all of a short cp.async."""
    if name != "attn_mask":
        return tensor.cuda()
    spare = -tensor.nbytes % 16 // tensor.element_size()
    memory = torch.zeros(tensor.numel() + spare, dtype=tensor.dtype).cuda()
    return memory.as_strided(tensor.shape, torch.empty_like(tensor).stride()).copy_(tensor).detach()


def arguments_on_the_cpu(call):
    if call.page_size:
        keys = [length + call.cached_keys for length in call.lengths]
        return paginate(call.case.ragged_arguments("cpu", call.lengths, keys), call.page_size)
    if call.lengths:
        return call.case.ragged_arguments("cpu", call.lengths, call.lengths)
    return call.case.arguments("cpu")


def attend_with_mods(query, key, value, **_):
    def is_near(batch, head, i, j):
        return (j <= i) & (i - j < 300)

    def add_distance(score, batch, head, i, j):
        return score + (j - i) / 64

    blocks = create_block_mask(is_near, None, None, query.size(2), key.size(2), device="cpu")
    return sdpa_ext.flex_attention(query, key, value, add_distance, blocks.to(query.device))


def run(call):
    """Inputs are made, and results read, on the CPU, which leaves the tools only our kernels."""
    learns = not (call.page_size or call.batch_invariant)
    learns &= call.forced is None or call.forced.direction == "backward"
    arguments = {
        name: to_gpu(name, x.detach()).requires_grad_(
            learns and x.requires_grad and name != "sinks"
        )
        if torch.is_tensor(x)
        else x
        for name, x in arguments_on_the_cpu(call).items()
    }
    if call.case.head_dim > 512:
        arguments["value"] = arguments["key"][..., : call.case.value_dim]
    leaves = [x for x in arguments.values() if torch.is_tensor(x) and x.requires_grad]
    _testing.limit_hardware(call.multiprocessors, call.shared_memory)
    _testing.force_rows(**call.forced.indices if call.forced else {})
    _testing.force_extra_passes(call.extra_passes)
    torch.use_deterministic_algorithms(call.deterministic)
    attend = sdpa_ext.varlen_attention if call.lengths else sdpa_ext.attention
    if call.mods:
        attend = attend_with_mods
    with sdpa_ext.sdpa_kernel(batch_invariant=call.batch_invariant):
        out = attend(**arguments, backend=call.backend)
    gradients = ()
    if learns:
        gradients = torch.autograd.grad(out, leaves, noise(out), create_graph=call.second)
    if call.second:
        gradients = torch.autograd.grad(gradients, leaves, [noise(x) for x in leaves])
    if not all(result.detach().cpu().isfinite().all() for result in (out, *gradients)):
        sys.exit(f"a result of {call} is not finite")


def demangled(symbol):
    """As the profiler spells it."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    return (demangle(symbol.encode(), None, None, None) or symbol.encode()).decode()


def check_coverage(calls):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            run(call)
    launched = {event.name for event in profile.events()}
    listing = subprocess.check_output(
        ["cuobjdump", "--dump-resource-usage", _C.__file__], text=True
    )
    compiled = set(re.findall(r"Function (\S+):", listing))
    missed = sorted(demangled(name) for name in compiled if not {name, demangled(name)} & launched)
    print(*(f"not reached: {name}" for name in missed), sep="\n")
    print(f"{len(calls)} calls reach {len(compiled) - len(missed)} of {len(compiled)} kernels")
    return 1 if missed or not compiled else 0


def command_for(tool, shard, shards, match):
    worker = [sys.executable, __file__, "--match", match, "--worker", tool, str(shard), str(shards)]
    if tool == "coverage":
        return worker
    options = ["--tool", tool, "--error-exitcode", "1", "--show-backtrace", "no"]
    if tool == "initcheck":  # It does not see what TMA stores. The other tools' runs check results.
        options += ["--check-api-memory-access", "no"]
    if tool == "memcheck":  # PyTorch probes the driver with calls that it expects to fail.
        options += ["--report-api-errors", "no"]
    if tool != "initcheck":  # That one must see every kernel that writes.
        options += ["--kernel-name", "kns=sdpa_ext"]
    return ["compute-sanitizer", *options, *worker]


def run_tools(options):
    """One process for each tool and shard, all at once."""
    cost = sum(TOOLS[tool] for tool in options.tools)
    shards = {tool: max(options.jobs * TOOLS[tool] // cost, 1) for tool in options.tools}
    shards["coverage"] = 0 if options.match else 1
    jobs = [(tool, shard) for tool, count in shards.items() for shard in range(count)]
    # Without the caching allocator each tensor is an allocation, whose bounds the tools know.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    options.logs.mkdir(parents=True, exist_ok=True)
    processes = {}
    for tool, shard in jobs:
        path = options.logs / f"{tool}-{shard}.log"
        command = command_for(tool, shard, shards[tool], options.match)
        with path.open("w") as log:
            processes[path] = subprocess.Popen(
                ["timeout", "--kill-after=2", str(options.timeout), *command],
                env=environment,
                stdout=log,
                stderr=log,
            )

    start, failed = time.monotonic(), False
    for path, process in processes.items():
        failed |= process.wait() != 0
        lines = path.read_text().splitlines()
        print(f"{path.stem} ({time.monotonic() - start:.0f} s): {' '.join(lines[-1:])}", flush=True)
        if process.returncode != 0:
            print(f"  FAILED with status {process.returncode}; see {path}", flush=True)
    return int(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16), help="processes")
    parser.add_argument("--timeout", type=int, default=1800, help="seconds for each process")
    parser.add_argument("--match", default="", help="only calls whose name has this pattern")
    parser.add_argument("--logs", type=Path, default=Path("build/sanitizer"), help="a folder")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.worker:
        for program in ("compute-sanitizer", "cuobjdump"):
            if shutil.which(program) is None:
                parser.error(f"{program} is not on PATH; it comes with the CUDA toolkit")
        return run_tools(options)

    tool, shard, shards = options.worker
    calls = [call for call in all_calls() if re.search(options.match, str(call))]
    torch.autograd.set_multithreading_enabled(False)  # Or a slow free can outlive the interpreter.
    _testing.poison_allocations(tool != "initcheck")  # An element that is not written stays NaN.
    _testing.keep_family(True)
    _testing.force_usual_rows(True)
    if tool == "coverage":
        return check_coverage(calls)
    for call in calls[int(shard) :: int(shards)]:
        print(call, flush=True)
        run(call)
    return 0


if __name__ == "__main__":
    sys.exit(main())
