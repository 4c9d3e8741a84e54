"""The plan for a server, in the shapes of real models, against each server's own arithmetic."""

import functools

import pytest
import transformers

from benchmarks import memory_plan
from rollwright.config import read_config
from rollwright.engines.backends import SERVERS
from rollwright.memory import advice
from rollwright.memory.estimate import Workload
from rollwright.memory.plan import plan_memory
from rollwright.memory.target import Target
from rollwright.models.size import measure

GB = 10**9
KINDS = ["vllm", "sglang", "lmdeploy"]
# Of Qwen3.5-35B-A3B: 10 layers with 2 heads of keys, and 30 with 32 states of 128 x 128.
TOKEN_BYTES, STATE_BYTES = 10 * 2 * 2 * 256 * 2, 30 * 32 * 128 * 128 * 4


@pytest.fixture(scope="module")
def plan_for(tmp_path_factory):
    transformers.AutoConfig.for_model("qwen3_5_moe").save_pretrained(large := tmp_path_factory.mktemp("35b"))
    small = memory_plan.write_config("Qwen3-1.7B", folder=tmp_path_factory.mktemp("shapes"))
    measured = functools.cache(lambda name: measure(*sections[name]))
    sections = {}

    def size_of(model, lora):
        sections[model.name] = model, lora
        return measured(model.name)

    def plan(kind, *, on_one=False, gigabytes=80, cluster=(), **engine):
        settings = {"data": "rows.jsonl", "reward": "math", "rollout": {"prompts_per_step": 64, "max_new_tokens": 2048}}
        if on_one:
            settings |= {"model": small, "engine": {"kind": kind, **engine}}
        else:
            settings |= {"model": large, "engine": {"kind": kind, "ep": 2, **engine}}
            settings["cluster"] = {"learners": 8, "ep": 8, "engines": 4, **dict(cluster)}
        return plan_memory(
            read_config(settings, {}), Workload(1024), Target("cuda", "bfloat16", gigabytes * GB), size_of
        )

    return plan


def flags_of(plan):
    engine = plan.estimate.config.engine
    return SERVERS[engine.name].cache_flags(engine, plan.server_cache)


def cache_bytes(kind, flags, token_bytes, state_bytes, ranks):
    """What the server allocates on one GPU for these flags."""
    if kind == "vllm":
        return flags["kv_cache_memory_bytes"]
    if kind == "sglang":
        return flags["max_total_tokens"] * token_bytes + (flags["max_mamba_cache_size"] or 0) // ranks * state_bytes
    return flags["num_gpu_blocks"] * 64 * token_bytes + flags["max_batch_size"] * state_bytes


@pytest.mark.parametrize("kind", KINDS)
def test_a_colocated_server_leaves_room_for_moments_that_do_not_exist_yet(plan_for, kind):
    plan = plan_for(kind, on_one=True)
    weights = 1_720_574_976
    cache = cache_bytes(kind, flags_of(plan), 114_688, 0, 1)
    assert plan.fits and plan.sizes_server
    assert 20 * GB < cache < 80 * GB - (2 + 12 + 2) * weights - 3 * GB


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_run_fits_and_each_rank_runs_many_requests(plan_for, kind):
    plan = plan_for(kind)
    learning, sampling = plan.on_device()
    assert max(learning.total, sampling.total) <= 0.95 * 80 * GB
    experts, wider_head = 40 * 256 * 3 * 2048 * 512, 2 * 248_320 * 2048 * (kind == "lmdeploy")
    assert sampling.items["the server's weights"] == 2 * (plan.estimate.model.weights - experts // 2) + wider_head
    taken = cache_bytes(kind, flags_of(plan), TOKEN_BYTES, STATE_BYTES, 2)
    assert taken == pytest.approx(sampling.items["cache"], rel=0.001)
    assert plan.server_cache.running >= 64
    assert " ".join(["", *advice.describe(plan).split()]).count(" --") >= 2


def test_a_server_on_gpus_of_its_own_sizes_its_cache_unless_the_config_does(plan_for):
    assert not plan_for("sglang", cluster={"colocate": False}).sizes_server
    plan = plan_for("sglang", cluster={"colocate": False}, cache_gb=20)
    assert plan.sizes_server
    assert cache_bytes("sglang", flags_of(plan), TOKEN_BYTES, STATE_BYTES, 2) == pytest.approx(20 * GB, rel=0.001)


@pytest.mark.parametrize("kind", KINDS)
def test_a_share_of_the_users_is_kept_and_refused_if_the_optimizer_would_not_fit_beside_it(plan_for, kind):
    modest, greedy = (plan_for(kind, on_one=True, options={SERVERS[kind].share_option: share}) for share in (0.4, 0.85))
    assert modest.fits and not modest.sizes_server
    assert not greedy.fits
    assert f"Take {SERVERS[kind].share_option} out" in advice.explain_misfit(greedy)
