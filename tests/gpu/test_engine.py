"""The built-in engine's decode step on CUDA: captured once, replayed for every token, and waited for once."""

import asyncio
import warnings
from collections import Counter
from functools import partial

import pytest
import torch

import rollwright
from rollwright.chat import loading
from rollwright.engines.builtin import batch, cache
from rollwright.engines.builtin.decoding import DecodeStep
from rollwright.engines.builtin.graphs import StepGraphs
from rollwright.learner.objective import Objective
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import wrap_model
from rollwright.models.loading import load_policy
from tests import tiny
from tests.engines.test_builtin import generate_all, mixed_requests
from tests.gpu.simulated import Graph, Simulation, simulated_cuda

KINDS = {"dense": "qwen3", "experts": "qwen3_moe", "hybrid": "qwen3_5"}
EAGER = "without CUDA graphs"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a few tokens fill several, and outgrow the table."""
    monkeypatch.setattr(cache, "BLOCK_SIZE", 4)
    monkeypatch.setattr(batch, "_FIRST_WIDTH", 1)


@pytest.fixture
def calls(monkeypatch):
    """How many decode steps there have been, how many ran Python, and how many were captured."""
    counts = Counter()

    def count(name, owner, method):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args: counts.update([name]) or original(*args))

    count("steps", DecodeStep, "__call__")
    count("in Python", DecodeStep, "_step")
    count("captures", StepGraphs, "_capture")
    return counts


def on_cuda(dtype="float32"):
    return Device(ModelConfig(name="tiny", device="cuda", dtype=dtype))


@pytest.fixture
def train(run_settings, calls, monkeypatch):
    """No answer ends early, so every step has the same shapes."""
    monkeypatch.setattr(loading, "as_ids", lambda _: [10_000])
    return partial(_train, run_settings, calls)


def _train(run_settings, calls, model, **settings):
    """Return each step's metrics and calls."""
    seen = []

    def on_step(metrics):
        seen.append(calls.copy())
        calls.clear()

    rollout = {"prompts_per_step": 1, "samples_per_prompt": 3, "max_new_tokens": 6, "top_k": 3, "top_p": 0.9}
    work = {"data": ["abc"], "rollout": rollout, "reward": lambda rollout: int(rollout.id[-1]), "optim": {"lr": 1e-2}}
    return rollwright.train(run_settings | work, model=model, callbacks={"on_step": on_step}, **settings).metrics, seen


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 2}}], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("kind", KINDS)
def test_graphs_outlive_an_update_and_sample_from_the_new_weights(kind, lora, cuda, train, folder_of):
    model = {"name": folder_of(KINDS[kind]), "device": "cuda", "dtype": "float32"}
    rows, (first, second) = train(model, **lora)
    assert first["captures"] and second == {"steps": 5}
    assert all(row["optim/grad_norm"] > 0 and row["mismatch/max_abs"] < 5e-4 for row in rows)


def test_the_engine_gives_up_what_it_has_kept_if_the_learner_needs_it(cuda, train, model_folder, monkeypatch, caplog):
    caches, resize, loss = set(), cache.KVCache.resize_blocks, Objective.loss

    def loss_in_all_the_memory(*args):
        if any(each.nbytes for each in caches):
            raise torch.OutOfMemoryError
        return loss(*args)

    monkeypatch.setattr(cache.KVCache, "resize_blocks", lambda self, blocks: caches.add(self) or resize(self, blocks))
    monkeypatch.setattr(Objective, "loss", loss_in_all_the_memory)
    rows, _ = train({"name": model_folder, "device": "cuda", "dtype": "float32"})
    assert all(row["optim/grad_norm"] > 0 and row["mismatch/max_abs"] < 5e-4 for row in rows)
    assert caplog.text.count("ran out of memory") == caplog.text.count("that the engine had kept") == 1


async def test_graphs_outlive_a_pause_that_cuts_long_answers_short(cuda, calls):
    model, device = tiny.make_model().cuda(), on_cuda()
    engine = tiny.make_engine(wrap_model(model), device)
    for version in (1, 2):
        calls.clear()
        short, long = tiny.request([3, 4], 0, 12), asyncio.create_task(engine.generate(tiny.request([3, 4], 1, 100)))
        assert tiny.gap(model, short, await engine.generate(short)) < 5e-4
        await engine.pause()
        assert (await long).finish_reason == "abort"
        await engine.sleep()
        model.lm_head.weight.data.neg_()
        engine.set_version(version)
        await engine.resume()
    device.close()
    assert set(calls) == {"steps"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_compiled_layers_are_captured_with_tritons_kernel(kind, train, tmp_path, caplog):
    name = tiny.save_model(tmp_path / kind, tiny.make_model(KINDS[kind], spread=0.05))
    rows, (first, second) = train({"name": name, "device": "cuda"})
    assert first["captures"] and second == {"steps": 5}
    assert all(row["optim/grad_norm"] > 0 and row["mismatch/k3_kl"] < 0.005 for row in rows)
    assert "Compilation failed" not in caplog.text and "Triton cannot" not in caplog.text


@pytest.mark.parametrize("kind", KINDS)
async def test_a_decode_step_waits_for_the_device_once(kind, cuda, calls):
    device = on_cuda("auto")
    engine = tiny.make_engine(wrap_model(tiny.make_model(KINDS[kind], spread=0.05).to("cuda", device.dtype)), device)

    async def waits(tokens):
        with warnings.catch_warnings(record=True, action="always") as caught:
            before = Simulation.reads
            torch.cuda.set_sync_debug_mode("warn")
            await generate_all(engine, [tiny.request([3, 4, 5], seed, tokens, top_p=0.9) for seed in range(6)])
            torch.cuda.set_sync_debug_mode(0)
        return Simulation.reads - before + sum("called a synchronizing" in str(each.message) for each in caught)

    await waits(14)  # which captures the graph
    calls.clear()
    assert await waits(14) - await waits(4) == 10
    assert calls == {"steps": 13 + 3}
    device.close()


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3"])
async def test_tritons_kernel_serves_the_engine(family, triton, calls, caplog):
    """These have a soft cap and a window, sinks, and values of another size than the keys."""
    model, requests, device = tiny.make_model(family).cuda(), [mixed_requests()[at] for at in (0, 3, 8)], on_cuda()
    generations = await generate_all(tiny.make_engine(wrap_model(model), device), requests)
    device.close()
    assert max(tiny.gap(model, *each) for each in zip(requests, generations, strict=True)) < 5e-4
    assert calls["steps"] > calls["captures"] > 0
    assert "Triton cannot" not in caplog.text and EAGER not in caplog.text


@pytest.mark.parametrize(("family", "targets"), [("qwen3", ["all-linear"]), ("qwen3_moe", ["all-linear", "experts"])])
async def test_an_adapter_adds_no_kernel_to_a_decode_step(family, targets, folder_of):
    kernels, config = [], ModelConfig(name=str(folder_of(family)), device="cuda", dtype="float32")
    with simulated_cuda():
        device = Device(config)
        for lora in (LoraConfig(), LoraConfig(rank=4, targets=targets)):
            policy = load_policy(config, lora, device, 0, None)
            await (engine := tiny.make_engine(policy, device)).generate(tiny.request([3, 4], max_new_tokens=2))
            kernels.append(Graph.last_captured().kernels)
            await engine.close()
        device.close()
    assert policy.adapter is not None and "linear" in kernels[0]
    assert kernels[1] == kernels[0]
