"""`sdpa_ext.flash_attn` against the reference, and `install()`."""

import importlib
import importlib.util
import inspect
import itertools
import sys

import pytest
import torch

import reference
import sdpa_ext.flash_attn as flash_attn
from families import FLASH, BackwardFamilies, assert_launches

HEADS, DIM = 4, 64
QUERIES, KEYS = [37, 0, 150, 9], [70, 5, 150, 4]  # The last has rows that causality leaves empty.
FUNCTIONS = [
    f"flash_attn_{ragged}{packing}func"
    for ragged in ("", "varlen_")
    for packing in ("", "kvpacked_", "qkvpacked_")
]
OPTIONS = {
    "defaults": {},
    "causal": {"causal": True, "softmax_scale": 0.3},
    "window": {"window_size": (20, 3), "softcap": 2.0},
    "causal window": {"causal": True, "window_size": (11, 11), "deterministic": True},
    "slopes": {"alibi_slopes": (HEADS,)},
    "batch slopes": {"alibi_slopes": (len(QUERIES), HEADS), "causal": True},
}


def make_inputs(name, device, dtype):
    """Returns q, k and v, and the lengths of the sequences if they are ragged."""
    torch.manual_seed(0)
    queries, keys, key_heads = (QUERIES, QUERIES, HEADS) if "qkv" in name else (QUERIES, KEYS, 2)
    if "varlen" in name:
        rows_q, rows_k, lengths = (sum(queries),), (sum(keys),), (queries, keys)
    else:
        rows_q, rows_k, lengths = (len(queries), queries[0]), (len(keys), keys[0]), None
    shapes = [(*rows_q, HEADS, DIM), *[(*rows_k, key_heads, DIM)] * 2]
    return [torch.randn(x, device=device, dtype=dtype) for x in shapes], lengths


def call(name, q, k, v, lengths, **options):
    tensors = [q, k, v]
    if "kvpacked" in name:
        first = 0 if "qkv" in name else 1
        tensors[first:] = [torch.stack(tensors[first:], dim=-3)]
    if lengths:
        lengths = lengths[:1] if "qkv" in name else lengths
        offsets = [[0, *itertools.accumulate(x)] for x in lengths]
        tensors += [torch.tensor(x, dtype=torch.int32, device=q.device) for x in offsets]
        tensors += [max(x) for x in lengths]
    return getattr(flash_attn, name)(*tensors, **options)


def one_by_one(q, k, v, lengths, **options):
    slopes = options.get("alibi_slopes")
    if lengths:
        q, k, v = q.split(lengths[0]), k.split(lengths[1]), v.split(lengths[1])
    outs = [
        reference.attention(
            *(x.transpose(0, 1) for x in sequence),
            is_causal=options.get("causal", False),
            scale=options.get("softmax_scale"),
            enable_gqa=True,
            alignment="lower_right",
            window_size=options.get("window_size"),
            softcap=options.get("softcap"),
            alibi_slopes=None if slopes is None else slopes.expand(len(q), -1)[index],
        )[0].transpose(0, 1)
        for index, sequence in enumerate(zip(q, k, v, strict=True))
    ]
    return torch.cat(outs) if lengths else torch.stack(outs)


def step(function, tensors, dtype):
    leaves = [x.detach().to(dtype).requires_grad_() for x in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, tensors[0].flip(-1).to(dtype))


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_outputs_and_gradients(name, case, device):
    dtype = torch.float64 if device == "cpu" else torch.bfloat16
    tensors, lengths = make_inputs(name, device, dtype)
    options = dict(OPTIONS[case])
    if "alibi_slopes" in options:
        options["alibi_slopes"] = torch.rand(options["alibi_slopes"], device=device) * 0.3

    def formula(*leaves):
        return one_by_one(*leaves, lengths, **options)

    kernels = ("portable",) if device == "cpu" else ("flash", "efficient", "decode")
    if case == "batch slopes" and "varlen" in name:
        kernels += ("portable",)  # Each sequence is a call, and one has no queries.
    with assert_launches("forward", "backward", among=kernels):
        results = step(lambda *leaves: call(name, *leaves, lengths, **options), tensors, dtype)
    assert results[0].is_contiguous() and results[0].dtype == dtype
    exact, plain = (step(formula, tensors, x) for x in (torch.float64, dtype))
    for ours, truth, yardstick in zip(results, exact, plain, strict=True):
        assert ours.shape == truth.shape
        assert (ours - truth).norm() <= 2 * (yardstick - truth).norm() + 1e-12 * truth.norm()


