"""On a CPU the learner recomputes, and the heap is trimmed, only where memory is short."""

import pytest
import transformers

from rollwright.config import read_config
from rollwright.memory.estimate import Workload
from rollwright.memory.plan import plan_memory
from rollwright.memory.target import Target
from rollwright.models import device as device_module


@pytest.fixture(scope="module")
def plan_for(tmp_path_factory):
    """For SmolLM2-135M's shape, with 8 prompts, 8 samples and 128 new tokens."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    shape = transformers.LlamaConfig(**sizes, num_hidden_layers=30, vocab_size=49152, tie_word_embeddings=True)
    shape.save_pretrained(folder := tmp_path_factory.mktemp("shape"))
    rollout = {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 128}
    config = read_config({"model": str(folder), "data": ["a"], "reward": "exact", "rollout": rollout}, {})
    return lambda gb, prompt=150: plan_memory(config, Workload(prompt), Target("cpu", "float32", int(gb * 1e9)))


@pytest.mark.parametrize(
    ("gb", "prompt", "tokens", "recompute"),
    [(16, 150, 1280, False), (16, 600, 2560, False), (4.6, 150, 1280, "partly"), (3.2, 150, 320, "partly")],
)
def test_the_less_memory_there_is_the_more_is_recomputed(plan_for, gb, prompt, tokens, recompute):
    plan = plan_for(gb, prompt)
    assert plan.fits
    assert (plan.micro_batch_tokens, plan.recompute) == (tokens, recompute)


def test_freed_memory_is_kept_only_where_the_next_phase_fits_on_top_of_it(plan_for):
    roomy, tight = plan_for(16), plan_for(4)
    assert tight.fits
    assert roomy.untrimmed_bytes > roomy.peak
    assert tight.untrimmed_bytes + tight.learning().items["activations"] < 4e9


def test_a_device_trims_only_a_process_that_is_larger_than_allowed(device, monkeypatch):
    trims = []
    monkeypatch.setattr(device_module, "release_free_memory", lambda: trims.append(device.untrimmed_bytes))
    for device.untrimmed_bytes in (1 << 50, 1000):
        device.tidy()
    assert trims == [1000]
