"""Trains a one-step generator by MeanFlow (Geng et al., 2025), which takes a JVP at every step.

python examples/train_with_jvp.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sdpa_ext

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, WIDTH, HEADS, STEPS = 64, 16, 32, 2, 300


class AverageVelocity(nn.Module):
    """How fast a noisy sequence moves, on average, between two times."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(3, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, 1))

    def forward(self, noisy: Tensor, start: Tensor, end: Tensor) -> Tensor:
        tokens = self.embed(torch.stack(torch.broadcast_tensors(noisy, start, end), -1))
        query, key, value = (
            self.project(tokens).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return self.head(torch.cat([tokens, mixed], -1)).squeeze(-1)


def main() -> None:
    sdpa_ext.enable()  # Without it, PyTorch's fused attention refuses the JVP below.
    torch.manual_seed(0)
    model = AverageVelocity().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    zeros, ones = torch.zeros(BATCH, 1, device=DEVICE), torch.ones(BATCH, 1, device=DEVICE)

    for step in range(STEPS + 1):
        # Each sequence repeats one number, so its tokens must agree through attention.
        data, noise = torch.randn_like(ones), torch.randn(BATCH, LENGTH, device=DEVICE)
        start, end = torch.rand(2, BATCH, 1, device=DEVICE).sort(0).values
        noisy, velocity = torch.lerp(data, noise, end), noise - data
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            inputs, tangents = (noisy, start, end), (velocity, zeros, ones)
            average, change = torch.func.jvp(model, inputs, tangents)[:2]
        loss = F.mse_loss(average.float(), (velocity - (end - start) * change).detach())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step % 100 == 0:
            with torch.no_grad():
                samples = noise - model(noise, zeros, ones)
            within, between = samples.std(1).mean(), samples.mean(1).std()  # The data has 0 and 1.
            print(f"step {step:3}: spread within a sample {within:.2f}, between them {between:.2f}")


if __name__ == "__main__":
    main()
