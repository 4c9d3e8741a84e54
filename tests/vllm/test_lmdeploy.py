"""Our client and hooks against LMDeploy's own server, on the CPU, with a formula in place of its decoder layers."""

import asyncio
import contextlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rollwright import RunError
from rollwright.chat.loading import load_chat
from rollwright.core.protocols import Post, Progress
from rollwright.engines.config import CacheSize, EngineConfig
from rollwright.engines.lmdeploy import Lmdeploy
from rollwright.engines.servers.client import ServerError
from rollwright.engines.servers.host import Host
from rollwright.engines.servers.replica import ServerReplica
from rollwright.models.routing import RouteShape
from rollwright.weight_sync.broadcast import BroadcastSink
from rollwright.weight_sync.cuda_ipc import IpcSink
from tests import tiny
from tests.engines.servers.rig import chat_of, servers_python, spec_of
from tests.engines.servers.test_replica import until
from tests.engines.servers.test_streams import lending_by_copy  # noqa: F401

pytestmark = pytest.mark.vllm
ASKED = tiny.request([0, 5, 6, 7], max_new_tokens=12)
CACHE = CacheSize(nbytes=0, tokens=1088, states=4, running=4, prefill_tokens=128)
IMAGE_OPTIONS = {"size": {"shortest_edge": 64, "longest_edge": 128}}


class CpuHost(Host):
    async def spawn(self, command, environment, log):
        python, *words = command
        self.facts_file = log.with_suffix(".json")
        environment = {**environment, "FACTS_FILE": str(self.facts_file), "HF_HUB_OFFLINE": "1"}
        environment |= {"RAY_TMPDIR": "the user's", "RAY_JOB_ID": "the run's", "RAY_ADDRESS": "the run's"}
        if file := environment.pop("ROLLWRIGHT_GPU_FILE", None):
            Path(file).write_text("gpu-0")
        await super().spawn([python, str(Path(__file__).with_name("lmdeploy_on_cpu.py")), *words], environment, log)


@contextlib.contextmanager
def launched(spec, **options):
    config = EngineConfig(kind="lmdeploy", python=servers_python(), options=options, start_timeout=180)
    chat = load_chat(spec.model.model_copy(update={"image_kwargs": spec.image_options}))
    replica = ServerReplica(Lmdeploy(config, spec), 0, CpuHost(), chat, Progress())
    with asyncio.Runner() as runner:
        try:
            runner.run(replica.start())
            runner.run(replica.resume())
            yield replica
        finally:
            runner.run(replica.close())


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two versions of a vision model with experts and linear attention."""
    models = [tiny.make_model("qwen3_5_moe", seed=seed).bfloat16() for seed in (0, 1)]
    models[0].config.text_config.attn_output_gate = True  # as in the published configs; only LMDeploy reads it
    return [Path(tiny.save_model(tmp_path_factory.mktemp("weights"), model)) for model in models]


@pytest.fixture(scope="module")
def hybrid(folders, tmp_path_factory):
    """As in the reference run. Each test leaves it serving the first folder's weights."""
    changes = {"routes": RouteShape(3, 2, 6), "colocated": True, "is_hybrid": True, "cache": CACHE}
    spec = spec_of(folders[0], tmp_path_factory.mktemp("logs"), image_options=IMAGE_OPTIONS, **changes)
    with launched(spec, session_len=4096) as replica:
        yield replica


@pytest.fixture(scope="module")
def dense(folder_of, tmp_path_factory):
    """It has smaller blocks than the default. No flag tells its context limit, which is the model's 256 positions."""
    changes = {"family": "qwen2_5_vl", "image_options": IMAGE_OPTIONS, "cache": CACHE}
    spec = spec_of(folder_of("qwen2_5_vl"), tmp_path_factory.mktemp("logs"), **changes)
    with launched(spec, disable_metrics=True, cache_block_seq_len=32) as replica:
        yield replica


@pytest.fixture(params=["hybrid", "dense"])
def either(request):
    return request.getfixturevalue(request.param)


async def ask_directly(replica, asked):
    """The server's reply as it comes, with no limit applied by the replica."""
    post = replica._backend.generate(replace(asked, id="1"), [], 0, adapted=False)
    return await replica.receivers()[0].post(post, 30)


