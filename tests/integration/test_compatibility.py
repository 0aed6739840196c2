"""What every later release must keep: the op schemas, and programs saved by earlier ones.

A schema may gain a keyword-only argument with a default, at its end. Nothing else may change.
Each file in saved_programs/ is a module below as one release exported it; never rewrite one.
`PYTHONPATH=tests python tests/integration/test_compatibility.py` adds the current release's.
"""

import pytest
import torch
from target import HERE
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask

import reference
import sdpa_ext
from cases import FP32, Case, Mask
from comparison import assert_accurate
from families import assert_launches

OPTIONS = (
    "float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False, "
    'str alignment="upper_left", int[2] window_size=-1, float? softcap=None, '
    "Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? key_lengths=None"
)
TENSORS = "Tensor query, Tensor key, Tensor value"
RESULTS = "(Tensor out, Tensor lse)"
CALL = (
    f"{TENSORS}, Tensor? attn_mask, Tensor? alibi_slopes, Tensor? sinks, Tensor? key_lengths, "
    "Tensor? cu_seq_q, Tensor? cu_seq_k, SymInt max_q, SymInt max_k, float dropout_p, "
    "float? scale, float softcap, int window_left, int window_right, bool lower_right, str family"
)
GAINED = "bool deterministic=False"
DENSE_SCHEMA = f"({TENSORS}, Tensor? attn_mask=None, {OPTIONS}, {GAINED}) -> {RESULTS}"
SCHEMAS = {
    "flash_attention": DENSE_SCHEMA,
    "efficient_attention": DENSE_SCHEMA,
    "varlen_attention": (
        f"({TENSORS}, Tensor cu_seq_q, Tensor cu_seq_k, SymInt max_q, SymInt max_k, {OPTIONS}, "
        f'str backend="auto", {GAINED}) -> {RESULTS}'
    ),
    "_forward": f"({CALL}) -> (Tensor out, Tensor lse, Tensor statistics, Tensor random_state)",
    "_backward": (
        f"({CALL}, Tensor out, Tensor statistics, Tensor random_state, Tensor grad_out, "
        "Tensor? grad_lse, bool mask_needs_grad) -> "
        "(Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_attn_mask)"
    ),
}
FLEX_CALL = (
    f"{TENSORS}, str program, Tensor[] captured, SymInt[] integers, float[] reals, "
    "Tensor[] block_lists, SymInt query_block, SymInt key_block, float? scale, str family"
)
FLEX_SCHEMAS = {
    "_flex_forward": (
        f"({FLEX_CALL}, bool return_max) -> "
        "(Tensor out, Tensor lse, Tensor statistics, Tensor max_scores)"
    ),
    "_flex_backward": (
        f"({FLEX_CALL}, Tensor out, Tensor statistics, Tensor grad_out, Tensor? grad_lse, "
        "int[] differentiated) -> Tensor[]"
    ),
}
TANGENT_CALL = (
    f"{CALL}, Tensor random_state, Tensor? tangent_query, Tensor? tangent_key, "
    "Tensor? tangent_value, Tensor? tangent_attn_mask, Tensor? tangent_sinks"
)
TANGENT_SCHEMAS = {
    "_jvp": (
        f"({TANGENT_CALL}) -> "
        "(Tensor out, Tensor lse, Tensor statistics, Tensor tangent_out, Tensor tangent_lse)"
    ),
    "_hvp": (
        f"({TANGENT_CALL}, Tensor grad_out, Tensor? grad_lse, bool mask_needs_grad) -> "
        "(Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_attn_mask, "
        "Tensor grad_sinks, Tensor tangent_out, Tensor tangent_lse)"
    ),
}
PINNED = SCHEMAS | FLEX_SCHEMAS | TANGENT_SCHEMAS
NEVER_SAVED = {"_apply_mod", "_emit_mod", "_explain", "_paged_attention"}


def test_every_op_is_pinned():
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    assert {op for namespace, _, op in names if namespace == "sdpa_ext"} == {*PINNED, *NEVER_SAVED}


@pytest.mark.parametrize("name", PINNED)
def test_schema(name):
    assert (
        str(getattr(torch.ops.sdpa_ext, name).default._schema) == f"sdpa_ext::{name}{PINNED[name]}"
    )


SAVED = HERE / "saved_programs"
DENSE = Case(FP32, head_dim=8, queries=6, keys=9, heads=4, kv_heads=2, mask=Mask(shape="HLS"))
CONSTANTS = {
    "is_causal": True,
    "enable_gqa": True,
    "scale": 0.5,
    "alignment": "lower_right",
    "window_size": (4, 0),
    "softcap": 2.0,
}


