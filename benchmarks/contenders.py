"""The implementations that are compared, and how each is called."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_ext
from benchmarks import flash_attention, flex
from benchmarks.cases import Case
from benchmarks.inputs import BIASES, Inputs, alibi_slopes, document_offsets, window_width
from benchmarks.results import FA3, FA4, FLEX, FUSED, OURS, TWIN
from sdpa_ext._attention import Backend

STOCK_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# "default" is PyTorch's own choice. "stock" and "likely" stand for several, in `expand`.
NAMES = (OURS, "stock", "likely", *STOCK_BACKENDS, "default", FLEX, FA3, FA4)


def expand(names: list[str], case: Case, device: torch.device) -> list[str]:
    """Replaces "stock" by every fused backend, and "likely" by those that win on an H100."""
    if case.mod:  # The peers are FlexAttention's two backends. On the CPU it has no backward.
        ours = [OURS, *[TWIN] * (case.mod == "causal")] * (OURS in names)
        has_peers = case.has_peers and names != [OURS] and device.type == "cuda"
        return ours + [FLEX, *[FA4] * (FA4 in names)] * has_peers
    if not flash_attention.serves(case):
        names = [name for name in names if name not in (FA3, FA4)]
    if not case.has_peers:
        return [name for name in names if name in (OURS, FA3, FA4)]
    stock = list(FUSED)
    if device.type == "cpu":
        likely = stock = ["flash", "math"] if case.learned else ["flash"]
    elif case.deterministic:
        likely = stock = ["flash", "efficient"]  # cuDNN refuses.
    elif case.scores:
        likely = stock  # The least accurate of them sets the limit on errors.
    elif case.learned or case.dtype == torch.float32 or case.shape[3] > 256:
        likely = ["efficient"]
    else:
        likely = ["cudnn", "flash"] if case.dropout or case.clock == "host" else ["cudnn"]
    if case.automatic or case.value_in_key:  # There may be no fused backend for it.
        stock, likely = [*stock, "default"], [*likely, "default"]
    chosen = {*names, *(stock if "stock" in names else ()), *(likely if "likely" in names else ())}
    return [name for name in NAMES if name in chosen - {"stock", "likely"}]


@contextmanager
def scope(name: str, backend: Backend = "auto", case: Case | None = None) -> Iterator[None]:
    """Sends F.scaled_dot_product_attention to a contender. `backend` is sdpa_ext's."""
    with ExitStack() as undo:
        if case is not None and case.deterministic:
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        if name == OURS:
            undo.callback(sdpa_ext.disable)
            sdpa_ext.enable(
                backend=backend,
                strict=case is None or not case.automatic,
                batch_invariant=case is not None and case.batch_invariant,
            )
        elif name in STOCK_BACKENDS:
            undo.enter_context(sdpa_kernel(STOCK_BACKENDS[name]))
        yield


def forward(
    name: str, case: Case, inputs: Inputs, backend: Backend = "auto"
) -> Callable[[], Tensor]:
    """A contender's forward on these inputs, to be called within its scope."""
    if case.mod:
        return flex.forward(name, case, inputs)
    if name == FLEX:
        return _flex(case, inputs)
    if name in (FA3, FA4):
        return flash_attention.forward(name, case, inputs)
    if name == OURS and case.mask_as_option:
        return (_windowed if case.mask == "window" else _ragged)(case, inputs, backend)
    if case.softcap or case.alibi:
        return _with_score_options(case, inputs, backend)
    grouped = case.kv_heads is not None
    return lambda: F.scaled_dot_product_attention(
        inputs.query,
        inputs.key,
        inputs.value,
        inputs.mask,
        case.dropout,
        case.causal,
        enable_gqa=grouped,
    )


def _with_score_options(case: Case, inputs: Inputs, backend: Backend) -> Callable[[], Tensor]:
    slopes = alibi_slopes(case.shape[1], inputs.query.device) if case.alibi else None
    return lambda: sdpa_ext.attention(
        inputs.query,
        inputs.key,
        inputs.value,
        is_causal=case.causal,
        enable_gqa=case.kv_heads is not None,
        softcap=case.softcap,
        alibi_slopes=slopes,
        backend=backend,
    )


def _windowed(case: Case, inputs: Inputs, backend: Backend) -> Callable[[], Tensor]:
    window = (window_width(case.key_length, case.window) - 1, 0)
    return lambda: sdpa_ext.attention(
        inputs.query,
        inputs.key,
        inputs.value,
        enable_gqa=case.kv_heads is not None,
        window_size=window,
        backend=backend,
    )


def _ragged(case: Case, inputs: Inputs, backend: Backend) -> Callable[[], Tensor]:
    offsets, longest = document_offsets(case, inputs.query.device)

    def call() -> Tensor:
        query, key, value = (
            tensor.squeeze(0).transpose(0, 1) for tensor in (inputs.query, inputs.key, inputs.value)
        )
        out = sdpa_ext.varlen_attention(
            query,
            key,
            value,
            offsets,
            offsets,
            longest,
            longest,
            is_causal=case.mask == "documents",
            enable_gqa=case.kv_heads is not None,
            backend=backend,
        )
        return out.transpose(0, 1).unsqueeze(0)

    return call


def _flex(case: Case, inputs: Inputs) -> Callable[[], Tensor]:
    """FlexAttention compiled for this shape, with its block mask built beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if case.dropout:
        raise NotImplementedError("FlexAttention has no dropout")
    torch.compiler.reset()  # Or the recompilation limit would send later cases to eager mode.
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    rule = (lambda b, h, q, k: k <= q) if case.causal else inputs.rule
    block_mask = None
    if rule is not None:
        batch = 1 if inputs.mask is None else inputs.mask.shape[0]
        block_mask = create_block_mask(
            rule, batch, None, case.shape[2], case.key_length, device=inputs.query.device
        )

    def add_bias(bias: Tensor) -> Callable[..., Tensor]:
        if bias.shape[0] > 1:
            return lambda score, b, h, q, k: score + bias[b, h, q, k]
        shared = bias.squeeze(0)
        return lambda score, b, h, q, k: score + shared[h, q, k]

    def call() -> Tensor:
        bias = inputs.mask if case.mask in BIASES else None
        out = compiled(
            inputs.query,
            inputs.key,
            inputs.value,
            score_mod=None if bias is None else add_bias(bias),
            block_mask=block_mask,
            enable_gqa=case.kv_heads is not None,
        )
        assert isinstance(out, Tensor)
        return out

    return call
