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
from rollwright.engines.lmdeploy import Lmdeploy
from rollwright.engines.servers.client import Server
from rollwright.engines.servers.preflight import PythonEnvironment
from rollwright.engines.vllm import Vllm
from rollwright.models import weights
from rollwright.weight_sync import cuda_ipc
from rollwright.weight_sync.broadcast import NcclGroup
from rollwright.weight_sync.choice import find_candidates
from tests import tiny
from tests.engines.servers.rig import JUDGED, StandInHost, serving, spec_of, verdict

ASKED = tiny.request([0, 5, 6, 7])
also_judged = pytest.mark.parametrize("judged", [pytest.param(False, id="alone"), JUDGED])


OURS = PythonEnvironment("2.13.0+cu130", "2.28.9")


def stream_sink(config, spec, replicas):
    make_sink = next(iter(find_candidates(config, spec, 60, OURS, OURS).streams.values()))
    return make_sink([server for replica in replicas for server in replica.receivers()])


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


@pytest.mark.parametrize(
    ("config", "changes", "nccl", "streams", "why"),
    [
        ({"kind": "vllm"}, {"device": "cpu"}, "2.28.9", [], "only from a GPU"),
        ({"kind": "sglang"}, {}, "2.28.9", ["NCCL", "gloo"], ""),
        ({"kind": "sglang"}, {}, None, ["NCCL", "gloo"], ""),
        ({"kind": "sglang"}, {}, "2.30.1", ["gloo"], "NCCL 2.30.1 and the learner 2.28.9"),
        ({"kind": "lmdeploy"}, {}, "2.27.5", ["gloo"], "NCCL 2.27.5"),
        ({"kind": "vllm"}, {}, "2.27.5", [], "NCCL 2.27.5"),
        ({"kind": "sglang", "deterministic": True}, {}, "2.28.9", ["gloo"], "deterministic"),
        ({"kind": "lmdeploy"}, {"colocated": True}, "2.27.5", ["CUDA IPC"], ""),
    ],
)
def test_a_broadcast_that_would_hang_is_not_tried(folder_of, config, changes, nccl, streams, why):
    spec = spec_of(folder_of("qwen2"), **changes)
    found = find_candidates(EngineConfig(**config), spec, 60, OURS, PythonEnvironment(nccl=nccl))
    assert list(found.streams) == streams
    assert why in "".join(found.ruled_out) and bool(why) == bool(found.ruled_out)


@pytest.mark.parametrize(
    ("torch_version", "kind", "sent"),
    [("2.9.1", b"c", 64), ("2.13.0", b"c", 66), ("2.15.0", b"c", 66), ("2.9.1", b"e", 66)],
)
def test_an_older_pytorch_gets_cudas_own_handle_without_our_version(folder_of, monkeypatch, torch_version, kind, sent):
    handle, lent = b"\x03" + kind + bytes(range(64)), []
    monkeypatch.setattr(cuda_ipc, "reduce_tensor", lambda each: (print, (*range(7), handle, 8)))
    monkeypatch.setattr(cuda_ipc, "_finish_work_on", lambda _: "gpu-0")
    monkeypatch.setattr(cuda_ipc.IpcSink, "post_to_each", lambda *_: None)
    monkeypatch.setattr(Lmdeploy, "open_ipc", lambda _, bucket, handles: lent.extend(handles["gpu-0"]))
    spec = spec_of(folder_of("qwen2"), colocated=True)
    streams = find_candidates(EngineConfig(kind="lmdeploy"), spec, 60, OURS, PythonEnvironment(torch_version)).streams
    streams["CUDA IPC"]([Server("url", None, gpu_ids=("gpu-0",))]).write(0, iter([{"w": torch.ones(1)}]))
    assert lent == [(print, (*range(7), handle[-sent:], 8))]


@pytest.mark.vllm
def test_vllms_own_classes_take_the_calls_of_a_broadcast(folder_of, monkeypatch):
    monkeypatch.setattr(NcclGroup, "_call", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr("ctypes.CDLL", lambda name: None)
        group = NcclGroup(3, torch.device("cpu"))
    api = Vllm(EngineConfig(kind="vllm"), spec_of(folder_of("qwen2")))
    calls = [api.join(group.info, 1), *api.begin, api.receive("group", {"w": torch.ones(2, 3)}), *api.end("group")]
    assert [verdict("vllm", "request", call.path, call.body) for call in calls] == [None] * 6
