"""Generation from a paged cache, beside packed keys, batch invariance and FlashAttention-3."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

import sdpa_ext
from benchmarks import timing
from benchmarks.flash_attention import fa3_ops
from benchmarks.results import FA3, INVARIANT, OURS, UNPAGED, Measurement
from benchmarks.runner import Settings, checked, describe_error, fill_in_times
from sdpa_ext._measure import peak_mebibytes, relative_error

DTYPE, HEAD_DIM = torch.bfloat16, 128


@dataclass(frozen=True)
class PagedCase:
    name: str
    sequences: tuple[tuple[int, int], ...]  # Each one's queries and keys.
    heads: int = 32
    kv_heads: int = 8
    page_size: int = 16

    def describe(self) -> str:
        queries, keys = zip(*self.sequences, strict=True)
        return (
            f"{sum(queries)} queries on {len(keys)} sequences of {min(keys)} to {max(keys)}, "
            f"{self.heads}/{self.kv_heads} heads of {HEAD_DIM}, pages of {self.page_size}"
        )

    def tiny(self) -> "PagedCase":
        sequences = tuple((min(q, 20), k % 97 + 20) for q, k in self.sequences[:3])
        return replace(self, sequences=sequences, heads=4, kv_heads=2)


PAGED = [
    PagedCase("decode-even", ((1, 4096),) * 64),
    PagedCase("decode-skewed", ((1, 32768), *((1, 200 + 97 * index) for index in range(63)))),
    PagedCase("speculative", ((4, 6000),) * 16, heads=64, page_size=64),
    PagedCase("mixed", ((2048, 8192), *((1, 3000),) * 47)),
    PagedCase("prefill", ((4096, 4096),) * 4),
]


def _first_head_in_float64(case: PagedCase, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    queries, keys = zip(*case.sequences, strict=True)
    parts = (x[:, 0].double().split(n) for x, n in ((query, queries), (key, keys), (value, keys)))
    outs = []
    for q, k, v in zip(*parts, strict=True):
        hidden = torch.full((len(q), len(k)), -math.inf, device=q.device).triu(len(k) - len(q) + 1)
        outs.append((q @ k.T * HEAD_DIM**-0.5 + hidden).softmax(-1) @ v)
    return torch.cat(outs)


def measure_paged(case: PagedCase, settings: Settings) -> dict[str, Measurement]:
    torch.manual_seed(0)
    device, size = settings.device, case.page_size
    queries, keys = zip(*case.sequences, strict=True)
    counts = [math.ceil(length / size) for length in keys]
    query = torch.randn(sum(queries), case.heads, HEAD_DIM, dtype=DTYPE, device=device)
    caches = torch.randn(2, sum(counts), size, case.kv_heads, HEAD_DIM, dtype=DTYPE, device=device)
    pages = torch.randperm(sum(counts), device=device).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).int()
    key, value = torch.cat(
        [caches[:, x].flatten(1, 2)[:, :n] for x, n in zip(pages, keys, strict=True)], 1
    )
    cu_seq_q, cu_seq_k = (
        torch.tensor([0, *accumulate(x)], dtype=torch.int32, device=device) for x in (queries, keys)
    )
    lengths, max_q, max_k = cu_seq_k.diff(), max(queries), max(keys)

    def ours(key: Tensor, value: Tensor, paged: bool) -> Tensor:
        return sdpa_ext.varlen_attention(
            query,
            key,
            value,
            cu_seq_q,
            None if paged else cu_seq_k,
            max_q,
            max_k,
            is_causal=True,
            enable_gqa=True,
            alignment="lower_right",
            key_lengths=lengths if paged else None,
            block_table=table if paged else None,
            backend=settings.backend,
        )

    def invariant() -> Tensor:
        with sdpa_ext.sdpa_kernel(batch_invariant=True):
            return ours(caches[0], caches[1], paged=True)

    calls: dict[str, Callable[[], Tensor]] = {
        OURS: lambda: ours(caches[0], caches[1], paged=True),
        UNPAGED: lambda: ours(key, value, paged=False),
        INVARIANT: invariant,
    }
    if FA3 in settings.contenders:
        options = {"cu_seqlens_q": cu_seq_q, "seqused_k": lengths, "max_seqlen_q": max_q}
        calls[FA3] = lambda: fa3_ops().fwd(
            query, *caches, page_table=table, is_causal=True, **options
        )[0]

    expected = _first_head_in_float64(case, query, key, value)
    measurements, timers = {}, {}
    for name, call in calls.items():
        try:
            measurements[name] = checked(
                name, {"out": relative_error(call()[:, 0], expected)}, DTYPE
            )
            measurements[name].peak_mebibytes = peak_mebibytes(call, device)
            timers[name, "forward"] = timing.timer_for(
                "burst", call, contextlib.nullcontext, device
            )
        except Exception as error:
            measurements[name] = Measurement(failure=describe_error(error))
    fill_in_times(measurements, timers, settings.rounds)
    return measurements
