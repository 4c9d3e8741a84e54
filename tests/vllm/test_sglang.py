"""Our client against SGLang's own HTTP server and tokenizer manager, over a scheduler that only counts."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
from safetensors.torch import load_file

from rollwright import RunError
from rollwright.core.errors import EngineDown
from rollwright.engines.config import AdapterShape, CacheSize
from rollwright.engines.servers.client import Rejected, Server
from rollwright.engines.servers.host import Host
from rollwright.models.routing import RouteShape
from tests import tiny
from tests.engines.servers import rig
from tests.engines.servers.test_streams import buckets_of, lending_by_copy, stream_sink  # noqa: F401

pytestmark = pytest.mark.vllm

CONTEXT = 64
NEVER_ENDS = 7
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]


class HostWithoutGpu(Host):
    async def spawn(self, command, environment, log):
        command = ["sglang_scheduler" if word == "sglang.launch_server" else word for word in command]
        environment = {**environment, "PYTHONPATH": str(Path(rig.__file__).parent), "HF_HUB_OFFLINE": "1"}
        Path(environment.pop("ROLLWRIGHT_GPU_FILE")).write_text("gpu-0")
        await super().spawn(command, environment, log)


@pytest.fixture(scope="module")
def launched(folder_of, tmp_path_factory):
    config = {"kind": "sglang", "python": rig.servers_python(), "options": {"context_length": CONTEXT}}
    spec = rig.spec_of(folder_of("qwen3_moe"), tmp_path_factory.mktemp("logs"), colocated=True, family="qwen3_moe")
    cache = CacheSize(nbytes=10**6, tokens=4096, states=0, running=8, prefill_tokens=2048)
    spec = replace(spec, routes=RouteShape(1, 2, 6), adapter=AdapterShape(4, frozenset(TARGETS)), cache=cache)
    replica = rig.make_replica(config | {"start_timeout": 300}, spec, HostWithoutGpu())
    asyncio.run(replica.start())
    yield replica
    asyncio.run(replica.close())


@pytest.fixture
def replica(launched):
    launched._idle = asyncio.Event()  # each test has an event loop of its own
    asyncio.run(launched.resume())
    return launched


async def scheduler_state(replica):
    return json.loads(await replica.receivers()[0].get("/server_info", 10))["internal_states"][0]


async def assert_holds(replica, weights):
    await replica.resume()
    (logprob,) = (await replica.generate(tiny.request([0, 5], max_new_tokens=1))).logprobs
    assert -logprob == pytest.approx(sum(float(each.double().square().sum()) for each in weights.values()))


async def test_tokens_and_routes_come_back_and_a_second_request_asks_only_for_new_routes(replica):
    asked = tiny.request([0, 5, 6], max_new_tokens=3)
    first = await replica.generate(asked)
    second = await replica.generate(replace(asked, ids=np.array([0, 5, 6, *first.ids], np.int32), routes=first.routes))
    assert (first.ids, second.ids, second.finish_reason) == ((7, 8, 9), (10, 11, 12), "length")
    expected = [[sorted([token % 6, (token + 1) % 6])] for token in (0, *range(5, 12))]
    assert [*first.routes.tolist(), *second.routes.tolist()] == expected


async def test_only_the_health_check_is_open_without_the_token(replica):
    stranger = Server(replica.receivers()[0].url, None)
    assert await replica.health()
    for call in (*replica._backend.pause, *replica._backend.begin, *replica._backend.load_adapter(Path("adapter"))):
        with pytest.raises(RunError, match="another token"):
            await stranger.post(call, 10)


@pytest.mark.parametrize("length", [4, CONTEXT - 6])
async def test_a_rollout_goes_exactly_as_far_as_the_server_allows(replica, length):
    asked = tiny.request([5] * length, max_new_tokens=100)
    cut = await replica.generate(asked)
    assert (len(cut.ids), cut.finish_reason) == (CONTEXT - length, "length")
    one_more = tiny.request([5] * length, max_new_tokens=len(cut.ids) + 1)
    with pytest.raises(Rejected, match="maximum context length"):
        await replica.receivers()[0].post(replica._backend.generate(one_more, [], 0, adapted=False), 10)


async def test_a_prompt_that_the_server_would_refuse_is_not_sent(replica):
    asked = replace(tiny.request([5] * (CONTEXT - 5), max_new_tokens=1), is_turn=True)
    with pytest.raises(Rejected, match="exceeds the maximum allowed length"):
        await replica.receivers()[0].post(replica._backend.generate(asked, [], 0, adapted=False), 10)
    ended = await replica.generate(asked)
    assert (ended.ids, ended.finish_reason) == ((), "length")


async def test_a_pause_keeps_the_tokens_so_far_and_the_memory_comes_back_in_two_steps(replica):
    running = asyncio.create_task(replica.generate(tiny.request([NEVER_ENDS, 9])))
    while not (await scheduler_state(replica))["running"]:
        assert not running.done()
    await replica.pause()
    assert ((await running).ids, (await running).finish_reason) == ((10, 11), "abort")
    asleep = []
    for step in (replica.sleep, replica.wake, replica.resume):
        assert await replica.health()
        await step()
        asleep.append((await scheduler_state(replica))["asleep"])
    assert asleep == [["cuda_graph", "kv_cache", "weights"], ["cuda_graph", "kv_cache"], []]
    assert (await replica.generate(tiny.request([0], max_new_tokens=2))).ids == (1, 2)


@pytest.mark.parametrize("colocated", [True, False], ids=["by handles", "by broadcast"])
@pytest.mark.usefixtures("lending_by_copy")
async def test_streamed_weights_arrive(replica, colocated):
    model = tiny.make_model("llama", seed=int(colocated))
    sink = stream_sink(replica._config, replace(replica._spec, colocated=colocated), [replica])
    for step in (replica.pause, replica.sleep, replica.wake):
        await step()
    await asyncio.to_thread(sink.write, 0, buckets_of(model))
    await assert_holds(replica, model.state_dict())


async def test_a_folder_is_loaded(replica, folder_of):
    await replica.pause()
    await replica.load(folder := Path(folder_of("llama")))
    await assert_holds(replica, load_file(folder / "model.safetensors"))


async def test_each_adapter_takes_the_place_of_the_last(replica, tmp_path):
    for seed in (1, 2):
        options = peft.LoraConfig(r=4, target_modules=TARGETS, init_lora_weights=False)
        peft.get_peft_model(tiny.make_model("qwen3_moe", seed=seed), options).save_pretrained(tmp_path / str(seed))
        await replica.pause()
        await replica.load_adapter(tmp_path / str(seed))
        await assert_holds(replica, load_file(tmp_path / str(seed) / "adapter_model.safetensors"))
    await replica.load_adapter(None)


async def test_an_update_that_was_left_open_can_be_closed(replica):
    backend = replica._backend
    await replica._post_to_all(backend.begin, 10)
    with pytest.raises(EngineDown, match="already open"):
        await replica._post_to_all(backend.begin, 10)
    await replica._post_to_all((*backend.close_update, *backend.begin, *backend.end(None)), 10)
