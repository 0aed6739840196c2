"""The attention calls that are measured, by group."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks.scores import CAPTURE_FILE, KINDS, REAL

FP16, FP32 = torch.float16, torch.float32

# What is timed: replays of a graph with pauses or back to back, eager calls until the device has
# finished, or eager calls until they return.
Clock = Literal["burst", "sustained", "eager", "host"]


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, int, int, int]  # Batch, heads, queries, head dim.
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    mask: str | None = None  # One of the kinds in inputs.py.
    mask_fill: float | None = None  # Makes the mask additive, with this where a key is hidden.
    window: int | None = None  # The width of a "window" mask, if not the usual.
    documents: tuple[int, ...] | None = None  # The lengths in a "documents" mask, likewise.
    dropout: float = 0.0
    softcap: float | None = None
    alibi: bool = False
    mod: str | None = None  # One of the kinds in flex.py. The call is then flex_attention.
    # Where they differ from the query's.
    keys: int | None = None
    kv_heads: int | None = None
    value_dim: int | None = None
    value_in_key: bool = False  # The value is a view of the key's first dims.
    contiguous: bool = False  # Stored as (batch, heads, length, dim), as a cache always is.
    backward: bool = True
    deterministic: bool = False
    batch_invariant: bool = False  # For sdpa_ext; no peer has it.
    # The switch may leave the call to PyTorch, whose own choice is then a peer too.
    automatic: bool = False
    # sdpa_ext is given the mask as `window_size` or as a ragged batch; stock still gets a tensor.
    mask_as_option: bool = False
    # False where stock lacks an option, or would need a mask of gigabytes.
    has_peers: bool = True
    clock: Clock = "burst"
    on_cpu: bool = False
    # A kind in scores.py. Such a case's errors are judged by the peers', not by a fixed tolerance.
    scores: str | None = None
    capture_file: Path = CAPTURE_FILE

    @property
    def key_length(self) -> int:
        return self.keys or self.shape[2]

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.shape[1]

    @property
    def learned(self) -> bool:
        return self.mask in ("learned", "learned_full")

    def describe(self) -> str:
        details = {
            str(self.dtype).removeprefix("torch."): True,
            "causal": self.causal,
            str(self.mask): self.mask,
            f"filled with {self.mask_fill}": self.mask_fill,
            f"{self.window} wide": self.window,
            f"{len(self.documents or ())} sequences": self.documents,
            f"softcap {self.softcap}": self.softcap,
            "ALiBi": self.alibi,
            f"{self.mod} mod": self.mod,
            f"{self.scores} scores": self.scores,
            f"dropout {self.dropout}": self.dropout,
            f"{self.keys} keys": self.keys,
            f"{self.kv_heads} KV heads": self.kv_heads,
            f"value dim {self.value_dim}": self.value_dim,
            "the value in the key": self.value_in_key,
            "contiguous": self.contiguous,
            "deterministic": self.deterministic,
            "batch invariant": self.batch_invariant,
            self.clock: self.clock in ("sustained", "eager"),
        }
        return ", ".join([str(self.shape), *(text for text, shown in details.items() if shown)])

    def tiny(self) -> "Case":
        """The same kind of call, small enough to try the benchmark itself on any machine."""
        batch, _, queries, head_dim = self.shape
        return replace(
            self,
            shape=(min(batch, 2), 4, min(queries, 100), head_dim),
            keys=self.keys and min(self.keys, 120),
            kv_heads=self.kv_heads and 2,
            window=self.window and 10,
            documents=self.documents and (60, 25, 15),
        )


def _plain(name: str, length: int, head_dim: int) -> list[Case]:
    """About 16,384 tokens of a model 2,048 wide, without and with causality."""
    shape = (max(round(16384 / length), 1), 2048 // head_dim, length, head_dim)
    return [Case(name, shape), Case(f"{name}-causal", shape, causal=True)]


def _option(name: str, shape: tuple[int, int, int, int], **options: Any) -> Case:
    """A call that only sdpa_ext runs."""
    return Case(name, shape, mask_as_option="mask" in options, has_peers=False, **options)


def _packed(name: str, heads: int, head_dim: int, lengths: list[int], **options: Any) -> Case:
    shape = (1, heads, sum(lengths), head_dim)
    return _option(name, shape, documents=tuple(lengths), **options)


MASKED = [
    Case("bert-padding", (32, 16, 512, 64), mask="key_padding"),
    Case("llama-left-pad", (4, 32, 2048, 128), kv_heads=8, mask="padded_causal"),
    Case("additive-min", (4, 16, 2048, 128), mask="padded_causal_min"),
    Case("documents", (1, 32, 8192, 128), mask="documents"),
    Case("window", (1, 32, 8192, 128), mask="window"),
]
# Calls that suit the kernels' tiles badly.
AWKWARD = [
    Case("one-kv-head", (2, 8, 133, 128), FP32, causal=True, kv_heads=1),
    Case("f32-decode", (1, 8, 1, 256), FP32, keys=16384, kv_heads=1, backward=False),
    Case(
        "f32-decode-padded",
        (2, 8, 1, 192),
        FP32,
        keys=4096,
        kv_heads=4,
        mask="key_padding",
        backward=False,
    ),
    Case("f32-decode-long", (16, 32, 1, 128), FP32, keys=8192, kv_heads=8, backward=False),
    Case("64-queries", (113, 6, 64, 32), keys=1024, backward=False),
    Case("short-decode", (2, 32, 1, 64), keys=512, backward=False),
    Case("pooling", (256, 16, 1, 72), keys=729),
    Case("wide-dropout", (8, 2, 80, 320), dropout=0.1),
    Case("f32-dropout-eager", (20, 4, 50, 64), FP32, dropout=0.1, clock="eager"),
    Case("odd-mask", (3, 16, 163, 64), keys=340, kv_heads=8, mask="key_padding"),
    Case("odd-bias", (1, 16, 1370, 48), mask="fixed"),
    Case("tiny-step", (7, 2, 64, 160)),
]
LONG_TAIL = [8192, *[2000] * 2, *[300] * 10, *[70] * 17]
SHORT_LENGTHS = [20 + index * 97 % 300 for index in range(256)]  # Scattered from 20 to 319.
SWEEP_LENGTHS = (128, 200, 333, 577, 1000, 1500, 3000, 5000, 10000, 32768)

GROUPS: dict[str, list[Case]] = {
    "host": [
        Case("host-inference", (1, 8, 128, 64), backward=False, clock="host"),
        Case("host-training", (1, 8, 128, 64), clock="host"),
    ],
    "flex-host": [
        Case(name, (1, 8, 128, 64), mod="alibi", backward=learns, clock="host", has_peers=False)
        for name, learns in (("flex-host-inference", False), ("flex-host-training", True))
    ],
    "dense": [
        case
        for head_dim in (64, 128, 256)
        for length in (1024, 8192)
        for case in _plain(f"d{head_dim}-{length // 1024}k", length, head_dim)
    ],
    "models": [
        Case("llama-gqa", (2, 32, 4096, 128), causal=True, kv_heads=8),
        Case("gpt2-dropout", (16, 12, 1024, 64), FP16, causal=True, dropout=0.1),
        Case("vit", (128, 12, 197, 64)),
        Case("dit-d72", (16, 16, 1024, 72)),
        Case("unet-d40", (4, 8, 4096, 40), FP16),
        Case("cross-77", (8, 10, 4096, 64), FP16, keys=77),
        Case("mla-192-128", (1, 32, 4096, 192), causal=True, value_dim=128),
        Case("qwen-gqa7", (2, 28, 3072, 128), causal=True, kv_heads=4),
    ],
    "bias": [
        Case("t5", (16, 16, 1024, 64), mask="learned"),
        Case("triangle", (384, 4, 384, 32), mask="learned"),
        Case("swin", (2048, 4, 49, 32), FP16, mask="learned"),
        Case("fixed-4k", (4, 16, 4096, 128), mask="fixed"),
        Case("per-sample", (4, 16, 2048, 64), mask="learned_full"),
    ],
    "mask": MASKED,
    "fp32": [
        Case("f32-d64", (8, 16, 1024, 64), FP32),
        Case("f32-d128-causal", (2, 16, 4096, 128), FP32, causal=True),
        Case("f32-triangle", (256, 4, 256, 32), FP32, mask="learned"),
    ],
    "decode": [
        Case("batch-8k", (16, 32, 1, 128), keys=8192, kv_heads=8, backward=False),
        Case("single-64k", (1, 32, 1, 128), keys=65536, kv_heads=8, backward=False),
        Case(
            "padded-4k", (32, 32, 1, 128), keys=4096, kv_heads=8, backward=False, mask="key_padding"
        ),
    ],
    "latent": [
        Case(
            f"latent-{heads}-heads",
            (batch, heads, 1, 576),
            keys=4096,
            kv_heads=1,
            value_dim=512,
            value_in_key=True,
            backward=False,
        )
        for batch, heads in ((128, 16), (64, 128))
    ],
    "scores": [
        Case(f"{kind}-{label}", shape, dtype, causal=True, scores=kind)
        for label, shape, dtype in [
            ("d128", (2, 16, 4096, 128), torch.bfloat16),
            ("d64", (2, 32, 4096, 64), torch.bfloat16),
            ("fp16", (2, 16, 4096, 128), FP16),
            ("fp32", (2, 16, 4096, 64), FP32),
        ]
        for kind in [*KINDS, REAL]
    ],
    "options": [
        Case("window-option", (1, 32, 8192, 128), mask="window", mask_as_option=True),
        Case("documents-ragged", (1, 32, 8192, 128), mask="documents", mask_as_option=True),
        _option("softcap-d256", (2, 16, 4096, 256), kv_heads=8, causal=True, softcap=50.0),
        _option("softcap-d128", (2, 32, 4096, 128), kv_heads=16, causal=True, softcap=50.0),
        _option("alibi", (4, 16, 4096, 128), causal=True, alibi=True),
        Case("alibi-plain", (4, 16, 4096, 128), causal=True),
        _option("window-128", (2, 64, 8192, 64), kv_heads=8, mask="window", window=128),
        _packed("packed-long-tail", 32, 128, LONG_TAIL, mask="documents", kv_heads=8),
        _packed("packed-short", 12, 64, SHORT_LENGTHS, mask="two_way_documents"),
    ],
    "finite-mask": [
        replace(case, name=f"{case.name}-{size}", mask_fill=-float(size))
        for size in ("inf", "1e4", "1e9")
        for case in MASKED
    ],
    "flex": [
        Case(f"flex-{mod}", shape, mod=mod, kv_heads=8 if mod == "documents" else None)
        for mod, shape in {
            "causal": (2, 16, 8192, 128),
            "window": (2, 16, 8192, 128),
            "prefix": (4, 32, 4096, 64),
            "documents": (1, 32, 16384, 128),
            "neighbours": (8, 16, 4096, 64),
            "block-sparse": (1, 16, 16384, 128),
            "alibi": (4, 16, 4096, 128),
            "softcap": (4, 16, 4096, 128),
            "learned-table": (16, 16, 1024, 64),
        }.items()
    ],
    "wide": [Case("d512", (2, 1, 4096, 512))],
    "random-mask": [
        Case("random-d64", (8, 16, 1024, 64), mask="random"),
        Case("random-d128", (4, 16, 2048, 128), mask="random"),
    ],
    "unaligned": [
        Case("unaligned-t5", (16, 16, 1001, 64), mask="learned"),
        Case("unaligned-per-sample", (4, 16, 2001, 64), mask="learned_full"),
        Case("unaligned-documents", (1, 8, 8001, 128), mask="documents"),
    ],
    "sweep": [
        case
        for head_dim in (64, 128)
        for length in SWEEP_LENGTHS
        for case in _plain(f"sweep-d{head_dim}-{length}", length, head_dim)
    ],
    "small": [
        Case("small-bert", (1, 12, 128, 64)),
        Case("small-512", (1, 8, 512, 64)),
        Case("small-gpt2", (1, 12, 1024, 64), causal=True),
        Case("small-prompt", (1, 32, 300, 128), causal=True, kv_heads=8),
        Case("small-2k-causal", (1, 8, 2048, 128), causal=True),
        Case("small-4k", (1, 2, 4096, 128)),
        Case("small-latents", (1, 8, 128, 64), keys=8192),
        Case("small-chunk", (1, 32, 128, 128), keys=16384, kv_heads=8),
        Case("small-d256", (1, 8, 1024, 256), causal=True),
        Case("small-padded", (1, 12, 384, 64), mask="key_padding"),
    ],
    "awkward": [replace(case, name=f"awkward-{case.name}", automatic=True) for case in AWKWARD],
    "cpu": [
        Case("cpu-plain", (2, 8, 1024, 64), FP32, on_cpu=True),
        Case("cpu-invariant", (2, 8, 1024, 64), FP32, batch_invariant=True, on_cpu=True),
        Case("cpu-learned", (4, 8, 2048, 64), FP32, mask="learned", on_cpu=True),
    ],
}

_TRAINING = [
    case
    for case in GROUPS["dense"] + GROUPS["models"]
    if case.name in ("d64-8k-causal", "d128-1k", "d128-8k", "llama-gqa")
]
GROUPS["deterministic"] = [
    replace(case, name=f"deterministic-{case.name}", deterministic=True) for case in _TRAINING
]
GROUPS["sustained"] = [
    replace(case, name=f"sustained-{case.name}", clock="sustained") for case in _TRAINING
]

CASES = {case.name: case for cases in GROUPS.values() for case in cases}
