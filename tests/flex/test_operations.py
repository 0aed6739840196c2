"""Each operation that a mod may use, against PyTorch's own, in both readers of the mod program.

The source for the CUDA kernels is compiled for the host here, and called on a grid of positions.
"""

import ctypes
import functools
import math
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sdpa_ext.flex.tracing import Trace

SHAPE = 2, 3, 19, 23
NAMES = {"torch": torch, "F": F, "math": math, "np": np}

# Of the score s, the positions b, h, q and k, the distance d = q - k, and captured tensors. The
# scores include whole numbers and halves, where functions have corners. Those of clamp lie
# elsewhere, because releases of PyTorch disagree on its derivative there.
EXPRESSIONS = """
s + d * 0.5 - h; 2 - s; 3 / (s * s + 1); -s / 7; +s / (q + 1); torch.add(s, q, alpha=0.5)
torch.sub(s, k, alpha=2); torch.rsub(s, 1); s * np.float32(1.5) + np.int64(2) * q; s.mul(2).div(3)
d // 4; d // -4; d % 5; d % -5; d // 1; 100 // (k + 1); d % (h - 5); d // (b - 1).clamp(max=-1)
torch.div(d, 4, rounding_mode="trunc"); torch.div(d, 4, rounding_mode="floor"); torch.fmod(d, 4)
s // 0.75; s % 0.75; s % -1.5; torch.fmod(s, 1.5); torch.div(s, 0.75, rounding_mode="trunc")
(q * 1103515245 + k * 12345) % 97; (d * 3000000000) // 7000000001; (q << 40 >> 38) + (1 << h)
(d * 113025455) // 7 % 1000; (c.long[q] - k) // 3 % 100; c.long[k] % 1000; (q * 93368854) % 97
d & 6; d | 9; d ^ k; ~d; d >> 1; d << 3; (q > k) & (k > 2) | (h == 1); (q > k) ^ (b != 0); ~(q <= k)
torch.logical_and(d, k); torch.logical_or(d > 0, s > 0); torch.logical_not(d); (q > k) + (k > 3)
torch.logical_xor(d, h); (q > k) * s; (q > k) == (k > 5); (q >= k) & True; (s < 0.5).float(); 3 < q
abs(s); abs(d); s.sign(); d.sign(); s.floor(); s.ceil(); s.round(); s.trunc(); s.frac(); s.long()
s.clamp(-1.1, 0.6); s.clamp(min=0.1); s.clamp_max(h + 0.1); s.clip(max=0.9); d.clamp(-3, 5)
torch.maximum(s, d); torch.minimum(s, c.real[h, 0]); torch.max(q, k); torch.min(s, -s)
d.clamp(min=0.5); d.clamp(min=-2**63)
torch.where(d > 0, s, 0.25); s.where(s > 0, d); s.masked_fill(d < 0, 3); torch.where(d > 0, 1, 2)
c.scalar.where(d > 0, s); torch.lerp(s, s * s, 0.25); s * s.detach(); torch.hypot(s, s + 1)
s ** 2; s ** 3; s ** 4; d ** 2; d ** 5; 2 ** h; 2 ** s; 0.99 ** abs(d); (abs(s) + 1) ** -1.5
(abs(s) + 1) ** c.scalar; (s * s + 1).sqrt(); (s * s + 1).rsqrt(); (q + 1).reciprocal(); s.square()
s.exp(); s.exp2(); s.expm1(); (s * s + 1).log(); (q + 1 + abs(s)).log2(); (k + 1).log10()
(s * s).log1p(); s.tanh(); 5000 * (s / 5000).tanh(); s.sigmoid(); s.erf(); s.atan(); s.sinh()
s.cosh(); s.sin(); (s + 50 * d).cos(); (s / 4).tan(); torch.logaddexp(s, s / 2)
F.relu(s); F.relu6(3 * s); F.leaky_relu(s, 0.1); F.elu(s); F.gelu(s); F.gelu(s, approximate="tanh")
F.silu(s); F.mish(s); F.softplus(s); F.softplus(s, 2, 3); F.logsigmoid(s); F.hardtanh(s)
(1 / d).isinf(); (d / d).isnan(); (1 / d).isfinite(); (q / 7).int(); (k / 3.0).floor()
(q * 20).to(torch.uint8); (d * 20).to(torch.int8); (d * 5000).short(); (q * 2**28).int() // 2**20
d.bool(); d.to(s.dtype) / 2; q.type_as(s); s.to(s.device); s + s.new_ones(())
(k / 2).to(int); k.to(bool) * s; (s * 2).to("cpu", dtype=int); k.to(float) / 2; s.to(k, copy=True)
torch.rsub(s, other=k); torch.rsub(input=s, other=k); c.scalar.where(condition=d > 0, other=s)
torch.div(k * 0.1, 0.1, rounding_mode="trunc"); d // math.inf; d // -math.inf; s // -0.75
((k + 1) // 0.0).isinf()
k.float(memory_format=torch.preserve_format); d.clamp_(min=0)
s * s.is_floating_point() + k.is_floating_point(); (s * 2).add_(k).mul_(s).masked_fill_(d < 0, 1)
torch.special.expit(s); F.softsign(s); torch.full_like(d, 2.5)
s + torch.zeros_like(s); s + torch.tensor(1.5); s * c.scalar; c.scalar - s; c.scalar / (q + 1)
c.scalar ** h; c.long[1] // (q + 1) % 50; c.long[2] < d; c.flag[3] & (q > k); c.one * s
c.byte[q] + c.byte[k]; c.byte[q] - k; ~c.byte[k]; c.char[q] * c.char[k]; c.short[d]; c.flag[k]
(c.int[q] + c.int[k]) // 2**20; c.half[k] * s; c.brain[d] * s; c.double[q] * s; c.eight[k].float()
c.real[h, d] * c.real[-1, q] + s; c.real.T[k, h].exp(); (c.real * 2)[h, c.int[k] % 23]
c.strided[q, b] * s; F.embedding(q, c.strided)[..., 1]; c.cube[b, h, -k] * torch.tanh(s)
"""
EXPRESSIONS = [each for line in EXPRESSIONS.strip().splitlines() for each in line.split("; ")]

