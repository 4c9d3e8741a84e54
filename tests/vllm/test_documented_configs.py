"""The configs that the docs show, at their models' real sizes, put to each server's own parsers and checks."""

import functools
import re
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from rollwright.config import read_config
from rollwright.deployment.specs import engine_spec
from rollwright.engines.backends import SERVERS
from rollwright.engines.servers.host import Host
from rollwright.memory.estimate import Workload
from rollwright.memory.plan import plan_memory
from rollwright.memory.target import Target
from rollwright.models.routing import RouteShape
from rollwright.models.size import measure
from rollwright.weight_sync.broadcast import NcclGroup, TorchGroup
from tests import tiny
from tests.engines.servers.rig import verdict
from tests.engines.servers.standins import chat_in
from tests.test_cluster_docs import BLOCKS, MODELS

pytestmark = pytest.mark.vllm

ROOT = Path(__file__).parents[2]
BUCKET = {"lm_head.weight": torch.ones(2, 3, dtype=torch.bfloat16)}
IMAGE = "data:image/png;base64,AAAA"
VARIANTS = {
    "vllm with MTP": {"kind": "vllm", "options": {"spec_method": "mtp", "spec_tokens": 2}},
    "sglang with MTP": {"kind": "sglang", "options": {"speculative_algorithm": "NEXTN"}},
    "sglang deterministic": {"kind": "sglang", "deterministic": True},
}


def documented():
    """By name, each config that launches a server, and the GB of its GPUs."""
    one_gpu, eight_gpus, many_gpus = map(tomllib.loads, BLOCKS)
    configs = {"1 GPU": (one_gpu, 80), "8 GPUs": (eight_gpus, 80), "24 GPUs": (many_gpus, 80)}
    recipe = (ROOT / "src/rollwright/recipes/geo3k/config.toml").read_text("utf-8")
    for name, section, gigabytes in (("geo3k on 8 GPUs", "cluster", 80), ("geo3k on 1 GPU", "lora", 141)):
        before, block, after = re.split(rf"(?ms)^(# \[{section}\].*?)^$", recipe)
        configs[name] = tomllib.loads(before + re.sub(r"(?m)^# ", "", block) + after), gigabytes
    for number, block in enumerate(re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/engines.md").read_text("utf-8"))):
        if "urls" not in (engine := (settings := tomllib.loads(block))["engine"]):  # these name no model
            model = {"model": eight_gpus["model"], "learner": eight_gpus["learner"]} if "ep" in engine else one_gpu
            configs[f"engines.md {number}"] = model | settings, 80
    return configs


def cases():
    for name, (settings, gigabytes) in documented().items():
        engine = settings.get("engine", {})
        for kind in [engine["kind"]] if "options" in engine else SERVERS:
            if not (kind == "lmdeploy" and "prefill" in engine):
                yield pytest.param(settings | {"engine": engine | {"kind": kind}}, gigabytes, id=f"{name}-{kind}")
    eight_gpus = tomllib.loads(BLOCKS[1])
    for name, engine in VARIANTS.items():
        yield pytest.param(eight_gpus | {"engine": eight_gpus["engine"] | engine}, 80, id=f"8 GPUs-{name}")


@pytest.fixture(scope="module")
def backend_for(folder_of, tmp_path_factory):
    @functools.cache
    def folder_for(name):
        """The real model's config, beside a tiny model's tokenizer and image processor."""
        family = MODELS[name][0]
        folder = shutil.copytree(folder_of(family), tmp_path_factory.mktemp("real") / family)
        architectures = transformers.AutoConfig.from_pretrained(folder).architectures
        real = transformers.AutoConfig.for_model(family, architectures=architectures, dtype="bfloat16")
        real.vision_config.out_hidden_size = real.text_config.hidden_size
        real.text_config.max_position_embeddings = 262_144
        real.text_config.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
        real.save_pretrained(folder)
        return folder

    def backend(settings, gigabytes):
        folder = folder_for(settings["model"]["name"])
        config = read_config(settings, {"model": folder, "data": "rows.jsonl", "reward": "math"})
        plan = plan_memory(config, Workload(1024), Target("cuda", "bfloat16", gigabytes * 10**9), size_of)
        model = config.model.model_copy(update={"device": "cuda", "dtype": "bfloat16"})
        spec = engine_spec(config, model, chat_in(str(folder)), plan, folder)
        assert spec.cache or not config.is_colocated
        routes = RouteShape(routers=40, top_k=8, experts=256) if plan.estimate.model.routes else None
        return SERVERS[config.engine.name](config.engine, replace(spec, routes=routes))

    def size_of(model, lora):
        if (key := (model.name, lora.rank)) not in sizes:
            sizes[key] = measure(model, lora)
        return sizes[key]

    sizes = {}
    return backend


def calls_of_a_stream(backend):
    gpus = backend.config.server_gpus
    if backend.spec.colocated:
        handles = {f"gpu-{number}": [(rebuild_cuda_tensor, (0,) * 15)] for number in range(gpus)}
        return [*backend.prepare_ipc, *backend.begin, backend.open_ipc(BUCKET, handles), *backend.end(None)]
    if backend.calls_nccl_itself:
        with mock.patch("ctypes.CDLL"), mock.patch.object(NcclGroup, "_call"):
            info = NcclGroup(1 + gpus, torch.device("cpu")).info
    else:
        info = TorchGroup.open("group", 1 + gpus, "nccl", torch.device("cpu"), "http://127.0.0.1", 60).info
    return [backend.join(info, 1), *backend.begin, backend.receive("group", BUCKET), *backend.end("group")]


@pytest.mark.parametrize(("settings", "gigabytes"), list(cases()))
def test_a_server_takes_the_commands_and_calls_of_a_documented_config(settings, gigabytes, backend_for):
    backend = backend_for(settings, gigabytes)
    kind, folder = backend.config.name, Path(backend.spec.model.name)
    for launch in backend.launches(Host(), str(folder), 0):
        if launch.role != "router":  # test_releases.py runs those
            assert not (objection := verdict(kind, "launch", launch.environment, *launch.command[2:])), objection

    request = replace(tiny.request([0, tiny.IMAGE, 5]), id="1", sampling=backend.spec.sampling)
    calls = [backend.generate(request, [IMAGE], 0, adapted=backend.takes_adapter), backend.abort_all, *backend.pause]
    calls += [*backend.sleep, *backend.wake_weights, *calls_of_a_stream(backend), *backend.load(folder)]
    if backend.takes_adapter:
        calls += [*backend.unload_adapter, *backend.load_adapter(folder)]
    for call in (*calls, *backend.wake_cache, *backend.resume):
        assert not (objection := verdict(kind, "request", call.path.partition("?")[0], call.body)), objection
