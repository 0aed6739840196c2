"""Training steps of whole models, in eager mode, with and without `sdpa_ext.enable()`.

The models know nothing of sdpa_ext: they call F.scaled_dot_product_attention or flex_attention.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks import contenders, timing
from benchmarks.inputs import fill_mask, mask_rule
from benchmarks.results import OURS, Measurement
from benchmarks.runner import Settings, describe_error, fill_in_times
from sdpa_ext._measure import peak_mebibytes, relative_error

# Both sides round to bfloat16 in every layer, so they agree to a few parts in a hundred.
AGREEMENT = 0.05
VOCABULARY = 32000

Mask = Tensor | BlockMask | None


@cache
def compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)


class Attention(nn.Module):
    """Projects (batch, length, width) to heads, attends, and joins the heads again."""

    def __init__(self, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head_counts = [heads, kv_heads, kv_heads]
        self.head_dim = width // heads
        self.project = nn.Linear(width, sum(self.head_counts) * self.head_dim, bias=False)

    def forward(self, x: Tensor, mask: Mask, angles: Tensor | None = None) -> Tensor:
        packed = self.project(x).unflatten(-1, (-1, self.head_dim))
        query, key, value = (part.transpose(1, 2) for part in packed.split(self.head_counts, 2))
        if angles is not None:
            query, key = rotate(query, angles), rotate(key, angles)
        grouped = self.head_counts[0] != self.head_counts[1]
        if isinstance(mask, BlockMask):
            out = compiled_flex()(query, key, value, block_mask=mask, enable_gqa=grouped)
        else:
            out = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped)
        return out.transpose(1, 2).flatten(2)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Layer(nn.Module):
    """A pre-norm transformer layer with a gated feed-forward part, as in T5 1.1 and Llama."""

    def __init__(
        self, width: int, heads: int, kv_heads: int, hidden: int, norm: type[nn.Module] = nn.RMSNorm
    ) -> None:
        super().__init__()
        self.attention_norm, self.feed_forward_norm = norm(width), norm(width)
        self.attention = Attention(width, heads, kv_heads)
        self.output = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, mask: Mask, angles: Tensor | None = None) -> Tensor:
        x = x + self.output(self.attention(self.attention_norm(x), mask, angles))
        gate, hidden = self.up(self.feed_forward_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * hidden)


class TriangleAttention(nn.Module):
    """AlphaFold's attention around the starting node, then the ending node, of a pair matrix."""

    def __init__(self, length: int, width: int = 128, heads: int = 4) -> None:
        super().__init__()
        self.pairs = nn.Parameter(torch.randn(length, length, width))
        self.nodes = nn.ModuleList(
            nn.ModuleDict(
                {
                    "norm": nn.LayerNorm(width),
                    "bias": nn.Linear(width, heads, bias=False),
                    "attention": Attention(width, heads, heads),
                    "gate": nn.Linear(width, width),
                    "output": nn.Linear(width, width),
                }
            )
            for _ in range(2)
        )

    def forward(self) -> Tensor:
        pairs: Tensor = self.pairs
        for node in self.nodes:
            assert isinstance(node, nn.ModuleDict)
            x = node["norm"](pairs)
            bias = node["bias"](x).permute(2, 0, 1).contiguous().unsqueeze(0)
            update = node["attention"](x, bias) * node["gate"](x).sigmoid()
            pairs = (pairs + node["output"](update)).transpose(0, 1)
        return pairs.square().mean()