DRIVER = """
extern "C" void run_NUMBER(const int64_t* words, const float* s, const float* grad, float* score,
                           float* derivative, bool* visible) {
  UserMod mod;
  memcpy(mod.words, words, sizeof(mod.words));
  for (int i = 0; i < 2 * 3 * 19 * 23; ++i) {
    const int b = i / 23 / 19 / 3, h = i / 23 / 19 % 3, q = i / 23 % 19, k = i % 23;
    score[i] = mod.score(s[i], b, h, q, k);
    derivative[i] = mod.derivative(s[i], b, h, q, k);
    visible[i] = mod.visible(b, h, q, k);
    mod.captured_gradients(s[i], grad[i], b, h, q, k, [](float* sum, float x) { *sum += x; });
    // A tile's padding, where the loads must stay inside their tensors.
    volatile float padding = mod.score(s[i], b, h, q + (i << 17), k + (i << 18));
  }
}
"""


@functools.cache
def captured():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(dtype).requires_grad_()

    def integers(dtype):
        limits = torch.iinfo(dtype)
        return torch.randint(limits.min // 2, limits.max, (23,), generator=generator, dtype=dtype)

    return SimpleNamespace(
        scalar=torch.tensor(0.75, requires_grad=True),
        one=normal(1, 1),
        real=normal(3, 23),
        cube=normal(2, 3, 23),
        strided=normal(4, 19).detach().T[:, ::2].requires_grad_(),
        half=normal(23, dtype=torch.float16),
        brain=normal(23, dtype=torch.bfloat16),
        double=normal(23, dtype=torch.float64),
        eight=normal(23).detach().to(torch.float8_e5m2),
        flag=normal(23) > 0,
        byte=integers(torch.uint8),
        char=integers(torch.int8),
        short=integers(torch.int16),
        int=integers(torch.int32),
        long=integers(torch.int64),
    )


@functools.cache
def scores():
    noise = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(1))
    return torch.where(noise[1] > 1, (noise[0] * 2).round() / 2, noise[0]), noise[1]


def score_mod(text, c):
    return lambda s, b, h, q, k: eval(text, NAMES | locals() | {"c": c, "d": q - k})


def mask_mod(b, h, q, k):
    return (q - k) % 3 != h + b


