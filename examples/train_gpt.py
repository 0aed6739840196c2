"""Trains a small GPT on the Python standard library's source, twice from the same start: on stock
PyTorch, then after `sdpa_ext.enable()`. Prints both loss curves and both speeds, and exits with 1
if the curves part.
"""

import argparse
import sys
import sysconfig
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sdpa_ext

HEAD_DIM = 64
UNTIMED_STEPS = 5
CURVE_POINTS = 10
AGREEMENT = 0.03  # Rounding differs, and training amplifies the difference.
DEFAULTS = {
    "cuda": {"steps": 100, "batch": 8, "context": 4096, "layers": 4, "width": 384},
    "cpu": {"steps": 60, "batch": 4, "context": 256, "layers": 2, "width": 128},
}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        query, key, value = self.to_qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        cos, sin = (part.to(query.dtype) for part in rotation)
        query, key = (t * cos + t.flip(-1) * sin for t in (query, key))
        heads = F.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), is_causal=True
        )
        x = x + self.from_heads(heads.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    """Predicts the next byte. Positions are rotary, pairing each feature with its mirror image."""

    def __init__(self, context: int, layers: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.to_logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        frequencies = torch.logspace(0, -4, HEAD_DIM // 2)
        angles = torch.arange(context)[:, None, None] * torch.cat(
            [-frequencies, frequencies.flip(0)]
        )
        self.rotation = (angles.cos(), angles.sin())

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.rotation)
        return self.to_logits(x)


def train(text: Tensor, options: argparse.Namespace) -> tuple[Tensor, float]:
    """Each step's loss, and tokens per second."""
    torch.manual_seed(0)
    with text.device:
        model = GPT(options.context, options.layers, options.width)
        starts = torch.randint(len(text) - options.context, (options.steps, options.batch, 1))
        window = torch.arange(options.context + 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    losses = []
    for step in range(options.steps):
        tokens = text[starts[step] + window].long()
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if step + 1 == UNTIMED_STEPS:
            loss.item()  # Waits for the device.
            start = time.perf_counter()
    curve = torch.stack(losses).cpu()
    timed_tokens = (options.steps - UNTIMED_STEPS) * options.batch * options.context
    return curve, timed_tokens / (time.perf_counter() - start)


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in DEFAULTS[device].items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    if options.steps < CURVE_POINTS or options.width % HEAD_DIM:
        parser.error(
            f"--steps must be at least {CURVE_POINTS}, and --width a multiple of {HEAD_DIM}"
        )

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = bytearray(b"".join(file.read_bytes() for file in files))
    text = torch.frombuffer(source, dtype=torch.uint8).to(device)
    print(f"{len(text):,} bytes of text on {device}; {vars(options)}", flush=True)

    stock_losses, stock_speed = train(text, options)
    sdpa_ext.enable(strict=True)  # The only change. `strict` leaves no call to PyTorch.
    our_losses, our_speed = train(text, options)

    print(f"{'mean loss to step':>17}{'stock':>12}{'sdpa_ext':>12}")
    differences = []
    for steps in torch.arange(options.steps).tensor_split(CURVE_POINTS):
        stock, ours = stock_losses[steps].mean().item(), our_losses[steps].mean().item()
        differences.append(abs(ours / stock - 1))
        print(f"{steps[-1].item() + 1:>17}{stock:>12.4f}{ours:>12.4f}")
    print(f"{'tokens per second':>17}{stock_speed:>12,.0f}{our_speed:>12,.0f}")
    print(f"Speed: {our_speed / stock_speed:.2f}x stock.")
    print(f"The curves differ by at most {max(differences):.2%}.")
    return 0 if all(difference <= AGREEMENT for difference in differences) else 1


if __name__ == "__main__":
    sys.exit(main())
