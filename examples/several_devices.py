"""Splits one causal attention call across ranks in three ways, and checks each against the whole.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/several_devices.py

It runs on the CPU with gloo. Add `--device cuda` for NCCL and a GPU for each rank.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard

import sdpa_ext


def by_heads(mesh: DeviceMesh, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Tensor parallelism: each rank holds some of the heads."""
    query, key, value = (distribute_tensor(x, mesh, [Shard(1)]) for x in (query, key, value))
    out = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return out.full_tensor()  # type: ignore[attr-defined]


def by_ring(mesh: DeviceMesh, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Context parallelism: each rank holds some of the positions, and keys travel round."""
    query, key, value = query.clone(), key.clone(), value.clone()
    with context_parallel(mesh, buffers=[query, key, value], buffer_seq_dims=[2, 2, 2]):
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return context_parallel_unshard(mesh, [out], [2])[0]


def by_keys(mesh: DeviceMesh, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """A sharded KV cache: each rank attends to its own keys, and the results are merged."""
    positions = torch.arange(key.size(2), device=key.device)
    mine = positions.chunk(mesh.size())[mesh.get_local_rank()]
    visible = mine <= positions[:, None]  # Early queries see nothing of the later shards.
    out, lse = torch.ops.sdpa_ext.flash_attention(
        query, key[:, :, mine], value[:, :, mine], visible
    )

    outs, lses = ([torch.empty_like(x) for _ in range(mesh.size())] for x in (out, lse))
    dist.all_gather(outs, out)
    dist.all_gather(lses, lse)
    return sdpa_ext.merge(outs, lses)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --nproc-per-node 2")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    ranks = dist.get_world_size()
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 2 * ranks, 128 * ranks, 64).to(device)
    whole = F.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), is_causal=True
    )

    sdpa_ext.enable(strict=True)
    errors = []
    for split in (by_heads, by_ring, by_keys):
        errors.append((split(mesh, query, key, value) - whole).abs().max().item())
        if dist.get_rank() == 0:
            print(f"{split.__name__:9} largest error against float64: {errors[-1]:.1e}")
    dist.destroy_process_group()
    if not all(error < 1e-5 for error in errors):
        sys.exit("A result is wrong.")


if __name__ == "__main__":
    main()
