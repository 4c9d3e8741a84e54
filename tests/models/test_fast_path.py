"""The comparison at load time, against models and kernels with a planted fault."""

import pytest
import torch
import transformers

from rollwright import InputError
from rollwright.models.attention import BlockAttention
from rollwright.models.blockwise import Scoring
from rollwright.models.comparison import TOLERANCES, Probe, kernel_gap, logprob_gap
from rollwright.models.fast_path import wrap_model
from rollwright.models.language_model import PackedModel, PlainModel
from rollwright.models.pretrained import reading
from tests import tiny


def is_packed(module):
    return module.config._attn_implementation == "rollwright"


def test_the_log_says_why_a_model_is_slow(caplog):
    wrap_model(tiny.make_model("lfm2"))
    assert "slow path" in caplog.text
    assert "conv" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_faint_leak_between_neighbours_is_found_in_any_type(dtype):
    model = tiny.make_model(spread=0).to(dtype)
    assert isinstance(wrap_model(model), PackedModel)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, x: x + x.cumsum(1) * 0.01)
    assert isinstance(wrap_model(model), PlainModel)


def test_a_near_uniform_model_does_not_hide_a_fault():
    model = tiny.make_model("qwen2")
    model.lm_head.weight.data.mul_(1e-6)
    assert isinstance(wrap_model(model), PackedModel)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, x: x * 1.1 if is_packed(module) else x)
    assert isinstance(wrap_model(model), PlainModel)


def test_a_fault_in_the_backward_pass_alone_is_found_on_a_frozen_model(caplog):
    model = tiny.make_model().requires_grad_(False)
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, x: x.detach() if is_packed(module) else x)
    assert isinstance(wrap_model(model), PlainModel)
    assert "gradient" in caplog.text


def test_a_probe_that_happens_to_magnify_rounding_does_not_hide_a_fault():
    def magnify(module, args):
        is_touchy = (args[0] - touchy).norm(dim=-1, keepdim=True) < 0.1
        return (torch.where(is_touchy, (args[0] * 300).sin(), args[0]),)

    model = tiny.make_model(vocab_size=2000).bfloat16()
    touchy = model.get_input_embeddings().weight[Probe.of(model, None, 0).text[1].ids[0]].detach()
    model.model.layers[0].register_forward_pre_hook(magnify)
    assert isinstance(wrap_model(model), PackedModel)
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, x: x.detach() if is_packed(module) else x)
    assert isinstance(wrap_model(model), PlainModel)


def test_only_half_precision_is_forgiven_a_stray_logprob_and_never_one_that_is_not_finite():
    expected, stray = torch.zeros(28), torch.eye(28)[3]
    assert logprob_gap(7 * stray, expected, torch.bfloat16) == 0
    assert logprob_gap(7 * stray, expected, torch.float32) == 0.25
    assert not logprob_gap(torch.where(stray > 0, -torch.inf, 0), expected, torch.bfloat16) <= 1


def test_a_long_window_that_one_layer_keeps_from_the_attention_function_is_found():
    kinds = ["sliding_attention"] * 2
    model = tiny.make_model("gemma3_text", sliding_window=64, layer_types=kinds)
    assert isinstance(wrap_model(model), PackedModel)
    model.model.layers[0].self_attn.sliding_window = None
    assert isinstance(wrap_model(model), PlainModel)


@pytest.mark.parametrize("family", ["gemma3_text", "phi3"])
def test_the_model_is_left_as_it_was(family):
    model, ids = tiny.make_model(family, sliding_window=40), tiny.random_ids(70, 0)
    policy, untouched = wrap_model(model), tiny.make_model(family, sliding_window=40)
    assert model.config.to_dict() == policy.model.config.to_dict() == untouched.config.to_dict()
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(tiny.plain_logits(model, ids), tiny.plain_logits(untouched, ids))


@pytest.mark.parametrize("where", ["plain", "packed"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_lack_of_memory_is_no_reason_for_the_slow_path(error, where):
    def fail(module, args):
        if is_packed(module) == (where == "packed"):
            raise error

    model = tiny.make_model()
    model.model.layers[0].mlp.register_forward_pre_hook(fail)
    with pytest.raises(type(error), match=str(error)):
        wrap_model(model)


def test_a_lack_of_memory_is_not_blamed_on_the_weights():
    with pytest.raises(torch.OutOfMemoryError), reading("tiny", "weights"):
        raise torch.OutOfMemoryError("full")


def test_a_model_that_overflows_in_float16_is_refused_with_the_way_on():
    model = tiny.make_model().half()
    assert isinstance(wrap_model(model), PackedModel)
    model.model.layers[0].mlp.down_proj.weight.data.fill_(6e4)
    with pytest.raises(InputError, match=r'model\.dtype = "float32"'):
        wrap_model(model)


def test_a_model_that_sees_later_tokens_is_refused():
    sizes = {"vocab_size": 56, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pytest.raises(InputError, match="not a causal language model"):
        wrap_model(transformers.BertLMHeadModel(transformers.BertConfig(**sizes)).eval())


async def test_a_model_whose_cache_is_wrong_is_sampled_without_it(device, caplog):
    model, asked = tiny.make_model("lfm2"), tiny.request([3, 4, 5])
    model.register_forward_pre_hook(lambda module, args, named: (args, named | {"cache": None}), with_kwargs=True)
    assert tiny.gap(model, asked, await tiny.make_engine(wrap_model(model), device).generate(asked)) < 1e-4
    assert "without a cache" in caplog.text


@pytest.mark.parametrize("fault", ["none", "window", "gradient"])
def test_a_kernel_is_held_to_its_own_rounding_in_bfloat16(fault):
    class Kernel(BlockAttention):
        def __call__(self, query, key, value, scoring):
            key = 0.9 * key + 0.1 * key.detach() if fault == "gradient" else key
            return super().__call__(query, key, value, Scoring(scoring.scale, scoring.window + (fault == "window")))

    like = tuple(torch.empty(1, heads, 8, dtype=torch.bfloat16) for heads in (4, 2, 2))
    assert (kernel_gap(Kernel, like, Scoring(1.0, 4)) < TOLERANCES[torch.bfloat16].kernel) == (fault == "none")
