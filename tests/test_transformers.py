"""`attn_implementation="sdpa_ext"` against Hugging Face's eager attention, on random models."""

import copy
import importlib.util
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sdpa_ext.transformers
from families import BackwardFamilies, assert_launches

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason="transformers is not installed"
)

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # Scores large enough for a softcap or a wrong window to show.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED_LAYERS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "gemma2": {**MIXED_LAYERS, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_oss": {**MIXED_LAYERS, **EXPERTS},
}
OTHER_WINDOWED_MODELS = {
    "gemma3_text": MIXED_LAYERS,
    "mistral": {"sliding_window": 8},
    "mixtral": {"sliding_window": 8, **EXPERTS},
    "qwen2": {**MIXED_LAYERS, "use_sliding_window": True},
    "qwen3": {**MIXED_LAYERS, "use_sliding_window": True},
    "phimoe": {"sliding_window": 8, **EXPERTS},  # Does not pass its window on.
}


def eager_and_ours(model_type, device, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    sdpa_ext.transformers.register()
    config = AutoConfig.for_model(
        model_type, **SIZES | (MODELS | OTHER_WINDOWED_MODELS)[model_type] | changes
    )
    return twins(AutoModelForCausalLM, config, device, experts_implementation="eager")


def twins(factory, config, device, **options):
    models = []
    for name in ("eager", "sdpa_ext"):
        torch.manual_seed(0)
        model = factory.from_config(copy.deepcopy(config), attn_implementation=name, **options)
        models.append(model.to(device).eval())
    return models


def batch(padding, device, length=24):
    tokens = torch.randint(2, 97, (3, length), generator=torch.Generator().manual_seed(0))
    real = torch.arange(length) < torch.tensor([[length], [length - 5], [7]])
    real = {"none": torch.ones_like(real), "right": real, "left": real.flip(1)}[padding]
    return {"input_ids": (tokens * real).to(device), "attention_mask": real.long().to(device)}


def step(model, inputs):
    """The logits of the real tokens, and every parameter's gradient."""
    logits = model(**inputs).logits[inputs["attention_mask"].bool()]
    logits.logsumexp(-1).mean().backward()
    return {"logits": logits} | {name: x.grad for name, x in model.named_parameters()}


def assert_same_step(eager, ours, inputs):
    with assert_launches("forward", "backward"):
        results = step(ours, inputs)
    torch.testing.assert_close(results, step(eager, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("model_type", MODELS)
def test_logits_and_gradients(model_type, padding, device):
    assert_same_step(*eager_and_ours(model_type, device), batch(padding, device))


@pytest.mark.parametrize("model_type", OTHER_WINDOWED_MODELS)
def test_other_models_with_a_window(model_type):
    assert_same_step(*eager_and_ours(model_type, "cpu"), batch("none", "cpu"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding, length", [("none", 5), ("none", 24), ("left", 24)])
@pytest.mark.parametrize("model_type", MODELS)
def test_generate(model_type, padding, length, cache, device):
    eager, ours = eager_and_ours(model_type, device)
    options = batch(padding, device, length) | {
        "max_new_tokens": 8,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with assert_launches("forward"):
        generated = ours.generate(**options)
    expected = eager.generate(**options)
    assert torch.equal(generated.sequences, expected.sequences)
    torch.testing.assert_close(generated.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", MODELS)
def test_prompt_fed_in_chunks(model_type):
    def last_chunk(model):
        first, second = batch("none", "cpu")["input_ids"].split([14, 10], dim=1)
        cache = model(first, use_cache=True).past_key_values
        return model(second, past_key_values=cache).logits

    eager, ours = eager_and_ours(model_type, "cpu")
    torch.testing.assert_close(last_chunk(ours), last_chunk(eager), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding", ["none", "right"])
def test_position_bias_and_cross_attention(padding):
    from transformers import AutoModelForSeq2SeqLM, T5Config

    sdpa_ext.transformers.register()
    config = T5Config(vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    inputs = batch(padding, "cpu")
    inputs["decoder_input_ids"] = inputs["input_ids"]
    assert_same_step(*twins(AutoModelForSeq2SeqLM, config, "cpu"), inputs)


def test_options_reach_the_kernels_without_a_mask(monkeypatch):
    calls, attention = [], sdpa_ext.attention

    def record(query, key, value, mask, *arguments, **options):
        calls.append((key.size(1), mask, options["window_size"], options["sinks"].shape))
        return attention(query, key, value, mask, *arguments, **options)

    monkeypatch.setattr(sdpa_ext, "attention", record)
    eager_and_ours("gpt_oss", "cpu")[1](**batch("none", "cpu"))
    assert calls == [(2, None, (7, -1), (4,)), (2, None, (-1, -1), (4,))]


def test_other_implementations_are_checked_as_before():
    model = eager_and_ours("gpt_oss", "cpu")[0]
    with pytest.raises(ValueError, match="does not support"):
        model.set_attn_implementation("sdpa")
    model.set_attn_implementation("sdpa_ext")
    with assert_launches("forward"):
        model(**batch("none", "cpu"))


@pytest.mark.parametrize(
    "name", ["block_indices", "block_table", "indices", "read_index", "sinks", "never_heard_of"]
)
def test_unsupported_argument_is_refused(name):
    model, inputs = eager_and_ours("llama", "cpu")[1], batch("none", "cpu")
    with pytest.raises(NotImplementedError, match=f"LlamaAttention passes `{name}`"):
        model(**inputs, **{name: torch.zeros(1)})
    assert torch.equal(model(**inputs, **{name: None}).logits, model(**inputs).logits)


def test_arguments_for_other_layers_pass():
    eager, ours = eager_and_ours("llama", "cpu")
    inputs = batch("right", "cpu")
    inputs |= {"token_type_ids": torch.zeros(3, 24), "num_items_in_batch": 50}
    assert_same_step(eager, ours, inputs | {"output_hidden_states": True})


def test_a_layer_called_alone_is_causal():
    model = eager_and_ours("mistral", "cpu")[1].model
    hidden = torch.randn(1, 24, 64)
    angles = model.rotary_emb(hidden, torch.arange(24)[None])
    alone = model.layers[0](hidden, position_embeddings=angles)
    within = model(inputs_embeds=hidden, output_hidden_states=True).hidden_states[1]
    torch.testing.assert_close(alone, within)


def test_a_layer_with_no_mask_that_does_not_say_is_not_causal():
    from transformers import AttentionInterface

    sdpa_ext.transformers.register()
    query, key, value = torch.randn(3, 1, 2, 8, 16)
    out, _ = AttentionInterface()["sdpa_ext"](torch.nn.Module(), query, key, value, None)
    expected = torch.softmax(query @ key.mT / 4, dim=-1) @ value
    torch.testing.assert_close(out, expected.transpose(1, 2))


def hide_one_key(mask):
    mask = mask.clone()
    mask[..., 3] = torch.finfo(mask.dtype).min
    return mask


def write_through_a_view(mask):
    mask[:, :, 5:].narrow(3, 2, 1).fill_(-1e4)
    return mask


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize(
    "edit",
    [hide_one_key, write_through_a_view, lambda x: x + torch.arange(24), lambda x: x.mT.mT],
)
def test_a_model_without_sdpa_gets_eagers_mask(edit, padding):
    def edit_mask(layer, args, kwargs):
        return args, kwargs | {"attention_mask": edit(kwargs["attention_mask"])}

    models = eager_and_ours("gpt_oss", "cpu")
    for model in models:
        model.model.layers[1].register_forward_pre_hook(edit_mask, with_kwargs=True)
    assert_same_step(*models, batch(padding, "cpu"))


def mask_of_first_layer(model, inputs):
    masks = []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model(**inputs)
    return masks[0]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "copy",
    [
        torch.tensor,
        torch.ones(1).new_tensor,
        lambda x: torch.asarray(x, copy=True),
        lambda x: torch.as_tensor(x, dtype=torch.uint8),
        lambda x: x.as_subclass(torch.Tensor).clone(),
    ],
)
def test_a_read_that_bypasses_the_building_of_a_mask_raises(copy):
    mask = mask_of_first_layer(eager_and_ours("llama", "cpu")[1], batch("none", "cpu"))
    assert mask.untyped_storage().data_ptr() == mask.untyped_storage().data_ptr() != 0
    with pytest.raises(RuntimeError, match=r"give them mask.clone\(\)"):
        copy(mask)
    assert copy(mask.clone()).sum() == copy(mask).sum() == 3 * 24 * 25 / 2


def test_a_model_with_sdpa_gets_its_bool_mask():
    masks, model = [], eager_and_ours("mistral", "cpu")[1]
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"].clone()), with_kwargs=True
    )
    model(**batch("none", "cpu"))
    torch.testing.assert_close(masks, [torch.ones(3, 1, 24, 24, dtype=torch.bool).tril().triu(-7)])


def checkpointed_gpt2(reentrant):
    """It hands its layers the mask by position, so a checkpoint saves it."""
    from transformers import AutoModelForCausalLM, GPT2Config

    sdpa_ext.transformers.register()
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = GPT2Config(vocab_size=97, n_embd=32, n_layer=2, n_head=2, **no_dropout)
    eager, ours = twins(AutoModelForCausalLM, config, "cpu")
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    return eager, ours


HOOKS = {
    "identity": (lambda x: x, lambda x: x),
    "detach": (lambda x: x.detach(), lambda x: x),
    "copy": (lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x), lambda x: x),
    "storage": (
        lambda x: (x.dtype, x.untyped_storage(), x.storage_offset(), x.shape, x.stride()),
        lambda parts: torch.empty(0, dtype=parts[0]).set_(*parts[1:]),
    ),
}


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_mask_saved_by_a_checkpoint_under_hooks(reentrant, hooks):
    eager, ours = checkpointed_gpt2(reentrant)
    with torch.autograd.graph.saved_tensors_hooks(*HOOKS[hooks]):
        assert_same_step(eager, ours, batch("none", "cpu"))


def test_the_profiler_records_shapes_beside_an_unbuilt_mask():
    model = checkpointed_gpt2(reentrant=True)[1]
    with torch.profiler.profile(record_shapes=True) as profile:
        step(model, batch("none", "cpu"))
    shapes = [event.input_shapes for event in profile.events() if event.name == "aten::addmm"]
    assert shapes and all(len(each[1]) == len(each[2]) == 2 for each in shapes)


def test_a_mask_read_after_a_checkpointed_layer():
    eager, ours = eager_and_ours("llama", "cpu")
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})

    def read_mask(layer, args, kwargs):
        assert kwargs["attention_mask"][0, 0, -1].all()

    ours.model.layers[1].register_forward_pre_hook(read_mask, with_kwargs=True)
    assert_same_step(eager, ours, batch("none", "cpu"))


@pytest.mark.parametrize("target", ["cpu", "meta"])
def test_a_mask_moves_without_being_built(target):
    mask = mask_of_first_layer(eager_and_ours("llama", "cpu")[1], packed("positions", "cpu"))
    with Operations() as operations:
        moved = mask.to(target, non_blocking=True).contiguous()
    assert not operations.made_mask
    assert (moved.clone().shape, moved.clone().device.type) == ((1, 1, TOTAL, TOTAL), target)


def compile_whole(model):
    model.compile(backend="eager", fullgraph=True)


def compile_layers(model):
    def only_the_ragged_kernel(graph, inputs):
        assert "sdpa_ext.varlen_attention" in graph.code
        return graph

    for layer in model.model.layers:
        layer.compile(backend=only_the_ragged_kernel, fullgraph=True)


@pytest.mark.parametrize("padded", [False, True])
def test_compiled(padded):
    torch.compiler.reset()
    eager, ours = eager_and_ours("gpt_oss" if padded else "gemma2", "cpu")
    ours.set_experts_implementation("batched_mm" if padded else "eager")
    compile_whole(ours)
    inputs = batch("left", "cpu")
    real = inputs["attention_mask"].bool() if padded else inputs.pop("attention_mask") >= 0
    with assert_launches("forward"):
        logits = ours(**inputs).logits
    torch.testing.assert_close(logits[real], eager(**inputs).logits[real], rtol=1e-4, atol=1e-4)


def test_exported():
    eager, ours = eager_and_ours("gemma2", "cpu")
    example, inputs = (batch(x, "cpu") | {"use_cache": False} for x in ("none", "right"))
    program = torch.export.export(ours, (), example).module()
    with assert_launches("forward"):
        logits = program(**inputs).logits
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(logits[real], eager(**inputs).logits[real], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_per_sample_gradients(model_type):
    def gradients(model):
        def loss(weights, tokens):
            logits = torch.func.functional_call(model, weights, tokens[None]).logits
            return logits.logsumexp(-1).mean()

        each = torch.vmap(torch.func.grad(loss), (None, 0))
        return each(dict(model.named_parameters()), batch("none", "cpu")["input_ids"])

    eager, ours = eager_and_ours(model_type, "cpu")
    with assert_launches("forward", "backward"):
        results = gradients(ours)
    torch.testing.assert_close(results, gradients(eager), rtol=1e-4, atol=1e-4)


LENGTHS = [19, 1, 30, 23]
TOTAL = sum(LENGTHS)  # A prime, so that only a mask has two sides of this size.


def packed(form, device, rows=1):
    tokens = torch.randint(2, 97, (rows, TOTAL), generator=torch.Generator().manual_seed(0))
    positions = torch.cat([torch.arange(x) for x in LENGTHS]).expand(rows, -1)
    inputs = {"input_ids": tokens.to(device), "position_ids": positions.to(device)}
    if form == "positions":
        return inputs | {"use_cache": False}
    offsets = torch.tensor([0, *itertools.accumulate(LENGTHS * rows)], device=device).int()
    inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    if form == "offsets":  # With a cache, transformers does not look at the positions.
        return inputs | {"use_cache": True}
    return inputs | {"use_cache": False, "max_length_q": 30, "max_length_k": 30}


def packed_step(model, inputs):
    logits = model(**inputs).logits
    logits.logsumexp(-1).mean().backward()
    return {"logits": logits} | {name: x.grad for name, x in model.named_parameters()}


def step_of_each_document(model, tokens):
    parts = [model(x).logits for x in tokens.split(LENGTHS, dim=1)]
    logits = torch.cat(parts, dim=1)
    logits.logsumexp(-1).mean().backward()
    return {"logits": logits} | {name: x.grad for name, x in model.named_parameters()}


class Operations(TorchDispatchMode):
    """Records the operations that run, and whether any fills a tensor of a mask's size."""

    def __init__(self):
        super().__init__()
        self.names, self.made_mask = [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(func.overloadpacket.__name__)
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.shape[-2:] == (TOTAL, TOTAL):
                self.made_mask |= any(x.stride())
        return result

    def host_reads(self):
        return sum(x in ("_local_scalar_dense", "nonzero", "is_nonzero") for x in self.names)


@pytest.mark.parametrize("form, rows", [("positions", 2), ("offsets", 1), ("both", 1), ("both", 2)])
@pytest.mark.parametrize("model_type", MODELS)
def test_packed_batches_need_no_mask(model_type, form, rows, device):
    eager, ours = eager_and_ours(model_type, device)
    inputs = packed(form, device, rows)
    with Operations() as operations, assert_launches("forward", "backward"):
        results = packed_step(ours, inputs)
    assert not operations.made_mask
    if form == "positions":  # Some versions of GPT-OSS do not look for restarts.
        expected = packed_step(eager, inputs)
    else:
        expected = step_of_each_document(eager, inputs["input_ids"])
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("given, family", [(None, "flash"), (True, "ordered_flash")])
def test_deterministic_orders_the_backward(given, family):
    _, ours = eager_and_ours("llama", "cpu")
    with BackwardFamilies() as asked:
        ours(torch.arange(12)[None], deterministic=given).logits.sum().backward()
    assert asked.names == {family}


@pytest.mark.parametrize("form", ["positions", "offsets", "both"])
def test_packed_batches_do_not_synchronise_in_each_layer(form):
    counts = []
    for layers in (1, 3):
        model = eager_and_ours("llama", "cpu", num_hidden_layers=layers)[1]
        with Operations() as operations:
            model(**packed(form, "cpu"))
        counts.append(operations.host_reads())
    assert counts[0] == counts[1]


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["positions", "both"])
def test_packed_layers_in_bfloat16_never_wait_for_the_gpu(form):
    eager, ours = eager_and_ours("llama", "cuda", head_dim=64)
    inputs = packed(form, "cuda")
    layers = ours.bfloat16().model.layers
    layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    layers[-1].register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        with assert_launches("forward", among=("flash", "efficient", "decode")):
            logits = ours(**inputs).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    exact = eager(**packed("positions", "cuda")).logits
    rounded = eager.bfloat16()(**packed("positions", "cuda")).logits
    assert (logits - exact).norm() <= 2 * (rounded - exact).norm()


@pytest.mark.parametrize(
    "compile_model, form",
    [(compile_whole, "positions"), (compile_whole, "both"), (compile_layers, "positions")],
)
def test_packed_and_compiled(compile_model, form):
    torch.compiler.reset()
    eager, ours = eager_and_ours("gemma2", "cpu")
    compile_model(ours)
    inputs = packed(form, "cpu")
    expected = step_of_each_document(eager, inputs["input_ids"])
    torch.testing.assert_close(packed_step(ours, inputs), expected, rtol=1e-4, atol=1e-4)


def test_offsets_beside_a_padding_mask():
    eager, ours = eager_and_ours("llama", "cpu")
    inputs = packed("offsets", "cpu")
    real = torch.arange(TOTAL)[None] < TOTAL - 4
    logits = ours(**inputs, attention_mask=real.long()).logits
    expected = step_of_each_document(eager, inputs["input_ids"])["logits"]
    torch.testing.assert_close(logits[real], expected[real], rtol=1e-4, atol=1e-4)


def test_offsets_in_an_encoder():
    from transformers import AutoModelForMaskedLM, ModernBertConfig

    sdpa_ext.transformers.register()
    config = ModernBertConfig(**SIZES, local_attention=8, cls_token_id=1, sep_token_id=1)
    eager, ours = twins(AutoModelForMaskedLM, config, "cpu")
    inputs = packed("both", "cpu")
    with Operations() as operations:
        results = packed_step(ours, inputs)
    assert not operations.made_mask
    expected = step_of_each_document(eager, inputs["input_ids"])
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


def test_offsets_that_cannot_apply_are_refused():
    model, inputs = eager_and_ours("llama", "cpu")[1], packed("offsets", "cpu")
    with pytest.raises(ValueError, match="both cu_seq_lens_q and cu_seq_lens_k"):
        model(**inputs | {"cu_seq_lens_k": None})
    cache = model(**inputs).past_key_values
    with pytest.raises(NotImplementedError, match="`cu_seq_lens_q`.* 73 queries and 146 keys"):
        model(**inputs, past_key_values=cache)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "offsets",
    [
        [0, 19, TOTAL],
        [0, 100, 2 * TOTAL],
        [0, TOTAL, 19, 100],
        [0, TOTAL, 200],
        [-3, 0, TOTAL, 100],
    ],
)
def test_offsets_must_reach_each_row_in_order(offsets, padded):
    model, inputs = eager_and_ours("llama", "cpu")[1], packed("offsets", "cpu", rows=2)
    inputs |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor(offsets))
    real = (torch.arange(TOTAL) < TOTAL - padded).expand(2, -1)
    with pytest.raises(RuntimeError, match="cu_seq_lens_q must rise through the flattened batch"):
        model(**inputs, attention_mask=real.long())


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "of_keys, message",
    [
        ([0, TOTAL], r"cu_seq_lens_k must be int32 or int64 of shape \(3,\)"),
        ([0, 19.5, TOTAL], "cu_seq_lens_k must be int32 or int64"),
        ([0, 30, TOTAL], "cu_seq_lens_k must equal cu_seq_lens_q"),
    ],
)
def test_the_keys_offsets_must_match_the_queries(of_keys, message, padded):
    model, inputs = eager_and_ours("llama", "cpu")[1], packed("offsets", "cpu")
    inputs |= {
        "cu_seq_lens_q": torch.tensor([0, 19, TOTAL]),
        "cu_seq_lens_k": torch.tensor(of_keys),
    }
    real = torch.arange(TOTAL)[None] < TOTAL - padded
    with pytest.raises((RuntimeError, ValueError), match=message):
        model(**inputs, attention_mask=real.long())


def test_generate_batch_refuses_a_layer_that_makes_its_own_mask():
    from transformers import (
        AutoModelForCausalLM,
        ContinuousBatchingConfig,
        DogeConfig,
        GenerationConfig,
    )

    sdpa_ext.transformers.register()
    model = AutoModelForCausalLM.from_config(DogeConfig(**SIZES), attn_implementation="sdpa_ext")
    (result,) = model.generate_batch(
        [[5, 6, 7]],
        GenerationConfig(max_new_tokens=2, eos_token_id=-1, pad_token_id=0),
        continuous_batching_config=ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16),
        progress_bar=False,
    ).values()
    assert "DogeAttention passes `attention_mask`" in result.error


@pytest.mark.parametrize("model_type", [*MODELS, "mistral", "phimoe"])
@pytest.mark.parametrize("most_tokens", [11, 64], ids=["chunked", "whole"])
def test_generate_batch_writes_what_eager_generate_does(model_type, most_tokens, device):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    eager, ours = eager_and_ours(model_type, device)
    prompts = [
        row[:length]
        for row, length in zip(batch("none", device)["input_ids"], (24, 3, 13), strict=True)
    ]
    greedy = GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = [eager.generate(x[None], greedy)[0, len(x) :].tolist() for x in prompts]
    sizes = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=most_tokens)
    with assert_launches("forward"):
        results = ours.generate_batch(
            [x.tolist() for x in prompts],
            greedy,
            continuous_batching_config=sizes,
            progress_bar=False,
        )
    assert [x.generated_tokens for x in results.values()] == expected
    assert ours.config._attn_implementation == "sdpa_ext"
