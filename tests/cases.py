"""Calls described as data, so that a test's id says what it runs."""

import dataclasses
import math

import pytest
import torch

from layouts import arrange

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPE_NAMES = {FP16: "fp16", BF16: "bf16", FP32: "fp32", FP64: "fp64"}

MASK_FORMS = ("bool", "inf", "min", "bias")
SKIPPABLE_PATTERNS = ("padding", "left_padded", "right_padded", "documents", "band", "blocks")
MASK_PATTERNS = ("random", "whole", "empty_rows", *SKIPPABLE_PATTERNS)


@dataclasses.dataclass(frozen=True)
class Mask:
    """`form` is how `pattern` is stored: as bool, 0 and -inf, 0 and finfo.min, or normal values
    and -inf ("bias"). `shape` has a 1 for each dim that broadcasts, and may be shorter than 4.
    """

    form: str = "bias"
    pattern: str = "whole"
    shape: str = "BHLS"
    float32: bool = False
    gradient: bool = False
    layout: str = "contiguous"

    def __str__(self):
        flags = ["mask32"] * self.float32 + ["dmask"] * self.gradient
        layout = [self.layout] * (self.layout != "contiguous")
        return "-".join([f"mask_{self.form}", self.pattern, self.shape, *flags, *layout])

    def make(self, sizes, dtype, generator):
        """`sizes` is (batch, heads, queries, keys)."""
        letters = self.shape.rjust(4, "1")
        shape = [1 if letter == "1" else size for letter, size in zip(letters, sizes, strict=True)]
        mask = _visible(self.pattern, shape, generator).expand(shape).contiguous()
        if self.form != "bool":
            dtype = FP32 if self.float32 else dtype
            hidden = torch.finfo(dtype).min if self.form == "min" else -math.inf
            values = normal(shape, dtype, generator) * (self.form == "bias")
            mask = values.masked_fill(~mask, hidden)
        mask = mask.view(shape[4 - len(self.shape) :])
        if self.layout == "expanded":
            return mask.expand(sizes).requires_grad_(self.gradient)
        return arrange(mask, self.layout).requires_grad_(self.gradient)


