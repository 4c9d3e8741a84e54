"""The releases' own classes as judges, and their own routers in front of stand-ins."""

import asyncio
from dataclasses import replace

import pytest
import torch

from rollwright import InputError, RunError
from rollwright.core.protocols import Post
from rollwright.engines.backends import SERVERS
from rollwright.engines.config import EngineConfig
from rollwright.engines.servers.client import Server
from rollwright.engines.servers.host import Host
from rollwright.models.routing import RouteShape
from rollwright.weight_sync.broadcast import TorchGroup
from tests import tiny
from tests.engines.servers.rig import StandInHost, servers_python, serving, spec_of, verdict
from tests.engines.servers.test_replica import until

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    "question",
    [
        ("sglang", "request", "/generate", {"input_ids": [1], "sampling_params": {}, "return_logprobs": True}),
        ("sglang", "request", "/generate", {"input_ids": [1], "sampling_params": {"max_tokens": 4}}),
        ("sglang", "request", "/generate", {"input_ids": [1], "sampling_params": {"top_k": 0}}),
        ("sglang", "request", "/pause", {}),
        ("sglang", "reply", {"text": "", "meta_info": {"routes": ""}}),
        ("sglang", "command", "sglang.launch_server", "--model-path", "m", "--no-such-flag"),
        ("lmdeploy", "request", "/generate", {"input_ids": [1], "max_new_tokens": 4}),
        ("lmdeploy", "request", "/generate", {"input_ids": [1], "top_k": -1}),
        ("vllm", "request", "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "b", "pinned": True}),
        ("vllm", "request", "/inference/v1/generate", {"token_ids": [1], "sampling_params": {"max_new_tokens": 4}}),
    ],
)
def test_the_judge_finds_a_fault_that_is_put_in(question):
    fault = ("return_logprobs", "max_tokens", "top_k", "/pause", "routes", "SystemExit", "max_new_tokens", "pinned")
    assert any(word in verdict(*question).splitlines()[-1] for word in fault)


@pytest.mark.parametrize(
    ("kind", "options", "fault"),
    [
        ("sglang", {"enable_lora": True}, "--max-lora-rank"),
        ("vllm", {"max_num_batched_tokens": 8}, "max_num_batched_tokens"),
    ],
)
def test_the_judge_finds_flags_that_parse_and_do_not_go_together(kind, options, fault, model_folder):
    backend = SERVERS[kind](EngineConfig(kind=kind, options=options), spec_of(model_folder))
    (launch,) = backend.launches(Host(), model_folder, 0)
    assert fault in verdict(kind, "launch", launch.environment, *launch.command[2:])


def test_vllm_starts_without_its_prefix_cache_only_if_it_records_no_routes(folder_of):
    config, spec = EngineConfig(kind="vllm", options={"enable_prefix_caching": False}), spec_of(folder_of("qwen3_moe"))
    (launch,) = SERVERS["vllm"](config, spec).launches(Host(), spec.model.name, 0)
    question = ("vllm", "launch", launch.environment, *launch.command[2:])
    assert verdict(*question) is None
    assert "requires prefix caching" in verdict(*question, "--enable-return-routed-experts")
    with pytest.raises(InputError, match="only with its prefix cache"):
        SERVERS["vllm"](config, replace(spec, routes=RouteShape(1, 2, 6)))


@pytest.mark.parametrize("kind", ["sglang", "lmdeploy"])
async def test_a_releases_own_code_joins_the_group_and_hears_a_broadcast(kind, model_folder):
    def send():
        group.connect()
        group.broadcast([torch.tensor([1.0, 2.0])])

    group = TorchGroup.open(kind, 2, "gloo", torch.device("cpu"), "http://127.0.0.1", 60)  # a name serves only once
    api = SERVERS[kind](EngineConfig(kind=kind), spec_of(model_folder))
    heard = asyncio.to_thread(verdict, kind, "join", api.join(group.info, 1).body, [1.0, 2.0])
    assert await asyncio.gather(heard, asyncio.to_thread(send)) == [None, None]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_prefill_and_decode_servers_work_behind_the_engines_own_router(kind, folder_of, tmp_path, device):
    """No cache passes between the stand-ins, so each of them reads the prompt."""
    config = {"kind": kind, "prefill": 1, "decode": 1, "python": servers_python(), "deterministic": True}
    host, asked = StandInHost(device), tiny.request([0, 5, 6, 7], max_new_tokens=12)
    async with serving(config, spec_of(folder_of("llama"), tmp_path), host) as replica:
        assert tiny.gap(tiny.make_model("llama"), asked, await replica.generate(asked)) < 1e-4
        assert all(any(call.endswith("/generate") for call in server.calls) for server in host.servers)
        if kind == "sglang":
            with pytest.raises(RunError, match="another token"):
                await Server(replica._router.url, None).post(Post("/generate"), 10)
        assert await replica.generate(asked) == await replica.generate(asked)
        first, second = (asyncio.create_task(replica.generate(tiny.request([0, 5], seed, 3000))) for seed in (1, 2))
        await until(lambda: len(host.servers[1].requests) == 2)
        await asyncio.sleep(0.2)
        await replica.pause()
        assert all(each.finish_reason == "abort" and each.ids for each in await asyncio.gather(first, second))