def positions():
    return [torch.arange(size).view(-1, *[1] * (3 - dim)) for dim, size in enumerate(SHAPE)]


@functools.cache
def expected(text):
    """PyTorch's score, its derivative, and the gradients of the captured tensors by name."""
    c = {
        name: x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for name, x in vars(captured()).items()
    }
    leaves = {name: x for name, x in c.items() if x.requires_grad}
    s = scores()[0].double().requires_grad_()
    score = score_mod(text, SimpleNamespace(**c))(s, *positions()).double() + 0 * s
    if "//" in text or "rounding_mode" in text:  # Of these steps PyTorch gives no derivative.
        score = score.detach() + 0 * s
    (derivative,) = torch.autograd.grad(score.sum(), s, retain_graph=True)
    gradients = torch.autograd.grad(score, [*leaves.values()], scores()[1], allow_unused=True)
    return score.detach(), derivative, dict(zip(leaves, gradients, strict=True))


def arguments_of(trace):
    return trace.program, trace.captured, trace.integers, trace.reals


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_the_portable_reading(text):
    trace = Trace(score_mod(text, captured()), mask_mod, scores()[0])
    score, visible = torch.ops.sdpa_ext._apply_mod(scores()[0].double(), *arguments_of(trace))
    torch.testing.assert_close(score, expected(text)[0], rtol=1e-6, atol=1e-6)
    assert torch.equal(visible, mask_mod(*positions()))


@pytest.fixture(scope="module")
def emitted(tmp_path_factory):
    """For each expression and precision: its function, its words, and what they point to."""
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:
        pytest.skip(f"needs the C++ compiler {compiler}")
    header = Path(__file__).parents[2] / "csrc/device/score/mod_operations.cuh"
    source = "#include <math.h>\n#include <stdint.h>\n#include <string.h>\n"
    source += f'#define SDPA_DEVICE inline\n#include "{header}"\n'
    numbers, calls = {}, {}
    for text in EXPRESSIONS:
        for dtype in (torch.float32, torch.bfloat16):
            query, key = (torch.empty(*SHAPE[:2], rows, 8, dtype=dtype) for rows in SHAPE[2:])
            trace = Trace(score_mod(text, captured()), mask_mod, query)
            learned = [index for index, x in enumerate(trace.captured) if x.requires_grad]
            code, words, gradients = torch.ops.sdpa_ext._emit_mod(
                query, key, key, *arguments_of(trace), [], 0, 0, None, "flash", learned
            )
            if code not in numbers:
                number = numbers[code] = str(len(numbers))
                source += f"namespace m{number} {{\n{code}{DRIVER.replace('NUMBER', number)}}}\n"
            pairs = zip([trace.captured[index] for index in learned], gradients, strict=True)
            calls[text, dtype] = numbers[code], torch.tensor(words), list(pairs), trace

    library = tmp_path_factory.mktemp("mods") / "mods.so"
    command = [compiler, "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    process = subprocess.run(command, input=source, text=True, capture_output=True)
    assert process.returncode == 0, process.stderr[:5000]
    return ctypes.CDLL(str(library)), calls


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_the_emitted_source(emitted, text):
    library, calls = emitted
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 5e-5)):
        number, words, gradients, _ = calls[text, dtype]
        results = torch.empty(SHAPE), torch.empty(SHAPE), torch.empty(SHAPE, dtype=torch.bool)
        pointers = (ctypes.c_void_p(x.data_ptr()) for x in (words, *scores(), *results))
        library[f"run_{number}"](*pointers)

        tolerance *= 10 if "50 * d" in text else 1  # That sum's rounding moves the angle.
        close = functools.partial(torch.testing.assert_close, check_dtype=False, rtol=tolerance)
        score, derivative, by_name = expected(text)
        close(results[0], score, atol=tolerance)
        close(results[1], derivative, atol=tolerance)
        assert torch.equal(results[2], mask_mod(*positions()))
        for name, gradient in by_name.items():
            leaf = getattr(captured(), name)
            if gradient is not None:
                views, sums = zip(*gradients, strict=True)
                (total,) = torch.autograd.grad(views, leaf, sums, retain_graph=True)
                rounding = torch.finfo(leaf.dtype).eps + tolerance
                close(total, gradient, rtol=rounding, atol=tolerance * gradient.abs().max().item())