class T5Encoder(nn.Module):
    """T5-base's encoder: every layer adds one learned bias, bucketed by relative position."""

    def __init__(self, length: int, layers: int = 12, width: int = 768, batch: int = 16) -> None:
        super().__init__()
        heads = width // 64
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.bucket_bias = nn.Parameter(torch.randn(heads, 32))
        self.layers = nn.ModuleList(
            Layer(width, heads, heads, width * 8 // 3) for _ in range(layers)
        )
        self.tokens = torch.randint(VOCABULARY, (batch, length))
        # In each direction, eight buckets of one position and eight that widen up to 128.
        offset = torch.arange(1 - length, length)
        distance = offset.abs()
        far = (8 + 8 * (distance.clamp(min=8) / 8).log() / math.log(16)).long().clamp(max=15)
        self.bucket_of_offset = distance.where(distance < 8, far) + 16 * (offset > 0)

    def forward(self) -> Tensor:
        by_offset = self.bucket_bias[:, self.bucket_of_offset]
        bias = by_offset.unfold(1, self.tokens.shape[1], 1).flip(1).contiguous().unsqueeze(0)
        x = self.embedding(self.tokens)
        for layer in self.layers:
            x = layer(x, bias)
        return x.square().mean()


class PackedLlama(nn.Module):
    """A Llama decoder with grouped queries, on eight documents packed into one sequence."""

    def __init__(self, length: int, layers: int = 8, width: int = 2048, flex: bool = False) -> None:
        super().__init__()
        heads = width // 128
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(
            Layer(width, heads, max(heads // 4, 1), width * 11 // 4) for _ in range(layers)
        )
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.tokens = torch.randint(VOCABULARY, (1, length + 1))
        sizes = (1, length, length, self.tokens.device)
        rule = mask_rule("documents", *sizes)
        self.mask = (
            create_block_mask(rule, 1, None, *sizes[1:]) if flex else fill_mask(rule, *sizes)
        )
        self.angles = torch.outer(torch.arange(length), 10000 ** -(torch.arange(64) / 64))

    def forward(self) -> Tensor:
        x = self.embedding(self.tokens[:, :-1])
        for layer in self.layers:
            x = layer(x, self.mask, self.angles)
        return F.cross_entropy(self.head(self.norm(x))[0], self.tokens[0, 1:])


class UnfusedNorm(nn.RMSNorm):
    """Its tangent has its dtype. The fused kernel's is made from float32 statistics."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight


class FewStepDiffusion(nn.Module):
    """A diffusion transformer whose target holds its own JVP, as in MeanFlow."""

    def __init__(self, length: int, layers: int = 12, width: int = 768, batch: int = 4) -> None:
        super().__init__()
        heads = width // 64
        self.layers = nn.ModuleList(
            Layer(width, heads, heads, width * 8 // 3, UnfusedNorm) for _ in range(layers)
        )
        self.noisy, self.velocity = (nn.Buffer(torch.randn(batch, length, width)) for _ in range(2))

    def forward(self) -> Tensor:
        def network(x: Tensor) -> Tensor:
            for layer in self.layers:
                x = layer(x, None)
            return x

        out, tangent, *_ = torch.func.jvp(network, (self.noisy,), (self.velocity,))
        return F.mse_loss(out, (self.velocity - tangent / 2).detach())


@dataclass(frozen=True)
class ModelCase:
    name: str
    build: Callable[[], nn.Module]
    build_tiny: Callable[[], nn.Module]
    description: str
    peer: str = "default"

    def describe(self) -> str:
        return self.description

    def tiny(self) -> "ModelCase":
        return replace(self, build=self.build_tiny, description="tiny")


MODELS = [
    ModelCase(
        "triangle-block",
        partial(TriangleAttention, 384),
        partial(TriangleAttention, 12),
        "384 residues, 4 heads of 32, bfloat16",
    ),
    ModelCase(
        "t5-encoder",
        partial(T5Encoder, 1024),
        partial(T5Encoder, 20, layers=1, width=64, batch=2),
        "12 layers, 768 wide, 16 x 1,024 tokens, bfloat16",
    ),
    ModelCase(
        "packed-llama",
        partial(PackedLlama, 8192),
        partial(PackedLlama, 20, layers=1, width=256),
        "8 layers, 2,048 wide, 8,192 tokens in 8 documents, bfloat16",
    ),
    ModelCase(
        "flex-llama",
        partial(PackedLlama, 8192, flex=True),
        partial(PackedLlama, 20, layers=1, width=256, flex=True),
        "packed-llama, with compiled FlexAttention and a block mask",
    ),
    ModelCase(
        "few-step-diffusion",
        partial(FewStepDiffusion, 1024),
        partial(FewStepDiffusion, 20, layers=1, width=64),
        "12 layers, 768 wide, 4 x 1,024 tokens, bfloat16, with a JVP",
        peer="math",  # PyTorch's fused kernels have no forward mode.
    ),
]


def measure_model(case: ModelCase, settings: Settings) -> dict[str, Measurement]:
    """A step is forward and backward. The error is that of all gradients against stock's."""
    torch.manual_seed(0)
    with settings.device:
        model = case.build().to(torch.bfloat16)

    def step() -> tuple[Tensor, ...]:
        return torch.autograd.grad(model(), list(model.parameters()))

    measurements, timers, gradients = {}, {}, {}
    for name in (case.peer, OURS):
        scope = partial(contenders.scope, name, settings.backend)
        try:
            with scope():
                gradients[name] = torch.cat([gradient.flatten() for gradient in step()])
                measurements[name] = Measurement(
                    peak_mebibytes=peak_mebibytes(step, settings.device)
                )
            timers[name, "step"] = timing.wall_timer(step, scope, settings.device, samples=3)
        except Exception as error:
            measurements[name] = Measurement(failure=describe_error(error))
    if len(gradients) == 2:
        difference = relative_error(gradients[OURS], gradients[case.peer])
        measurements[OURS].errors = {"gradients": difference}
        if difference > AGREEMENT:
            measurements[OURS].failure = f"wrong: gradients differ from stock's by {difference:.1e}"
    fill_in_times(measurements, timers, settings.rounds)
    return measurements