def facts_of(replica):
    """What the worker saw as it last read a prompt."""
    return json.loads(replica._host.facts_file.read_text())


def gap(folder, asked, generation):
    """The largest difference between the logprobs and the formula's, in float32 on the folder's weights."""
    weights = {name: each.float() for name, each in load_file(folder / "model.safetensors").items()}
    gate = -torch.cat([each for name, each in weights.items() if name.endswith("A_log")]).exp().mean() / 8
    hidden = gate * weights["model.language_model.embed_tokens.weight"][[int(asked.ids[-1]), *generation.ids[:-1]]]
    expected = (hidden @ weights["lm_head.weight"].T).log_softmax(-1)[range(len(hidden)), list(generation.ids)]
    return float(np.abs(expected.numpy() - generation.logprobs).max())


def routes_of(asked, generation):
    ids = np.array([*asked.ids, *generation.ids[:-1]])
    return np.sort((ids[:, None, None] + np.arange(3)[:, None] + np.arange(2)) % 6)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.8, "top_k": 5}, {"temperature": 0}])
async def test_logprobs_come_from_a_float32_head_before_top_p_and_top_k(hybrid, folders, settings):
    asked = tiny.request(ASKED.ids, max_new_tokens=12, **settings)
    assert gap(folders[0], asked, await hybrid.generate(asked)) < 1e-4


async def test_a_rollout_ends_with_its_stop_token_and_goes_on_past_the_models_own(hybrid, folders):
    stops = frozenset({20, 21})
    asked = tiny.request(ASKED.ids, max_new_tokens=900, stop_ids=stops)
    generations = await asyncio.gather(*(hybrid.generate(asked) for _ in range(32)))
    assert any(tiny.EOS in each.ids for each in generations)
    for each in generations:
        assert each.finish_reason == "stop"
        assert each.ids[-1] in stops
        assert stops.isdisjoint(each.ids[:-1])
        assert gap(folders[0], asked, each) < 1e-4
        np.testing.assert_array_equal(each.routes, routes_of(asked, each))


async def test_routes_travel_as_npy_also_for_a_prompt_of_several_passes(hybrid):
    asked = tiny.request(tiny.random_ids(3 * CACHE.prefill_tokens, 0))
    generation = await hybrid.generate(asked)
    np.testing.assert_array_equal(generation.routes, routes_of(asked, generation))
    reply = await ask_directly(hybrid, asked)
    assert reply["meta_info"]["routed_experts"].startswith("npy:")


async def test_a_pause_returns_the_tokens_so_far_with_their_routes(hybrid, folders):
    asked = tiny.request(ASKED.ids, max_new_tokens=800)
    hybrid._host.facts_file.unlink(missing_ok=True)
    rollouts = [asyncio.create_task(hybrid.generate(asked)) for _ in range(CACHE.running + 2)]
    await until(hybrid._host.facts_file.exists)
    await asyncio.sleep(0.3)
    await hybrid.pause()
    generations = await asyncio.gather(*rollouts)
    await hybrid.resume()
    assert {each.finish_reason for each in generations} == {"abort"}
    assert any(each.ids for each in generations)
    for each in (each for each in generations if each.ids):
        assert gap(folders[0], asked, each) < 1e-4
        np.testing.assert_array_equal(each.routes, routes_of(asked, each))


async def test_the_plans_sizes_reach_the_worker(either):
    await either.generate(ASKED)
    facts = facts_of(either)
    for name in ("tokens", "running", "prefill_tokens"):
        assert facts[name] == getattr(CACHE, name)


async def test_each_running_request_has_a_float32_state_and_two_are_spare(hybrid):
    await hybrid.generate(ASKED)
    assert facts_of(hybrid)["states"][-1] == [CACHE.running + 2, "torch.float32"]


async def test_the_context_limit_is_where_the_server_itself_ends_a_rollout(hybrid):
    limit = await hybrid.context()
    asked = tiny.request(tiny.random_ids(limit - 1, 0))
    reply = await ask_directly(hybrid, asked)
    assert len(reply["output_ids"]) == 1
    generation = await hybrid.generate(replace(asked, ids=asked.ids[:-2]))
    assert (len(generation.ids), generation.finish_reason) == (3, "length")


