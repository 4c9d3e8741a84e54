"""The sinks' calls and their order, over gloo and with handles that hold their tensors' bytes. CUDA is not run here."""

import asyncio
import pickle

import pytest
import torch
from aiohttp import web
from torch.multiprocessing import reductions

from rollwright import RunError
from rollwright.core.errors import EngineDown
from rollwright.engines.config import EngineConfig
from rollwright.engines.vllm import Vllm
from rollwright.models import weights
from rollwright.weight_sync import cuda_ipc
from rollwright.weight_sync.broadcast import NcclGroup
from rollwright.weight_sync.publisher import choose_stream
from tests import tiny
from tests.engines.servers.rig import JUDGED, StandInHost, serving, spec_of, verdict

ASKED = tiny.request([0, 5, 6, 7])
also_judged = pytest.mark.parametrize("judged", [pytest.param(False, id="alone"), JUDGED])


def stream_sink(config, spec, replicas):
    return choose_stream(config, spec, 60)([server for replica in replicas for server in replica.receivers()])


def buckets_of(model):
    tensors = list(model.state_dict().items())
    return (dict(tensors[start : start + 9]) for start in range(0, len(tensors), 9))


async def stream(sink, replicas, model):
    for replica in replicas:
        await replica.pause()
        await replica.sleep()
        await replica.wake()
    await asyncio.to_thread(sink.write, 0, buckets_of(model))
    for replica in replicas:
        await replica.resume()
    return max([tiny.gap(model, ASKED, await replica.generate(ASKED)) for replica in replicas])


@pytest.fixture
def lending_by_copy(monkeypatch):
    def rebuild_cuda_tensor(values, shape, *_):
        return torch.tensor(values).view(shape)

    rebuild_cuda_tensor.__module__, rebuild_cuda_tensor.__qualname__ = reductions.__name__, "rebuild_cuda_tensor"
    monkeypatch.setattr(reductions, "rebuild_cuda_tensor", rebuild_cuda_tensor)
    monkeypatch.setattr(
        cuda_ipc, "reduce_tensor", lambda each: (rebuild_cuda_tensor, (each.tolist(), each.shape, *[0] * 5))
    )
    monkeypatch.setattr(cuda_ipc, "_finish_work_on", lambda _: "gpu-0")


@pytest.mark.parametrize("kind", ["sglang", "lmdeploy"])
@also_judged
async def test_one_broadcast_reaches_every_server(kind, judged, folder_of, tmp_path, device):
    spec, hosts = spec_of(folder_of("qwen2"), tmp_path), [StandInHost(device, judged) for _ in range(2)]
    async with serving({"kind": kind}, spec, hosts[0]) as first, serving({"kind": kind}, spec, hosts[1], 1) as second:
        sink = pickle.loads(pickle.dumps(stream_sink(EngineConfig(kind=kind), spec, [first, second])))
        for seed in (1, 2):
            assert await stream(sink, [first, second], tiny.make_model("qwen2", seed=seed)) < 1e-4
        assert len(hosts[0].servers[0].groups) == 1
        assert stream_sink(EngineConfig(kind=kind), spec, [first, second]).key == sink.key
        await second.start()
        assert stream_sink(EngineConfig(kind=kind), spec, [first, second]).key != sink.key


async def test_a_server_that_fails_in_a_broadcast_does_not_hold_the_ranks(folder_of, tmp_path, device, monkeypatch):
    async def fail(body, query):
        return web.Response(status=500, text="out of memory")

    spec, host = spec_of(folder_of("qwen2"), tmp_path), StandInHost(device)
    async with serving({"kind": "sglang"}, spec, host) as replica:
        host.servers[0].on_update_weights_from_distributed = fail
        sink = stream_sink(EngineConfig(kind="sglang", start_timeout=5), spec, [replica])
        buckets = buckets_of(tiny.make_model("qwen2"))
        monkeypatch.setattr(weights, "buckets", lambda *_, **__: buckets)
        with pytest.raises(EngineDown, match="out of memory"):
            await asyncio.to_thread(weights.Sender(None, 0).send, sink)
    assert next(buckets, None) is None


@pytest.mark.parametrize("kind", ["vllm", "sglang", "lmdeploy"])
@also_judged
@pytest.mark.usefixtures("lending_by_copy")
async def test_handles_reach_a_server_on_the_learners_gpu(kind, judged, folder_of, tmp_path, device):
    spec = spec_of(folder_of("qwen2"), tmp_path, colocated=True)
    async with serving({"kind": kind}, spec, StandInHost(device, judged)) as replica:
        sink = stream_sink(EngineConfig(kind=kind), spec, [replica])
        assert await stream(sink, [replica], tiny.make_model("qwen2", seed=1)) < 1e-4


@pytest.mark.usefixtures("lending_by_copy")
async def test_a_server_on_another_gpu_is_refused_before_an_update_begins(folder_of, tmp_path, device):
    spec, host = spec_of(folder_of("qwen2"), tmp_path, colocated=True), StandInHost(device)
    async with serving({"kind": "lmdeploy", "ep": 2}, spec, host) as replica:
        with pytest.raises(RunError, match="no rank of the learner"):
            await stream(stream_sink(EngineConfig(kind="lmdeploy"), spec, [replica]), [], tiny.make_model("qwen2"))
        assert not [call for server in host.servers for call in server.calls if "weight" in call]


def test_nothing_is_streamed_on_a_cpu(folder_of):
    assert choose_stream(EngineConfig(kind="vllm"), spec_of(folder_of("qwen2"), device="cpu"), 60) is None


@pytest.mark.vllm
def test_vllms_own_classes_take_the_calls_of_a_broadcast(folder_of, monkeypatch):
    monkeypatch.setattr(NcclGroup, "_call", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr("ctypes.CDLL", lambda name: None)
        group = NcclGroup(3, torch.device("cpu"))
    api = Vllm(EngineConfig(kind="vllm"), spec_of(folder_of("qwen2")))
    calls = [api.join(group.info, 1), *api.begin, api.receive("group", {"w": torch.ones(2, 3)}), *api.end("group")]
    assert [verdict("vllm", "request", call.path, call.body) for call in calls] == [None] * 6