class EveryOp(torch.nn.Module):
    def forward(self, dense, per_head, key_lengths, ragged, grad_out):
        ops = torch.ops.sdpa_ext
        options = CONSTANTS | per_head
        call = (*dense.values(), *per_head.values(), key_lengths, None, None, 0, 0)
        call = (*call, 0.0, 0.5, 2.0, 4, 0, True, "flash")
        out, lse, statistics, random_state = ops._forward(*call)
        return {
            "flash": ops.flash_attention(**dense, **options, key_lengths=key_lengths),
            "efficient": ops.efficient_attention(**dense, enable_gqa=True),
            "varlen": ops.varlen_attention(**ragged, max_q=16, max_k=16, **options),
            "forward": (out, lse),
            "backward": ops._backward(*call, out, statistics, random_state, grad_out, None, True),
        }


def inputs():
    dense, ragged = DENSE.arguments("cpu"), DENSE.ragged_arguments("cpu", (2, 0, 5), (3, 1, 7))
    return (
        {name: dense[name].requires_grad_() for name in ("query", "key", "value", "attn_mask")},
        {"alibi_slopes": torch.linspace(0.1, 0.4, 4), "sinks": torch.linspace(-1, 2, 4)},
        torch.tensor([9, 7], dtype=torch.int32),
        {name: x for name, x in ragged.items() if torch.is_tensor(x)},
        torch.linspace(-1, 1, 2 * 4 * 6 * 8).view(2, 4, 6, 8),
    )


@pytest.mark.parametrize("release", ["0.1.0"])
def test_a_saved_program_loads_and_runs(release):
    program = torch.export.load(SAVED / f"{release}.pt2")
    held = {str(node.target) for node in program.graph.nodes}
    assert held >= {f"sdpa_ext.{name}.default" for name in SCHEMAS}

    dense, per_head, key_lengths, ragged, grad_out = given = inputs()
    with assert_launches("forward", "backward"), torch.no_grad():
        results = program.module()(*given)

    full = dense | CONSTANTS | per_head | {"key_lengths": key_lengths}
    for name, arguments in {
        "flash": full,
        "efficient": dense | {"enable_gqa": True},
        "varlen": ragged | CONSTANTS | per_head | {"max_q": 16, "max_k": 16},
        "forward": full,
    }.items():
        assert_accurate(dict(zip(("out", "lse"), results[name], strict=True)), arguments)
    gradients = dict(zip(("dq", "dk", "dv", "dmask"), results["backward"], strict=True))
    assert_accurate(gradients, full, grad_out)


def later_ops(flex, attend, query, key, value, table):
    """Traced, this holds the ops of FlexAttention and of higher derivatives."""

    def plain(query):
        return attend(query, key, value, is_causal=True, softcap=2.0)[0].sin().sum()

    leaves = [x.detach().requires_grad_() for x in (query, key, value, table)]
    first = torch.autograd.grad(flex(*leaves).sin().sum(), leaves)
    return *first, *torch.func.jvp(torch.func.grad(plain), (query,), (query.cos(),))


def later_inputs():
    tensors = Case(FP32, head_dim=8, queries=6, keys=9).arguments("cpu").values()
    return *(x.detach() for x in tensors), torch.linspace(-1, 1, 18).view(2, 9)


@pytest.mark.parametrize("release", ["0.1.0"])
def test_a_saved_program_of_the_later_ops(release):
    program = torch.export.load(SAVED / f"{release}-later-ops.pt2")
    held = {str(node.target) for node in program.graph.nodes}
    assert held >= {f"sdpa_ext.{name}.default" for name in PINNED.keys() - SCHEMAS.keys()}

    def formula(query, key, value, table):
        distance = torch.arange(6)[:, None] - torch.arange(9)
        return reference.attention(query, key, value, table[:, distance.abs()], is_causal=True)[0]

    expected = later_ops(formula, reference.attention, *(x.double() for x in later_inputs()))
    found = program.module()(*later_inputs())
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


def trace_later_ops():
    causal = create_block_mask(lambda b, h, q, k: k <= q, None, None, 6, 9, "cpu")

    def flex(query, key, value, table):
        def learned(score, batch, head, row, column):
            return score + table[head, (row - column).abs()]

        return sdpa_ext.flex_attention(query, key, value, learned, causal)

    def function(*tensors):
        return later_ops(flex, torch.ops.sdpa_ext.flash_attention, *tensors)

    return make_fx(function)(*later_inputs())


if __name__ == "__main__":
    torch.fx.config.do_not_emit_stack_traces = True  # They would name this machine's paths.
    modules = {"": (EveryOp(), inputs()), "-later-ops": (trace_later_ops(), later_inputs())}
    for suffix, (module, given) in modules.items():
        path = SAVED / f"{sdpa_ext.__version__}{suffix}.pt2"
        if not path.exists():
            with torch.no_grad():
                exported = torch.export.export(module, given)
            exported.example_inputs = None
            with open(path, "xb") as file:
                torch.export.save(exported, file)