async def test_a_rollout_that_reaches_a_session_len_that_no_flag_tells_ends_as_length(dense):
    generation = await dense.generate(tiny.request(tiny.random_ids(250, 0), max_new_tokens=100))
    assert (len(generation.ids), generation.finish_reason) == (6, "length")
    full = tiny.request(tiny.random_ids(256, 0))
    generation = await dense.generate(replace(full, is_turn=True))
    assert (generation.ids, generation.finish_reason) == ((), "length")
    with pytest.raises(ValueError, match="no room for a reply"):
        await dense.generate(full)


async def test_the_servers_processor_obeys_the_image_options(either):
    """The replica refuses a reply for which the server read another number of tokens than the learner has."""
    text, files = "a<|vision_start|><|image_pad|><|vision_end|>b", [tiny.picture(0, 32, 32)]
    context = either._chat.images.encode(text, files)
    assert len(context.ids) < len(chat_of(either._spec).images.encode(text, files).ids)
    generation = await either.generate(replace(tiny.request(context.ids), pixels=context.pixels))
    assert len(generation.ids) == 8


async def by_folder(replica, folder):
    await replica.load(folder)


def streamed_by(sink):
    async def send(replica, folder):
        tensors = list(load_file(folder / "model.safetensors").items())
        buckets = (dict(tensors[start : start + 40]) for start in range(0, len(tensors), 40))
        await replica.wake()
        await asyncio.to_thread(sink(replica._backend, 60, replica.receivers()).write, 0, buckets)

    return send


@pytest.mark.usefixtures("lending_by_copy")
@pytest.mark.parametrize(
    "send", [by_folder, streamed_by(IpcSink), streamed_by(BroadcastSink)], ids=["disk", "ipc", "gloo"]
)
async def test_an_update_replaces_every_weight_and_the_gates_with_no_restart(hybrid, folders, send):
    await hybrid.generate(ASKED)
    server, facts = hybrid.receivers()[0], [facts_of(hybrid)]
    for folder, sleeps in ((folders[1], True), (folders[0], False)):
        await hybrid.pause()
        if sleeps:
            await hybrid.sleep()
        await send(hybrid, folder)
        await hybrid.resume()
        assert gap(folder, ASKED, await hybrid.generate(ASKED)) < 1e-4
        facts.append(facts_of(hybrid))
    at_start, changed, restored = facts
    assert not changed["weights"].items() & at_start["weights"].items()
    assert restored["weights"] == at_start["weights"]
    assert restored["addresses"] == changed["addresses"]  # CUDA graphs outlive an update with no sleep
    assert hybrid.receivers() == [server]


async def test_a_folder_without_weights_is_an_error(hybrid, tmp_path):
    with pytest.raises(ServerError):
        await hybrid.load(tmp_path)


async def test_it_is_healthy_asleep_and_serves_after_sleeps_with_no_update(hybrid, folders):
    await hybrid.pause()
    for change in (hybrid.sleep, hybrid.sleep, hybrid.wake, hybrid.sleep, hybrid.wake):
        await change()
        assert await hybrid.health()
        with pytest.raises(ServerError, match="sleeping"):
            await hybrid.receivers()[0].post(Post("/generate", {"input_ids": [5]}), 30)
    await hybrid.resume()
    assert gap(folders[0], ASKED, await hybrid.generate(ASKED)) < 1e-4


async def test_counters_are_read_from_the_metrics_route_unless_it_is_turned_off(hybrid, dense):
    assert await hybrid.counters() == {"drafted": 0, "accepted": 0, "passes": 0}
    assert await dense.counters() == {}
    with pytest.raises(RunError, match="404"):
        await dense.receivers()[0].get("/metrics", 30)


async def test_the_worker_keeps_the_users_ray_variables_and_not_the_runs(hybrid):
    await hybrid.generate(ASKED)
    variables = facts_of(hybrid)["ray"]
    assert (variables["RAY_TMPDIR"], variables["RAY_ADDRESS"]) == ("the user's", "local")
    assert "RAY_JOB_ID" not in variables
