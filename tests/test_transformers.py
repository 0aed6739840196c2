"""`attn_implementation="sdpa_ext"` against Hugging Face's eager attention, on random models."""

import copy
import importlib.util

import pytest
import torch

import sdpa_ext.transformers
from families import assert_launches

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


def eager_and_ours(model_type, device):
    from transformers import AutoConfig, AutoModelForCausalLM

    sdpa_ext.transformers.register()
    config = AutoConfig.for_model(
        model_type, **SIZES, **(MODELS | OTHER_WINDOWED_MODELS)[model_type]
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


def test_packed_documents():
    inputs = batch("none", "cpu")
    inputs |= {"attention_mask": None, "position_ids": torch.arange(24)[None] % 10}
    eager, ours = (x(**inputs, use_cache=False).logits for x in eager_and_ours("gemma2", "cpu"))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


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


def test_unsupported_argument_is_refused():
    with pytest.raises(NotImplementedError, match="block_indices"):
        eager_and_ours("llama", "cpu")[1](**batch("none", "cpu"), block_indices=torch.zeros(1))