def test_the_signatures():
    options = {
        "dropout_p": 0.0,
        "softmax_scale": None,
        "causal": False,
        "window_size": (-1, -1),
        "softcap": 0.0,
        "alibi_slopes": None,
        "deterministic": False,
        "return_attn_probs": False,
    }
    ragged = " cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    leading = [
        "q k v",
        "q kv",
        "qkv",
        "q k v" + ragged,
        "q kv" + ragged,
        "qkv cu_seqlens max_seqlen",
    ]
    for name, required in zip(FUNCTIONS, leading, strict=True):
        expected = dict.fromkeys(required.split(), inspect.Parameter.empty) | options
        expected |= {"block_table": None} if name == "flash_attn_varlen_func" else {}
        parameters = inspect.signature(getattr(flash_attn, name)).parameters
        assert [(x.name, x.default) for x in parameters.values()] == list(expected.items())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_dropout_drops_weights_and_follows_the_seed(name):
    (q, k, v), lengths = make_inputs(name, "cpu", torch.float32)
    outs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(call(name, q * 0, k, torch.ones_like(v), lengths, dropout_p=0.5))
    assert torch.equal(outs[0], outs[1]) and not torch.equal(outs[0], outs[2])
    assert outs[0].mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("deterministic, family", [(False, "flash"), (True, "ordered_flash")])
def test_deterministic_orders_the_backward(name, deterministic, family):
    tensors, lengths = make_inputs(name, "cpu", torch.float32)
    with BackwardFamilies() as asked:
        step(
            lambda *x: call(name, *x, lengths, deterministic=deterministic), tensors, torch.float32
        )
    assert asked.names == {family}


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", ["flash_attn_func", "flash_attn_varlen_func"])
def test_deterministic_repeats_on_the_flash_kernels(name):
    tensors, lengths = make_inputs(name, "cuda", torch.bfloat16)

    def function(*leaves):
        return call(name, *leaves, lengths, deterministic=True)

    with FLASH.selected(), assert_launches("forward", "backward", among=("flash",)):
        first, second = (step(function, tensors, torch.bfloat16) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("case", ["defaults", "batch slopes"])
@pytest.mark.parametrize("name", ["flash_attn_func", "flash_attn_varlen_func"])
def test_inputs_in_the_other_dtype_than_autocasts(name, case):
    tensors, lengths = make_inputs(name, "cpu", torch.float16)
    options = {"alibi_slopes": torch.rand(len(QUERIES), HEADS)} if case == "batch slopes" else {}
    with torch.autocast("cpu", torch.bfloat16):
        found = call(name, *tensors, lengths, **options)
    assert torch.equal(found, call(name, *(x.bfloat16() for x in tensors), lengths, **options))


def test_rows_outside_every_sequence_are_zero_with_batch_slopes():
    q, offsets = torch.randn(20, HEADS, DIM), torch.tensor([2, 9, 16], dtype=torch.int32)
    slopes = torch.rand(HEADS)
    shared, each = (
        flash_attn.flash_attn_varlen_func(q, q, q, offsets, offsets, 7, 7, alibi_slopes=x)
        for x in (slopes, slopes.repeat(2, 1))
    )
    torch.testing.assert_close(each, shared)
    assert not each[:2].any() and not each[16:].any()


def test_compiled():
    qkv, slopes = torch.randn(2, 33, 3, HEADS, DIM), torch.rand(2, HEADS)
    function = flash_attn.flash_attn_qkvpacked_func
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    options = {"causal": True, "alibi_slopes": slopes}
    torch.testing.assert_close(compiled(qkv, **options), function(qkv, **options))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bad_options_are_named(name):
    tensors, lengths = make_inputs(name, "cpu", torch.float32)
    with assert_launches():
        with pytest.raises(NotImplementedError, match="return_attn_probs"):
            call(name, *tensors, lengths, return_attn_probs=True)
        with pytest.raises(ValueError, match=r"alibi_slopes must be \(4,\) or \(4, 4\)"):
            call(name, *tensors, lengths, alibi_slopes=torch.ones(3, HEADS))
        with pytest.raises(ValueError, match=r"must be \(.*heads, dim\)"):
            call(name, *(x[None] for x in tensors), lengths)


def test_other_refusals():
    q, offsets = torch.randn(8, HEADS, DIM), torch.tensor([0, 9, 8], dtype=torch.int32)
    ragged = q, q, q, offsets, offsets, 8, 8
    with pytest.raises(ValueError, match="cu_seqlens_q must rise"):
        flash_attn.flash_attn_varlen_func(*ragged, alibi_slopes=torch.rand(2, HEADS))
    with pytest.raises(ValueError, match=r"qkv must be \(batch, length, 3, heads, dim\)"):
        flash_attn.flash_attn_qkvpacked_func(torch.randn(1, 8, 2, HEADS, DIM))
    with pytest.raises(ValueError, match="k must be a batch of 2"):
        flash_attn.flash_attn_func(q.expand(2, -1, -1, -1), q[None], q[None])
    q = q.view(2, 4, HEADS, DIM)
    with pytest.raises(ValueError, match=r"k must be .* a divisor of 4, dim\), but is \(2, 4, 3,"):
        flash_attn.flash_attn_func(q, q[:, :, :3], q, alibi_slopes=torch.rand(2, HEADS))


@pytest.mark.parametrize("slopes", [None, torch.ones(2, HEADS)], ids=["shared", "each"])
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    "changes, message",
    [
        ({"cu_seqlens_q": [0, 3, 8]}, "cu_seqlens_q must be a tensor, but is a list"),
        ({"cu_seqlens_q": torch.tensor([0.0, 3, 8])}, "cu_seqlens_q must be int32 or int64"),
        ({"cu_seqlens_k": None}, "cu_seqlens_k must be a tensor"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 5, 8])}, r"cu_seqlens_k must be .* shape \(3,\)"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 1])}, "cu_seq(lens)?_k (must|may)"),
        ({"v": torch.zeros(9, HEADS, DIM)}, "(v|value) must"),
        ({"max_seqlen_q": 4}, "max_(seqlen_)?q"),
        ({"max_seqlen_k": -1}, "max_(seqlen_)?k"),
        ({"max_seqlen_k": None}, "max_(seqlen_)?k"),
    ],
)
def test_bad_sequences_are_refused_on_every_path(changes, message, paged, slopes):
    q, offsets = torch.zeros(8, HEADS, DIM), torch.tensor([0, 3, 8])
    k, table = (q[None], torch.zeros(2, 1).int()) if paged else (q, None)
    given = {"q": q, "k": k, "v": k, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    given |= {"max_seqlen_q": 8, "max_seqlen_k": 8}
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        flash_attn.flash_attn_varlen_func(**given | changes, alibi_slopes=slopes, block_table=table)


def test_unpadding_and_padding(device):
    tokens = torch.randn(3, 4, 2, 5, device=device, requires_grad=True)
    mask = torch.tensor([[1, 1, 1, 0], [0, 0, 0, 0], [0, 0, 1, 1]], device=device)
    packed, indices, offsets, longest, used = flash_attn.unpad_input(tokens, mask)
    assert torch.equal(packed, tokens[mask.bool()]) and indices.tolist() == [0, 1, 2, 10, 11]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 3, 5], 3, [3, 0, 2])
    assert offsets.dtype == used.dtype == torch.int32
    padded, real = flash_attn.pad_input(packed, indices, 3, 4), mask[..., None, None]
    assert torch.equal(padded, tokens * real)
    assert torch.equal(torch.autograd.grad(padded.sum(), tokens)[0].long(), real.expand_as(tokens))

    *_, offsets, longest, used = flash_attn.unpad_input(tokens, mask, unused_mask=1 - mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 8, 12], 4, [3, 0, 2])
    with pytest.raises(ValueError, match=r"mask must be \(3, 4\)"):
        flash_attn.unpad_input(tokens, mask.T)


