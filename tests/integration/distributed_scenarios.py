"""What each rank of test_distributed.py runs. On a GPU machine the two ranks share one GPU."""

import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from target import DEVICE, ENTRIES, ON_GPU, SMALL, detached, served
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor import distribute_tensor as distribute
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._context_parallel import _attention as ring

from cases import FP32, Mask
from checking import noise_like
from comparison import assert_accurate, differentiable, results_of

PLAIN = SMALL.but(dtype=FP32)
BIASED = PLAIN.but(kv_heads=2, mask=Mask("bias", "empty_rows", "HLS", gradient=True))
OPTIONS = BIASED.but(window=(9, 2), softcap=2.0, alibi=True, sinks=True)


def placed(mesh, arguments, **dims):
    """Shards the tensors named in `dims`, and replicates the others."""

    def place(name, tensor):
        placement = Shard(dims[name]) if name in dims else Replicate()
        shard = distribute(tensor.detach(), mesh, [placement], src_data_rank=None)
        return shard.requires_grad_(tensor.requires_grad)

    return {name: place(name, x) if torch.is_tensor(x) else x for name, x in arguments.items()}


def assert_sharded_call(mesh, attend, arguments, dims, *, communicates=False):
    """Returns each result's placement."""
    inputs = placed(mesh, arguments, **dims)
    with served("forward", "backward"):
        with CommDebugMode() as traffic:
            out, lse = attend(**inputs)
        seeds = [x if x is None else noise_like(x.full_tensor()) for x in (out, lse)]
        sharded_seeds = [
            x if x is None else distribute(seed, mesh, x.placements, src_data_rank=None)
            for x, seed in zip((out, lse), seeds, strict=True)
        ]
        results = results_of(out, lse, inputs, *sharded_seeds)
    assert (traffic.get_total_counts() > 0) == communicates
    assert_accurate({name: x.full_tensor() for name, x in results.items()}, arguments, *seeds)
    return {name: result.placements[0] for name, result in results.items()}


def assert_sharded_second_derivatives(mesh, arguments, dims):
    def differentiate(inputs):
        leaves = [*differentiable(inputs).values()]
        total = ENTRIES["flash"](**inputs)[0].sin().sum()
        gradients = torch.autograd.grad(total, leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in gradients[:2]), leaves)

    with served("forward", "backward", "hvp"):
        found = [x.full_tensor() for x in differentiate(placed(mesh, arguments, **dims))]
    torch.testing.assert_close(found, [*differentiate(arguments)], rtol=1e-4, atol=1e-4)


def sharding(mesh):
    def along(dim):
        return dict.fromkeys(("query", "key", "value"), dim)

    def check(entry, case, dims, **expectations):
        return assert_sharded_call(
            mesh, ENTRIES[entry], case.arguments(DEVICE), dims, **expectations
        )

    for entry in ("sdpa", "flash", "efficient"):
        by_batch = check(entry, BIASED, along(0))
        assert (by_batch["out"], by_batch["dk"], by_batch["dmask"]) == (
            Shard(0),
            Shard(0),
            Partial(),
        )
        by_head = check(entry, BIASED, along(1) | {"attn_mask": 0})
        assert (by_head["out"], by_head["dk"], by_head["dmask"]) == (Shard(1), Shard(1), Shard(0))
    assert check("sdpa", SMALL.but(causal=True, layout="transposed"), along(1))["out"] == Shard(1)
    assert check("sdpa", PLAIN.but(heads=3), along(1))["out"] == Shard(1)
    assert check("sdpa", PLAIN.but(kv_heads=1), {"query": 1})["dk"] == Partial()
    for dim in (0, 1):
        assert check("flash", OPTIONS.but(key_lengths=(40, 17)), along(dim))["lse"] == Shard(dim)
        assert_sharded_second_derivatives(mesh, OPTIONS.arguments(DEVICE), along(dim))
    ragged = OPTIONS.ragged_arguments(DEVICE, (5, 0, 19), (9, 4, 27))
    assert assert_sharded_call(mesh, ENTRIES["varlen"], ragged, along(1))["lse"] == Shard(0)

    # Shards that would cut a group of heads, or the keys, are redistributed.
    check("sdpa", PLAIN.but(heads=6, kv_heads=3), along(1), communicates=True)
    check("sdpa", PLAIN.but(causal=True), along(2), communicates=True)

    arguments = detached(BIASED.arguments(DEVICE))
    compiled = torch.compile(ENTRIES["sdpa"], fullgraph=True, backend="aot_eager")
    for attend, inference in ((ENTRIES["sdpa"], True), (ENTRIES["flash"], True), (compiled, False)):
        with served("forward"), torch.inference_mode(inference):
            out, _ = attend(**placed(mesh, arguments, **along(1)))
        assert out.placements == (Shard(1),), (out.placements, inference)
        assert_accurate({"out": out.full_tensor()}, arguments)