def _visible(pattern, shape, generator):
    batch, heads, queries, keys = shape
    device = generator.device
    columns = torch.arange(keys, device=device)
    rows = torch.arange(queries, device=device)[:, None]
    diagonal = (rows + 1) * keys // queries - 1
    lengths = torch.linspace(keys / 4, keys, batch, device=device).ceil().view(-1, 1, 1, 1)

    def coin(sizes, probability):
        return torch.rand(sizes, generator=generator, device=device) < probability

    match pattern:
        case "whole":
            return columns >= 0
        case "random":
            return coin(shape, 0.7)
        case "empty_rows":
            return coin(shape, 0.7) & (rows % 7 != 3) & (rows // 128 != 1)
        case "padding":
            return columns < lengths
        case "left_padded":
            return (columns <= diagonal) & (columns >= keys - lengths)
        case "right_padded":
            return (columns <= diagonal) & (columns < lengths)
        case "documents":
            ends = (torch.tensor([0.05, 0.27, 0.62, 0.7], device=device) * keys).long()
            same = torch.bucketize(columns, ends) == torch.bucketize(diagonal, ends)
            return same & (columns <= diagonal)
        case "band":
            return (columns <= diagonal) & (columns > diagonal - max(keys // 8, 1))
        case "blocks":
            blocks = coin((batch, heads, queries // 128 + 1, keys // 128 + 1), 0.5)
            return blocks[:, :, rows // 128, columns // 128]
    raise ValueError(pattern)


def normal(shape, dtype, generator):
    drawn = FP64 if dtype == FP64 else FP32
    return torch.randn(shape, generator=generator, device=generator.device, dtype=drawn).to(dtype)


def seeded(device, seed=0):
    return torch.Generator(device).manual_seed(seed)


@dataclasses.dataclass(frozen=True)
class Case:
    """Standard normal inputs that need gradients, and options. Lengths cross tile edges."""

    dtype: torch.dtype = BF16
    head_dim: int = 64
    queries: int = 200
    keys: int = 328
    batch: int = 2
    heads: int = 2
    kv_heads: int | None = None
    value_dim: int | None = None
    layout: str = "contiguous"
    mask: Mask | None = None
    causal: bool = False
    scale: float | None = None
    dropout: float = 0.0
    lower_right: bool = False
    window: tuple[int, int] | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    key_lengths: tuple[int, ...] | None = None  # The keys and values past them are NaN.
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __str__(self):
        """Head dims have three digits, so that `-k d008` does not select d080."""
        parts = [
            DTYPE_NAMES[self.dtype],
            f"d{self.head_dim:03}",
            f"{self.batch}x{self.heads}x{self.queries}x{self.keys}",
            self.value_dim and f"v{self.value_dim:03}",
            self.kv_heads and f"gqa{self.kv_heads}",
            self.layout != "contiguous" and self.layout,
            self.mask and str(self.mask),
            self.causal and "causal",
            self.scale is not None and f"scale{self.scale}",
            self.dropout and f"dropout{self.dropout}",
            self.lower_right and "lower_right",
            self.window and "window{}_{}".format(*self.window),
            self.softcap and f"softcap{self.softcap}",
            self.alibi and "alibi",
            self.sinks and "sinks",
            self.key_lengths and "key_lengths" + "_".join(map(str, self.key_lengths[:4])),
        ]
        return "-".join(part for part in parts if part)

    def arguments(self, device):
        generator = seeded(device, self.seed)
        kv_shape = (self.batch, self.kv_heads or self.heads, self.keys)
        tensors = {
            "query": (self.batch, self.heads, self.queries, self.head_dim),
            "key": (*kv_shape, self.head_dim),
            "value": (*kv_shape, self.value_dim or self.head_dim),
        }
        tensors = {name: normal(shape, self.dtype, generator) for name, shape in tensors.items()}
        for entry, length in enumerate(self.key_lengths or ()):
            tensors["key"][entry, :, length:] = tensors["value"][entry, :, length:] = math.nan
        arguments = {name: arrange(x, self.layout).requires_grad_() for name, x in tensors.items()}
        if self.mask:
            sizes = (self.batch, self.heads, self.queries, self.keys)
            arguments["attn_mask"] = self.mask.make(sizes, self.dtype, generator)
        return arguments | self._options(generator)

    def ragged_arguments(self, device, query_lengths, key_lengths):
        """The same options on a packed batch. The case's own batch and lengths are not used."""
        generator = seeded(device, self.seed)
        kv_shape = (sum(key_lengths), self.kv_heads or self.heads)
        tensors = {
            "query": (sum(query_lengths), self.heads, self.head_dim),
            "key": (*kv_shape, self.head_dim),
            "value": (*kv_shape, self.value_dim or self.head_dim),
        }
        arguments = {
            name: arrange(normal(shape, self.dtype, generator), self.layout).requires_grad_()
            for name, shape in tensors.items()
        }
        for side, lengths in (("q", query_lengths), ("k", key_lengths)):
            arguments[f"cu_seq_{side}"] = torch.tensor([0, *lengths]).cumsum(0).int().to(device)
            arguments[f"max_{side}"] = max(lengths)
        return arguments | self._options(generator)

    def _options(self, generator):
        device, wide = generator.device, torch.promote_types(self.dtype, FP32)
        options = {
            "is_causal": self.causal,
            "enable_gqa": self.kv_heads is not None,
            "dropout_p": self.dropout,
            "alignment": self.lower_right and "lower_right",
            "window_size": self.window,
            "softcap": self.softcap,
        }
        options = {name: option for name, option in options.items() if option}
        if self.scale is not None:
            options["scale"] = self.scale
        if self.alibi:
            steps = torch.arange(1, self.heads + 1, device=device, dtype=wide)
            options["alibi_slopes"] = 2 ** (-8 * steps / self.heads)
        if self.sinks:
            options["sinks"] = (2 + 2 * normal((self.heads,), wide, generator)).requires_grad_()
        if self.key_lengths:
            options["key_lengths"] = torch.tensor(self.key_lengths, device=device).int()
        return options


def grid(*groups):
    """Parametrizes `kernel` and `case` with groups of (kernels, cases). Ids join the two."""
    pairs = dict.fromkeys((k, case) for kernels, cases in groups for k in kernels for case in cases)
    values = [pytest.param(k, case, id=f"{k.name}-{case}", marks=k.marks) for k, case in pairs]
    return pytest.mark.parametrize("kernel, case", values, indirect=["kernel"])


def tensors(device, dtype, query, key, value=None, mask=None):
    """Arguments with normal tensors of these shapes, all needing gradients."""
    shapes = {"query": query, "key": key, "value": value or key, "attn_mask": mask}
    generator = seeded(device)
    return {
        name: normal(shape, dtype, generator).requires_grad_()
        for name, shape in shapes.items()
        if shape is not None
    }


def without_gradients(arguments, but=()):
    return {
        name: x.detach() if torch.is_tensor(x) and name not in but else x
        for name, x in arguments.items()
    }