def test_unpadding_rows_of_several_sequences():
    tokens, lengths = torch.arange(10).view(2, 5), torch.tensor([[1, 2, 0, 0, 0], [5, 0, 0, 0, 0]])
    packed, indices, offsets, longest = flash_attn.unpad_input_for_concatenated_sequences(
        tokens, lengths
    )
    assert packed.tolist() == indices.tolist() == [0, 1, 2, 5, 6, 7, 8, 9]
    assert (offsets.tolist(), longest) == ([0, 1, 3, 8], 5)


@pytest.mark.parametrize("row", [[2, 2, 0], [3, -1, 0]])
def test_lengths_that_do_not_fit_their_row_are_refused(row):
    with pytest.raises(ValueError, match="at least 0, and add up to at most the row's 3 tokens"):
        flash_attn.unpad_input_for_concatenated_sequences(torch.zeros(1, 3), torch.tensor([row]))


def test_indexing_with_a_residual():
    rows = torch.randn(3, 2, requires_grad=True)
    chosen, residual = flash_attn.index_first_axis_residual(rows, torch.tensor([2]))
    (chosen.sum() + residual.sum()).backward()
    assert rows.grad.tolist() == [[1, 1], [1, 1], [2, 2]]


@pytest.fixture
def fresh_imports():
    def take_out():
        return {x: sys.modules.pop(x) for x in list(sys.modules) if x.split(".")[0] == "flash_attn"}

    before = take_out()
    yield
    take_out()
    sys.modules.update(before)


def test_install_serves_the_usual_imports(fresh_imports):
    assert flash_attn.install(force=importlib.util.find_spec("flash_attn") is not None)
    import flash_attn as package
    from flash_attn.bert_padding import unpad_input
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    assert package.flash_attn_func is flash_attn.flash_attn_func
    assert unpad_input is package.bert_padding.unpad_input is flash_attn.unpad_input
    assert flash_attn_varlen_func is flash_attn.flash_attn_varlen_func
    assert package.__version__.startswith("2.") and importlib.util.find_spec("flash_attn")
    assert flash_attn.install() and sys.modules["flash_attn"] is package
    with pytest.raises(ModuleNotFoundError, match="flash_attn.layers"):
        importlib.import_module("flash_attn.layers.rotary")


@pytest.mark.parametrize("imported", [False, True])
def test_install_hides_a_real_package_only_if_forced(
    imported, fresh_imports, tmp_path, monkeypatch
):
    (tmp_path / "flash_attn").mkdir()
    for name in ("__init__", "bert_padding"):
        (tmp_path / "flash_attn" / f"{name}.py").write_text("real = True\n", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    if imported:
        importlib.import_module("flash_attn")
    assert not flash_attn.install()
    assert importlib.import_module("flash_attn.bert_padding").real
    assert flash_attn.install(force=True)
    assert importlib.import_module("flash_attn.bert_padding").pad_input is flash_attn.pad_input