def in_ring(mesh, attend, arguments, seeds):
    """Runs a step under context_parallel(), and returns the results for the whole sequence."""
    names = ("query", "key", "value")
    tensors = [arguments[name].detach().clone() for name in names]
    seeds = [seed.clone() for seed in seeds]
    buffers = [*tensors, *seeds]
    with context_parallel(
        mesh, buffers=buffers, buffer_seq_dims=[2] * len(buffers), no_restore_buffers=set(buffers)
    ):
        local = arguments | {n: x.requires_grad_() for n, x in zip(names, tensors, strict=True)}
        results = results_of(*attend(**local), local, *seeds)
    whole = ring.context_parallel_unshard(mesh, [*results.values()], [2] * len(results))
    return dict(zip(results, whole, strict=True))


def context_parallelism(mesh):
    def direct(**arguments):
        tensors = {n: x for n, x in arguments.items() if torch.is_tensor(x)}
        shards = {n: DTensor.from_local(x, mesh, [Shard(2)]) for n, x in tensors.items()}
        return [x.to_local() for x in ENTRIES["flash"](**arguments | shards)]

    square = PLAIN.but(queries=80, keys=80, kv_heads=2)
    for causal, balanced, rotation in [
        (True, True, "allgather"),
        (True, False, "alltoall"),
        (False, False, "allgather"),
    ]:
        ring._cp_options.enable_load_balance = balanced
        ring.set_rotate_method(rotation)
        arguments = square.but(causal=causal).arguments(DEVICE)
        grad_out, grad_lse = noise_like(arguments["query"]), noise_like(arguments["query"][..., 0])
        with served("forward", "backward"):
            results = in_ring(mesh, ENTRIES["sdpa"], arguments, [grad_out])
        assert results.keys() == {"out", *differentiable(arguments)}
        assert_accurate(results, arguments, grad_out)

        arguments["softcap"] = 2.0
        with served("forward", "backward"):
            results = in_ring(mesh, direct, arguments, [grad_out, grad_lse])
        assert_accurate(results, arguments, grad_out, grad_lse)

    ring._cp_options.enable_load_balance = True
    arguments = square.but(causal=True, dropout=0.5).arguments(DEVICE)
    with served("forward", "backward"):
        results = in_ring(mesh, ENTRIES["sdpa"], arguments, [torch.ones_like(grad_out)])
    # The output is linear in the values, so this holds only if both passes drew the same masks.
    total = (results["dv"] * arguments["value"]).sum()
    torch.testing.assert_close(total, results["out"].sum(), rtol=0, atol=2e-3)

    arguments = square.but(window=(4, 0)).arguments(DEVICE)
    with pytest.raises(NotImplementedError, match="window_size"):
        in_ring(mesh, direct, arguments, [grad_out])

    def twice(**arguments):
        query = arguments["query"]
        (gradient,) = torch.autograd.grad(direct(**arguments)[0].sum(), query, create_graph=True)
        return torch.autograd.grad(gradient.sum(), query)

    with pytest.raises(NotImplementedError, match="second derivatives"):
        in_ring(mesh, twice, square.but(causal=True).arguments(DEVICE), [grad_out])


def stage_collectives_through_the_host(library):
    """gloo takes CUDA tensors for only some collectives."""
    ops = torch.ops._c10d_functional

    def staged(op):
        return lambda tensor, *others: ops.wait_tensor(op(tensor.cpu(), *others)).cuda()

    for name in (
        "all_gather_into_tensor",
        "all_reduce",
        "all_to_all_single",
        "reduce_scatter_tensor",
    ):
        library.impl(name, staged(getattr(ops, name)), "CUDA")


def main(scenario, rank, store):
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=int(rank))
    library = torch.library.Library("_c10d_functional", "IMPL")
    if ON_GPU:
        torch.cuda.set_device(0)
        torch.cuda.init()
        stage_collectives_through_the_host(library)
    globals()[scenario](init_device_mesh(DEVICE, (2,)))
    dist.destroy_process_group()
    print("passed", flush=True)
    # gloo's threads outlive the group. They free a collective's tensors after its wait has
    # returned, and abort the process if Python has begun to exit by then.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
