"""Each server on CUDA, with random weights so that nothing is downloaded.

A server is looked for in `ROLLWRIGHT_TEST_<KIND>`, an interpreter, and then in this environment.
"""

import importlib.util
import os

import pytest
import torch

import rollwright
from tests import tiny
from tests.conftest import rows_of

pytestmark = pytest.mark.gpu
KINDS = ["vllm", "sglang", "lmdeploy"]
# The servers' kernels take few sizes.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "max_position_embeddings": 1024}
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 8}
LITTLE_MEMORY = {
    "vllm": {"gpu_memory_utilization": 0.2, "enforce_eager": True},
    "sglang": {"mem_fraction_static": 0.2},
    "lmdeploy": {"cache_max_entry_count": 0.1, "eager_mode": True},
}


def engine(kind, **settings):
    if not (python := os.environ.get(f"ROLLWRIGHT_TEST_{kind.upper()}")) and not importlib.util.find_spec(kind):
        pytest.skip(f"{kind} is not installed, and ROLLWRIGHT_TEST_{kind.upper()} is not set")
    return {"kind": kind, "python": python, "max_running": 16, "options": LITTLE_MEMORY[kind], **settings}


def need_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"fewer than {count} GPUs")


def on_cuda(folder, family="qwen3", **sizes):
    model = tiny.make_model(family, spread=0.03, **(sizes or SIZES)).to(torch.bfloat16)
    return {"name": tiny.save_model(folder, model), "device": "cuda", "dtype": "bfloat16"}


def check(rows, caplog):
    assert [row["weights/version"] for row in rows] == [1, 2]
    assert all(row["mismatch/k3_kl"] < 0.005 and row["optim/grad_norm"] > 0 for row in rows)
    assert rows[-1]["engine/restarts"] == 0
    assert "goes by disk" not in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_two_steps_with_weights_shared_on_one_gpu(kind, run_settings, tmp_path, caplog):
    model = on_cuda(tmp_path / "model", "qwen3_moe", **SIZES, **EXPERTS)
    check(rollwright.train(run_settings, model=model, engine=engine(kind, transport="stream")).metrics, caplog)


@pytest.mark.parametrize("kind", KINDS)
def test_two_steps_with_weights_broadcast_to_another_gpu(kind, run_settings, tmp_path, caplog):
    need_gpus(2)
    settings = {"model": on_cuda(tmp_path / "model"), "cluster": {"learners": 1, "colocate": False}}
    check(rollwright.train(run_settings, **settings, engine=engine(kind, transport="stream")).metrics, caplog)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_two_steps_with_prefill_apart_from_decode(kind, run_settings, tmp_path, caplog):
    need_gpus(3)
    settings = {"model": on_cuda(tmp_path / "model"), "cluster": {"learners": 1, "colocate": False}}
    check(rollwright.train(run_settings, **settings, engine=engine(kind, prefill=1, decode=1)).metrics, caplog)


def test_a_rerun_on_sglang_samples_the_same_tokens(run_settings, tmp_path):
    settings = {"model": on_cuda(tmp_path / "model"), "engine": engine("sglang", deterministic=True, transport="disk")}
    samples = []
    for out in (tmp_path / "first", tmp_path / "second"):
        rollwright.train(run_settings, **settings, out=out, steps=1)
        rows = rows_of(out / "rollouts/train_rollout_1.jsonl")
        samples.append({row["rollout_id"]: (row["response_ids"], row["logprobs"]) for row in rows})
    assert samples[0] == samples[1]
    assert len({tuple(ids) for ids, _ in samples[0].values()}) > 8


def test_two_steps_of_qwen3_5_on_lmdeploy_with_experts_over_pairs_of_eight_gpus(run_settings, tmp_path, caplog):
    need_gpus(8)
    small = tiny.make_model("qwen3_5_moe").config
    linear = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "shared_expert_intermediate_size": 256}
    rope = {**small.text_config.rope_parameters, "mrope_section": [6, 5, 5]}
    # Expert-parallel kernels are compiled for a few widths, of which this is the 35B model's.
    text = {**small.text_config.to_dict(), **SIZES, **EXPERTS, **linear, "rope_parameters": rope, "hidden_size": 2048}
    tower = {**small.vision_config.to_dict(), "hidden_size": 128, "out_hidden_size": 2048}
    model = on_cuda(tmp_path / "model", "qwen3_5_moe", text_config=text, vision_config=tower)
    settings = {"engine": engine("lmdeploy", tp=1, ep=2), "cluster": {"learners": 8, "engines": 4}}
    check(rollwright.train(run_settings, model=model, **settings).metrics, caplog)
