"""A run that runs out of memory takes less of it, and ends as an undisturbed one does."""

import functools
import itertools
import weakref

import pytest
import torch
from safetensors.torch import load_file

import rollwright
from rollwright.core.errors import OutOfMemory
from rollwright.engines.builtin.job import Job
from rollwright.engines.builtin.runner import PackedRunner, PlainRunner
from rollwright.learner import optimizer
from rollwright.learner.objective import Objective
from rollwright.models import views
from rollwright.models.fast_path import wrap_model
from tests import tiny
from tests.conftest import rows_of, small_run
from tests.engines.test_builtin import generate_all, mixed_requests
from tests.learner.test_update import batch_for

RUNS = {
    "grpo": {},
    "ppo": {"algorithm": {"preset": "ppo", "kl_coef": 0.1}, "optim.updates_per_step": 2},
}
COMPARED = ("reward/mean", "loss/policy", "loss/kl", "optim/grad_norm", "policy/entropy", "tokens/trained")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, model_folder):
    @functools.cache
    def run(name):
        # With Adam's usual eps, a gradient that is all rounding would move its weight as far as any other.
        settings = small_run(tmp_path_factory.mktemp(name), model_folder) | {"optim": {"lr": 1e-3, "eps": 1e-4}}
        return settings, rollwright.train(settings, **RUNS[name])

    return run


def fail_at(monkeypatch, owner, name, calls, *, after=False):
    """The calls with these numbers run out of memory: before their work, or `after` it."""
    function, numbers = getattr(owner, name), itertools.count()

    def failing(*args):
        fails = next(numbers) in calls
        result = function(*args) if after or not fails else None
        if fails:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("run", "owner", "name", "calls", "said"),
    [
        ("grpo", PackedRunner, "decode", {9, 13}, "at most 8 at a time"),
        ("grpo", Objective, "loss", {1, 3}, "micro-batches of"),
        ("grpo", optimizer.Optimizer, "collect", {0, 2}, "micro-batches of"),
        ("ppo", Objective, "score_old", {2}, "micro-batches of"),
        ("ppo", optimizer.Optimizer, "collect", {1}, "micro-batches of"),
    ],
)
def test_the_run_ends_as_an_undisturbed_one(undisturbed, tmp_path, monkeypatch, caplog, run, owner, name, calls, said):
    settings, expected = undisturbed(run)
    fail_at(monkeypatch, owner, name, calls, after=True)
    result = rollwright.train(settings | {"out": tmp_path / "run"}, **RUNS[run])

    assert caplog.text.count("ran out of memory") == len(calls)
    assert said in caplog.text
    assert rows_of(result.out / "ledger.jsonl") == rows_of(expected.out / "ledger.jsonl")
    for row, wanted in zip(result.metrics, expected.metrics, strict=True):
        assert [row[key] for key in COMPARED] == pytest.approx([wanted[key] for key in COMPARED], abs=1e-5)
    folders = result.model_path, expected.model_path, settings["model"]["name"]
    ours, theirs, initial = (load_file(f"{folder}/model.safetensors") for folder in folders)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    assert max((ours[key] - initial[key]).abs().max() for key in ours) > 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
async def test_a_rollout_that_fails_alone_is_recomputed_and_half_a_gradient_is_forgotten(dtype, device, monkeypatch):
    model = tiny.make_model(spread=0.05).to(dtype)
    batch, options = batch_for(model), {"optim": {"lr": 0}, "max_mismatch_kl": 1, "micro_batch_tokens": 1}
    learner = tiny.make_learner(wrap_model(model), device, **options)
    expected = (await learner.update(batch)).metrics["optim/grad_norm"]

    recomputed, wrap = [], views.recomputed
    monkeypatch.setattr(views, "recomputed", lambda forward: (recomputed.append(forward), wrap(forward))[1])

    def in_the_middle_of_the_backward_pass(grad):
        if not recomputed:
            raise torch.OutOfMemoryError

    model.model.layers[0].input_layernorm.weight.register_hook(in_the_middle_of_the_backward_pass)
    assert (await learner.update(batch)).metrics["optim/grad_norm"] == pytest.approx(expected, rel=1e-5)
    assert len(recomputed) == 2


@pytest.mark.parametrize(("family", "runner"), [("qwen3_5_moe", PackedRunner), ("lfm2", PlainRunner)])
async def test_an_engine_gives_the_same_tokens_and_routes(family, runner, device, monkeypatch):
    policy, requests = wrap_model(tiny.make_model(family)), mixed_requests()[:6]
    expected = await generate_all(tiny.make_engine(policy, device), requests)
    fail_at(monkeypatch, runner, "decode", {2}, after=True)
    fail_at(monkeypatch, runner, "prefill", {2}, after=True)
    for ours, theirs in zip(await generate_all(tiny.make_engine(policy, device), requests), expected, strict=True):
        assert ours.ids == theirs.ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert ours.routes is theirs.routes is None or (ours.routes == theirs.routes).all()


def test_a_rollout_that_is_paused_just_after_memory_ran_out_has_no_route_too_many(device, monkeypatch):
    core, job = tiny.make_engine(wrap_model(tiny.make_model("qwen3_moe")), device)._core, Job(tiny.request([3, 4]))
    core.step([job], [])
    core.scheduler.preempt(job)
    fail_at(monkeypatch, PackedRunner, "prefill", {0}, after=True)
    with pytest.raises(torch.OutOfMemoryError):
        core.step([], [])
    assert core.back_off()
    core.abort()
    assert (len(job.generation(0).ids), len(job.generation(0).routes)) == (1, 2)


async def test_a_lone_rollout_is_tried_again_once_and_lowers_no_limit(device, monkeypatch):
    engine = tiny.make_engine(wrap_model(tiny.make_model()), device)
    fail_at(monkeypatch, PackedRunner, "decode", {0, 10, 12})
    assert len((await engine.generate(tiny.request([3]))).ids) == 8
    assert engine._core.limits.running == 256
    with pytest.raises(OutOfMemory, match=r"\[lora\]"):
        await engine.generate(tiny.request([3]))


async def test_the_error_keeps_no_tensor_of_the_pass_alive(device):
    held = []

    def allocate():
        activations = torch.zeros(3)
        held.append(weakref.ref(activations))
        raise torch.OutOfMemoryError

    with pytest.raises(OutOfMemory) as raised:
        await device.run(allocate)
    assert raised.value.__cause__ is not None
    assert held[0]() is None


async def test_a_small_batch_that_fails_does_not_make_later_work_small(device, monkeypatch):
    model = tiny.make_model()
    engine, learner = tiny.make_engine(wrap_model(model), device), tiny.make_learner(wrap_model(model), device)
    fail_at(monkeypatch, PackedRunner, "prefill", {0})
    fail_at(monkeypatch, Objective, "loss", {0})
    await generate_all(engine, mixed_requests()[:2])
    await engine.pause()
    await learner.update(batch_for(model, [[1, -1, 0, 0]]))
    assert (engine._core.limits.running, learner.budget.tokens) == (256 // 2, 1280 // 2)


async def test_a_real_failure_of_the_cpus_allocator_counts_and_is_not_taken_for_damage(device, tmp_path, monkeypatch):
    learner = tiny.make_learner(wrap_model(tiny.make_model()), device)
    await learner.save(tmp_path)
    monkeypatch.setattr(optimizer.Optimizer, "_part_of", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(OutOfMemory):
        await learner.load(tmp_path)
